"""Transformers and Accelerate: one training is one run, with its own status."""

import pytest
from pytest import approx
from support import scripts
from support.backends import board_scalars

import busylog

# All in one script, as importing Transformers takes many seconds.
TRAININGS = """
    import accelerate, numpy, torch, transformers
    from contextlib import suppress
    from busylog.integrations.accelerate import BusTracker
    from busylog.integrations.transformers import BusCallback
    run_dir.mkdir()
    os.chdir(run_dir)
    data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8

    class Model(torch.nn.Linear):
        calls_left = 99
        def forward(self, x, labels):
            self.calls_left -= 1
            1 / self.calls_left
            return {"loss": (logits := super().forward(x)).sum(), "logits": logits}

    def trainer(folder, callback=None, steps=2, calls=99):
        options = {"max_steps": steps, "save_steps": 1, "logging_steps": 1, "report_to": []}
        model, callbacks = Model(1, 1), [callback or BusCallback()]
        model.calls_left = calls
        scores = {"acc": {"accuracy": 0.5}, "f1": numpy.array([0.25, 0.75]), "n": numpy.int64(3), "by": "me"}
        arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **options)
        return transformers.Trainer(
            model, arguments, None, data, data, compute_metrics=lambda _: dict(scores), callbacks=callbacks
        )

    (first := trainer("evaluated")).train()
    trainer("between").train()
    first.evaluate()
    first.predict(data)
    first.compute_metrics = lambda _: {"label": numpy.array(["cat"])}
    first.evaluate({"a": data, "b": data})

    shared, threads = BusCallback("shared", [Csv()]), []
    for steps in (1, 2, 3):
        trainer("out", shared, steps).train()
        trainer("apart", None, steps).train()
        threads.append(sum(thread.name == "busylog loop" for thread in threading.enumerate()))
    assert threads == [1, 1, 1], threads

    with suppress(ZeroDivisionError):
        trainer("resumed", steps=4, calls=4).train()
    trainer("resumed", steps=1).train()  # A fresh start writes its own checkpoint-1.
    trainer("resumed", steps=4).train("resumed/checkpoint-2")

    (watched := trainer("watched", BusCallback(watch={"every": 2}), steps=4)).train()
    assert not watched.model._forward_hooks

    def accelerated(steps, load=None, ending=lambda: None):
        accelerator = accelerate.Accelerator(log_with=(tracker := BusTracker("tracked", [Csv()])))
        accelerator.register_for_checkpointing(tracker)
        accelerator.init_trackers("project", {"steps": len(steps)})
        if load:
            accelerator.load_state(load)
        try:
            for step in steps:
                accelerator.log({"loss": torch.tensor(step), "n": {"a": numpy.int8(1)}, "note": "a"}, step)
                accelerator.save_state(f"state-{len(steps)}-{step}")
            ending()
        finally:
            accelerator.end_training()

    accelerated(range(3))
    with suppress(ZeroDivisionError):
        accelerated(range(2), ending=lambda: 1 / 0)
    accelerated(range(2, 6), "state-3-1")

    def after_a_finished_run(act):
        for each in (lambda tracker: [tracker.log({"loss": 1}, step) for step in (1, 2, 3)], act):
            (tracker := BusTracker(act.__name__, [])).start()
            with suppress(ZeroDivisionError):
                try:
                    each(tracker)
                finally:
                    tracker.finish()

    @after_a_finished_run
    def tracked_failing(tracker): 1 / 0
    @after_a_finished_run
    def tracked_further(tracker): tracker.log({"loss": 1}, 4)

    (tracker := BusTracker("tracked_kept", [])).start()
    kept = tracker.tracker.tracker()
    for step in (1, 2, 3, 4):  # Each is an attempt of its own.
        tracker.start()
        kept.update({"loss": 1})
        kept.emit(step)
        tracker.finish()

    (tracker := BusTracker("tracked_early", [])).log({"loss": 1})
    saved = tracker.state_dict()
    tracker.finish()
    (tracker := BusTracker("tracked_early", [])).load_state_dict(saved)
    tracker.start()  # As `init_trackers` does, after `load_state`.
    tracker.log({"loss": 1})
    tracker.finish()

    trainer("apart", calls=2).train()
"""


@pytest.mark.slow
def test_trials_fresh_starts_resumes_and_evaluations_each_find_their_run(run_dir):
    result = scripts.run(TRAININGS, run_dir, code=1)
    assert result.stderr.rstrip().endswith("ZeroDivisionError: division by zero"), result.stderr
    assert all("earlier run is now" in line for line in result.stderr.splitlines() if "busylog:" in line)
    assert "train/loss" not in result.stdout + result.stderr
    runs = {str(path.parent.relative_to(run_dir)): path.parent for path in run_dir.rglob("journal.*")}
    runs = {name: busylog.read(folder) for name, folder in runs.items()}
    found = {
        name: (run.status, [step for step, _ in run.scalars("loss" if "tracked" in name else "train/loss")])
        for name, run in runs.items()
    }
    assert found == {
        "evaluated/_busylog": ("finished", [1, 2]),
        "between/_busylog": ("finished", [1, 2]),
        **dict.fromkeys(
            ["shared/earlier-1", "apart/_busylog/earlier-1", "resumed/_busylog/earlier-2"], ("finished", [1])
        ),
        **dict.fromkeys(["shared/earlier-2", "apart/_busylog/earlier-2"], ("finished", [1, 2])),
        **dict.fromkeys(["shared", "apart/_busylog/earlier-3"], ("finished", [1, 2, 3])),
        "watched/_busylog": ("finished", [1, 2, 3, 4]),
        "apart/_busylog": ("failed", [1]),
        "resumed/_busylog": ("finished", [1, 2, 3, 4]),
        "resumed/_busylog/earlier-1": ("failed", [1, 2, 3]),
        "tracked": ("finished", [0, 1, 2, 3, 4, 5]),
        "tracked/earlier-1": ("finished", [0, 1, 2]),
        "tracked/earlier-2": ("failed", [0, 1]),
        "tracked_failing": ("finished", [1, 2, 3]),
        "tracked_kept": ("finished", [1, 2, 3, 4]),
        "tracked_further": ("finished", [1, 2, 3, 4]),
        "tracked_early": ("finished", [0, 1]),
    }
    assert runs["watched/_busylog"].scalars("grad_norm/total") == [(2, approx(1)), (4, approx(1))]  # Clipped.
    assert [step for step, _ in runs["watched/_busylog"].scalars("output_grad_rms/model")] == [2, 4]
    shown = board_scalars(run_dir / "evaluated" / "_busylog")
    for phase in ("eval", "test"):
        scores = {name: shown[f"{phase}/{name}"] for name in ("acc/accuracy", "f1/1", "n")}
        assert scores == {"acc/accuracy": [(2, 0.5)], "f1/1": [(2, 0.75)], "n": [(2, 3)]}
    assert {"eval/a_loss", "eval/b_loss"} <= shown.keys()
    assert len((run_dir / "shared" / "earlier-2" / "metrics.csv").read_text().splitlines()) == 3
    assert [runs[name].hparams["steps"] for name in ("tracked", "tracked/earlier-2")] == [4, 2]
