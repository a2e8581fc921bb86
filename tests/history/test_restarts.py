"""A restart that makes no call gives one curve, and an attempt that only adds to a run drops nothing."""

import signal

import pytest
import torch
from support import scripts
from support.backends import LOADERS, board_scalars, csv_scalars
from support.jobs import run_job
from support.scripts import log, points
from support.wandb_server import serving

import busylog
from busylog import Bus, HParams, Metrics
from busylog.journal import cursors
from busylog.subscribers import Csv, Subscriber, TensorBoard, WandB


class Anew(Subscriber):
    starts_anew = True

    def open(self, run):
        self.events = []

    def write(self, events):
        self.events += events


def files():
    return [TensorBoard(), Csv()]


def curves(run_dir):
    """The run's curves on the step axis, once it is clear that every local backend has the same."""
    run = busylog.read(run_dir)
    found = {name: run.scalars(name) for name, each in run.summary.items() if each.axis == "step"}
    in_csv = {name: each for name, each in csv_scalars(run_dir / "metrics.csv").items() if each}
    assert in_csv == found
    assert {name: each for name, each in board_scalars(run_dir).items() if name in found} == found
    return found


def crash(run_dir, steps, subscribers=None):
    with pytest.raises(KeyError), Bus(run_dir, files() if subscribers is None else subscribers) as bus:
        for step in steps:
            bus.emit(Metrics({"loss": -1}, step))
            if step in (60, 140):
                bus.emit(Metrics({"val": -step}, step))
        raise KeyError


@pytest.mark.parametrize("flushes", [False, True])
def test_a_restart_replaces_the_steps_that_it_repeats(run_dir, warned, flushes):
    crash(run_dir, range(150))
    with Bus(run_dir, files(), strict=True) as bus:
        for step in range(100, 120):
            log(bus, [step])
            if flushes:
                bus.flush()
    loss = [*((step, -1) for step in range(100)), *points(range(100, 120))]
    assert curves(run_dir) == {"loss": loss, "val": [(60, -60)]}
    assert [board_scalars(run_dir, loader)["loss"] for loader in LOADERS] == [loss, loss]
    run = busylog.read(run_dir)
    assert (run.summary["val"].min, run.status, list(run_dir.glob("earlier*"))) == (-60, "finished", [])
    assert warned() == [
        "busylog: this job restarted at step 100, so it replaces what the run had from there to step 149"
    ]


def test_a_restart_that_goes_on_from_the_last_step_says_nothing(run_dir, warned):
    crash(run_dir, range(100))
    with Bus(run_dir, files()) as bus:
        log(bus, range(100, 110))
    assert ([step for step, _ in curves(run_dir)["loss"]], warned()) == (list(range(110)), [])


def test_a_score_before_training_is_no_restart_from_the_beginning(run_dir):
    crash(run_dir, range(150))
    with Bus(run_dir, files()) as bus:
        bus.emit(Metrics({"val": 7}, 0))
        log(bus, range(100, 120))
    found = curves(run_dir)
    assert ([step for step, _ in found["loss"]], sorted(found["val"])) == ([*range(120)], [(0, 7), (60, -60)])


def test_the_other_axes_restart_too(run_dir):
    for start, stop in ((0, 150), (100, 200)):
        with Bus(run_dir, []) as bus:
            bus.set_status("failed")
            for step in range(start, stop):
                log(bus, [step])
                if step % 20 == 19:
                    bus.emit(Metrics({"accuracy": start}, step // 20, axis="epoch"))
    assert busylog.read(run_dir).scalars("accuracy") == [(epoch, 100 * (epoch >= 5)) for epoch in range(10)]


@pytest.mark.parametrize(
    "added",
    [[("test/acc", 0)], [("val", 60)], [("loss", 7)], [("test/acc", step) for step in range(50)]],
    ids=range(4),
)
def test_adding_to_a_run_drops_nothing_and_leaves_its_status(run_dir, warned, added):
    crash(run_dir, range(150))
    before = curves(run_dir)
    with Bus(run_dir, files()) as bus:
        bus.emit(HParams({"note": "scored"}))
        for name, step in added:
            bus.emit(Metrics({name: 5}, step))
            before.setdefault(name, []).append((step, 5))
    run = busylog.read(run_dir)
    assert {name: run.scalars(name) for name in run.names} == before
    assert (run.status, run.hparams, warned()) == ("failed", {"note": "scored"}, [])


def test_a_failed_run_that_gets_an_hparam_is_still_failed(run_dir):
    crash(run_dir, range(10))
    with Bus(run_dir, []) as bus:
        bus.emit(HParams({"why": "too high a rate"}))
    assert busylog.read(run_dir).status == "failed"
    assert "KeyError" in scripts.command("show", run_dir).stdout


def test_steps_that_go_back_within_an_attempt_are_kept_even_by_the_next(run_dir, warned):
    for epochs in (2, 1):
        with Bus(run_dir, []) as bus:
            bus.set_status("interrupted")
            log(bus, [*range(10)] * epochs)
    assert (busylog.read(run_dir).scalars("loss"), warned()) == (points(range(10)) * 3, [])


@pytest.mark.parametrize("makes_a_call", [True, False])
@pytest.mark.parametrize("named", [99, 100])
def test_a_guests_score_for_the_checkpoint_stays(run_dir, makes_a_call, named):
    with Bus(run_dir, files()) as bus, Bus.attach(run_dir, name="eval") as guest:
        bus.set_status("crashed")
        log(bus, range(0, 100, 10))
        state = bus.state_dict()
        log(bus, range(100, 150, 10))
        guest.emit(Metrics({"score": 1}, named))
        guest.emit(Metrics({"score": 2}, 140))
    with Bus(run_dir, files()) as bus:
        if makes_a_call:
            bus.load_state_dict(state)
        log(bus, range(100, 130, 10))
    assert curves(run_dir) == {"loss": points(range(0, 130, 10)), "score": [(named, 1)]}


def test_many_restarts_leave_few_event_files(run_dir):
    for attempt in range(30):
        with Bus(run_dir, files(), provenance=False) as bus:
            bus.set_status("interrupted")
            log(bus, range(attempt * 2, attempt * 2 + 4))
    assert curves(run_dir) == {"loss": points(range(62))}
    assert len(list(run_dir.glob("*tfevents*"))) <= 5


def test_timers_trackers_watchers_and_reduced_values_restart_together(run_dir):
    model = torch.nn.Linear(2, 1)
    for start, stop in ((0, 35), (20, 40)):
        with Bus(run_dir, files()) as bus:
            bus.set_status("interrupted")
            watcher, train = bus.watch(model, every=5, recorder=3), bus.tracker("train")
            for step in bus.timed(range(start, stop), "wait"):
                with bus.timer("time", step):
                    model(torch.ones(2)).sum().backward()
                watcher.emit(step)
                bus.emit(Metrics({"mean": start}, step, reduce="mean"))
                train.update({"loss": start})
                if step % 10 == 9:
                    train.emit(step)
    run = busylog.read(run_dir)
    for name in ("wait", "time", "mean"):
        assert [step for step, _ in run.scalars(name)] == list(range(40)), name
    assert [step for step, _ in run.scalars("grad_norm/total")] == list(range(0, 40, 5))
    assert run.scalars("train/loss") == [(9, 0), (19, 0), (29, 20), (39, 20)]


def test_a_checkpoint_that_is_taken_before_the_restart_shows_does_not_undo_it(run_dir):
    crash(run_dir, range(150))
    with Bus(run_dir, files()) as bus:
        log(bus, [100])
        state = bus.state_dict()
        bus.flush()
        log(bus, range(101, 110))
        bus.load_state_dict(state)
    assert [step for step, _ in curves(run_dir)["loss"]] == list(range(101))


def test_a_job_of_two_ranks_restarts(run_dir):
    source = """
        rank, world = join()
        start, stop = (20, 40) if Path("first").exists() else (0, 30)
        with Bus(run_dir, [TensorBoard(), Csv()], strict=True) as bus:
            bus.set_status("interrupted")
            train = bus.tracker()
            for step in range(start, stop):
                bus.emit(Metrics({"mean": start + rank}, step, reduce="mean"))
                train.update({"tracked": start + rank})
                if step % 5 == 4: train.emit(step).result()
    """
    run_job(source, run_dir)
    (run_dir.parent / "first").touch()
    assert run_job(source, run_dir).count("this job restarted at step 20") == 1
    means, run = [(step, 20 * (step >= 20) + 0.5) for step in range(40)], busylog.read(run_dir)
    assert (run.scalars("mean"), run.scalars("tracked")) == (means, means[4::5])


def test_a_restart_that_is_killed_after_one_step_is_mended_by_the_next(run_dir):
    crash(run_dir, range(150))
    source = """
        log(bus := Bus(run_dir, [TensorBoard(), Csv()]), [100])
        bus.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    with Bus(run_dir, files()) as bus:
        log(bus, range(100, 110))
    assert [step for step, _ in curves(run_dir)["loss"]] == list(range(110))


def test_wandb_is_rewound_too(run_dir, monkeypatch):
    with serving(monkeypatch) as service:
        crash(run_dir, range(50), [WandB()])
        with Bus(run_dir, [WandB()], strict=True) as bus:
            log(bus, range(30, 40))
    [run] = service.runs.values()
    expected = [*((step, -1) for step in range(30)), *points(range(30, 40))]
    assert [(row["step"], row["loss"]) for row in run.rows] == expected


def epochs(bus, numbers, value, **steps_of):
    for epoch in numbers:
        for name, steps in steps_of.items():
            for step in steps(epoch):
                bus.emit(Metrics({name: value}, step))


def by_epoch(epoch):
    return [epoch]


def by_batch(epoch):
    return range(epoch * 20, epoch * 20 + 20)


@pytest.mark.parametrize(
    "steps_of",
    [
        {"loss": by_epoch, "speed": lambda epoch: [1000 * (epoch + 1)]},
        {"loss": by_batch, "val": by_epoch},
        {"loss": by_batch, "val_batch": lambda epoch: range(15)},
    ],
    ids=["by samples", "by epoch", "by batch"],
)
def test_names_with_counters_of_their_own_on_one_axis_restart_together(run_dir, steps_of):
    for value, numbers in ((1, range(10)), (2, range(7, 12))):
        with Bus(run_dir, []) as bus:
            bus.set_status("interrupted")
            epochs(bus, numbers, value, **steps_of)
    for name, steps in steps_of.items():
        expected = [(step, 1 + (epoch >= 7)) for epoch in range(12) for step in steps(epoch)]
        assert busylog.read(run_dir).scalars(name) == expected, name


@pytest.mark.parametrize("scored", [[10, 20, 30], [47, 48, 49], range(51)], ids=range(3))
def test_scoring_old_checkpoints_again_is_no_restart(run_dir, warned, scored):
    with Bus(run_dir, []) as bus:
        bus.set_status("interrupted")
        epochs(bus, range(50), 1, loss=by_epoch, val=by_epoch)
    with Bus(run_dir, []) as bus:
        bus.emit(HParams({"batch": 256}))
        epochs(bus, scored, 2, val=by_epoch)
    run = busylog.read(run_dir)
    assert (len(run.scalars("loss")), len(run.scalars("val"))) == (50, 50 + len(scored))
    assert (run.status, warned()) == ("interrupted", [])


def test_a_score_for_the_loaded_checkpoint_costs_no_point(run_dir, warned):
    for first, numbers in (([], range(21)), ([20], range(21, 30))):
        with Bus(run_dir, []) as bus:
            epochs(bus, first, 1, val=by_epoch)
            epochs(bus, numbers, 1, loss=by_epoch, val=by_epoch)
    assert (len(busylog.read(run_dir).scalars("loss")), warned()) == (30, [])


def test_an_earlier_phase_and_what_was_added_since_outlast_a_restart(run_dir):
    with Bus(run_dir, []) as bus:
        bus.set_status("failed")
        epochs(bus, range(100), 1, pretraining=by_epoch)
        log(bus, range(35))
    with Bus(run_dir, []) as bus:
        epochs(bus, [30, 34], 1, test=by_epoch)
    with Bus(run_dir, []) as bus:
        log(bus, range(30, 50))
    run = busylog.read(run_dir)
    assert (len(run.scalars("pretraining")), run.scalars("loss")) == (100, points(range(50)))
    assert run.scalars("test") == [(30, 1)]


def test_a_run_on_another_axis_restarts_whatever_lies_on_the_usual_one(run_dir):
    for numbers in (range(30), range(20, 40)):
        with Bus(run_dir, []) as bus:
            bus.set_status("failed")
            bus.emit(Metrics({"parameters": 5}))
            for epoch in numbers:
                bus.emit(Metrics({"loss": epoch / 2}, epoch, axis="epoch"))
    assert busylog.read(run_dir).scalars("loss") == points(range(40))


def test_a_restart_from_many_stretches_back(run_dir, in_miniature):
    crash(run_dir, range(150), [])
    with Bus(run_dir, []) as bus:
        log(bus, range(30, 40))
    assert [step for step, _ in busylog.read(run_dir).scalars("loss")] == list(range(40))


def test_a_subscriber_with_a_state_is_told_of_a_rewind_even_if_it_never_flushed(run_dir):
    with Bus(run_dir, [Anew()]) as bus:
        log(bus, range(5))
        bus.rewind(3)
    cursors.store(cursors.path_of(run_dir, "Anew"), cursors.Cursor(0, state={"sent": 5}))
    Bus(run_dir, [again := Anew()]).close()
    assert [event.step for event in again.events if isinstance(event, busylog.Rewind)] == [3]


def interrupted(run_dir):
    (bus := Bus(run_dir, [], strict=True)).set_status("interrupted")
    return bus


def test_a_warm_up_in_each_job_is_no_rerun(run_dir, warned):
    for steps in (range(100), range(100, 110)):
        with interrupted(run_dir) as bus:
            for batch in range(40):
                bus.emit(Metrics({"warm": 1}, batch, axis="batch"))
            log(bus, steps)
    assert (busylog.read(run_dir).scalars("loss"), warned()) == (points(range(110)), [])


def test_an_evaluation_that_is_run_again_drops_no_other_score(run_dir, warned):
    crash(run_dir, range(150), [])
    for name in ("acc", "bleu", "acc"):
        with Bus(run_dir, []) as bus:
            epochs(bus, range(0, 150, 3), 1, **{name: by_epoch})
    assert (len(busylog.read(run_dir).scalars("bleu")), warned()) == (50, [])


def test_what_was_logged_at_the_checkpoints_own_step_stays(run_dir):
    for start in (0, 100):
        with interrupted(run_dir) as bus:
            for step in range(start, start + 130):
                log(bus, [step])
                if step % 50 == 49:
                    bus.emit(Metrics({"val": 1}, step + 1))
    assert [step for step, _ in busylog.read(run_dir).scalars("val")] == [50, 100, 150, 200]


def test_an_evaluations_scores_outlast_every_restart_after_their_steps(run_dir):
    crash(run_dir, range(150), [])
    with Bus(run_dir, []) as bus:
        epochs(bus, [25, 90], 1, test=by_epoch)
    for steps in ([100], range(100, 120), range(80, 120)):
        with interrupted(run_dir) as bus:
            log(bus, steps)
    assert busylog.read(run_dir).scalars("test") == [(25, 1)]


@pytest.mark.parametrize(("start", "stay"), [(100, [50, 160]), (0, [160])])
def test_a_guests_points_from_between_two_jobs_belong_to_the_first(run_dir, monkeypatch, start, stay):
    monkeypatch.setattr("busylog.runtime.continuity._MOST_REMEMBERED", 10)
    crash(run_dir, range(150), [])
    with Bus.attach(run_dir) as guest:
        epochs(guest, [50, 140], 1, score=by_epoch)
        guest.flush()
        with Bus(run_dir, []) as bus:
            epochs(guest, [160] * 20, 2, score=by_epoch)
            guest.flush(), bus.flush()
            log(bus, range(start, start + 10))
    run = busylog.read(run_dir)
    assert (sorted(dict(run.scalars("score"))), len(run.scalars("loss"))) == (stay, start + 10)
    assert start or busylog.read(run_dir / "earlier-1").scalars("score") == [(50, 1), (140, 1)]
