"""Another experiment in a used folder never mixes with the old one, and never hides it."""

import json
import signal

import numpy as np
import pytest
from support import scripts
from support.backends import board, board_scalars, csv_scalars
from support.scripts import command
from support.wandb_server import serving
from torch.utils.tensorboard import SummaryWriter as TorchsWriter

import busylog
from busylog import Alert, Bus, HParams, Image, Log, Metrics
from busylog.integrations import wandb
from busylog.integrations.summary_writer import SummaryWriter
from busylog.journal import format
from busylog.journal.reader import scan
from busylog.subscribers import Csv, MLflow, TensorBoard, WandB


def train(bus, lr, steps=range(20), **hparams):
    bus.emit(HParams({"lr": lr, **hparams}))
    for step in steps:
        bus.emit(Metrics({"loss": lr}, step))


def flat(value, steps=range(20)):
    return [(step, value) for step in steps]


def everywhere(folder):
    found = busylog.read(folder).scalars("loss")
    assert csv_scalars(folder / "metrics.csv")["loss"] == board_scalars(folder)["loss"] == found
    return found


@pytest.mark.parametrize("is_closed", [True, False], ids=["a script", "a notebook's cell"])
def test_a_rerun_is_a_run_of_its_own(run_dir, is_closed):
    train(first := Bus(run_dir), 0.5, only_in_the_first=1)
    first.emit(Image("picture", np.zeros((4, 4))))
    first.emit(Alert("old alert", "text"))
    first.emit(HParams({}, metrics={"best": 1}))
    if is_closed:
        first.close()
    with Bus(run_dir, strict=True) as bus:
        bus.emit(Log("new line"))
        train(bus, 9, range(10))
    old, new = busylog.read(run_dir / "earlier-1"), busylog.read(run_dir)
    assert (everywhere(run_dir / "earlier-1"), everywhere(run_dir)) == (flat(0.5), flat(9, range(10)))
    assert (old.hparams, old.results, old.status) == (
        {"lr": 0.5, "only_in_the_first": 1},
        {"best": 1},
        "finished",
    )
    assert (new.hparams, new.results, len(new.attempts), len(old.attempts)) == ({"lr": 9}, {}, 1, 1)
    assert old.id != new.id
    assert [
        each.data[0].is_relative_to(run_dir / "earlier-1") for each in old.events() if isinstance(each, Image)
    ] == [True]
    assert {type(each) for each in new.events()} == {Log, HParams, Metrics}
    lines = [(folder / "log.txt").read_text() for folder in (run_dir / "earlier-1", run_dir)]
    assert [("old alert" in text, "new line" in text) for text in lines] == [(True, False), (False, True)]
    with board(run_dir) as loaded:
        assert (sorted(loaded.runs()), loaded.images(), loaded.hparams()) == (
            [".", "earlier-1"],
            {},
            {"lr": 9},
        )
    listed = json.loads(command("ls", run_dir.parent, "--json").stdout)
    assert [(each["run"], each["hparams"]["lr"]) for each in listed] == [("run", 9), ("run/earlier-1", 0.5)]
    assert "old alert" not in command("show", run_dir).stdout


def test_each_rerun_gets_the_next_number(run_dir):
    for lr in (1, 2, 3):
        with Bus(run_dir, []) as bus:
            train(bus, lr)
    folders = [run_dir / "earlier-1", run_dir / "earlier-2", run_dir]
    assert [busylog.read(each).scalars("loss") for each in folders] == [flat(1), flat(2), flat(3)]
    assert len({busylog.read(each).id for each in folders}) == 3


def test_a_rerun_that_fails_at_its_first_step_leaves_the_old_run_its_hparams(run_dir):
    with Bus(run_dir, []) as bus:
        train(bus, 1)
    for lr, steps in ((2, []), (3, [0])):
        with pytest.raises(KeyError), Bus(run_dir, []) as bus:
            train(bus, lr, steps)
            raise KeyError
    found = [(run.hparams, run.scalars("loss"), run.status) for run in busylog.read_all(run_dir)]
    assert sorted(found, key=repr) == [({"lr": 1}, flat(1), "finished"), ({"lr": 3}, [(0, 3)], "failed")]


@pytest.mark.parametrize("makes_a_call", [True, False])
def test_a_finished_run_that_is_branched_from_its_middle_is_kept(run_dir, makes_a_call):
    with Bus(run_dir, [TensorBoard(), Csv()]) as bus:
        train(bus, 1, range(100))
        state = bus.state_dict()
        train(bus, 1, range(100, 200))
        bus.emit(HParams({}, metrics={"best": 1}))
    with Bus(run_dir, [TensorBoard(), Csv()], strict=True) as bus:
        if makes_a_call:
            bus.load_state_dict(state)
        train(bus, 2, range(100, 120))
    old, new = busylog.read(run_dir / "earlier-1"), busylog.read(run_dir)
    assert (everywhere(run_dir / "earlier-1"), old.hparams, old.results) == (
        flat(1, range(200)),
        {"lr": 1},
        {"best": 1},
    )
    assert everywhere(run_dir) == flat(1, range(100)) + flat(2, range(100, 120))
    assert (new.hparams, new.results, new.attempts[-1].parent_id) == ({"lr": 2}, {}, old.id)
    assert "earlier-1@99" in command("ls", run_dir).stdout


def test_a_finished_run_that_is_taken_further_from_its_last_checkpoint_stays_one_run(run_dir):
    for steps in (range(200), range(195, 300)):
        with Bus(run_dir, []) as bus:
            train(bus, 1, steps)
    assert (busylog.read(run_dir).scalars("loss"), list(run_dir.glob("earlier*"))) == (
        flat(1, range(300)),
        [],
    )


def test_the_earlier_runs_checkpoint_brings_its_history_back_and_hides_nothing(run_dir):
    with Bus(run_dir, []) as bus:
        train(bus, 1, range(10))
        state = bus.state_dict()
    with Bus(run_dir, []) as bus:
        train(bus, 2)
    with Bus(run_dir, []) as bus:
        bus.load_state_dict(state)
        train(bus, 1, range(10, 20))
    found = [busylog.read(run_dir / name).scalars("loss") for name in ("earlier-1", "earlier-2", "")]
    assert found == [flat(1, range(10)), flat(2), flat(1)]


def test_a_journal_that_is_cut_anywhere_in_a_rerun_comes_out_right_at_the_next(run_dir, in_miniature):
    with Bus(run_dir, []) as bus:
        train(bus, 1, first=True)
    size = (journal := run_dir / format.FILE_NAME).stat().st_size
    with Bus(run_dir, []) as bus:
        train(bus, 2, range(4))
    whole = journal.read_bytes()
    for stop in [stop for _, stop, _ in scan(journal) if stop > size]:
        folder = run_dir.with_name(f"cut-{stop}")
        busylog.fork(run_dir / "earlier-1", folder / "earlier-1") if b"rewound" in whole[
            :stop
        ] else folder.mkdir()
        (folder / format.FILE_NAME).write_bytes(whole[:stop])
        with Bus(folder, []) as bus:
            train(bus, 3)
        old, new = busylog.read(folder / "earlier-1"), busylog.read(folder)
        assert (new.hparams, new.scalars("loss")) == ({"lr": 3}, flat(3)), stop
        assert (old.hparams, old.scalars("loss")) == ({"lr": 1, "first": True}, flat(1)), stop


@pytest.mark.parametrize("victim", ["copying._copy", "files.sync_folder"])
def test_a_kill_while_the_old_run_is_being_copied_costs_nothing(run_dir, victim):
    with Bus(run_dir, [TensorBoard(), Csv()]) as bus:
        train(bus, 1)
    source = f"""
        from busylog._base import files
        from busylog.journal import copying
        def kill(path, *others):
            if "_copy" in "{victim}" or (run_dir / "earlier-1").exists():
                os.kill(os.getpid(), signal.SIGKILL)
        {victim} = kill
        with Bus(run_dir, [TensorBoard(), Csv()]) as bus:
            log(bus, range(20))
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)
    with Bus(run_dir, [TensorBoard(), Csv()]) as bus:
        train(bus, 2)
    assert (everywhere(run_dir / "earlier-1"), everywhere(run_dir)) == (flat(1), flat(2))
    assert [path.name for path in run_dir.glob("*earlier*")] == ["earlier-1"]
    assert busylog.read(run_dir / "earlier-1").status == "finished"


@pytest.mark.parametrize("named", [None, "mine"])
def test_each_experiment_has_its_own_wandb_run_unless_one_is_named(run_dir, monkeypatch, named):
    with serving(monkeypatch) as service:
        for lr, steps in ((1, range(20)), (2, range(20)), (2, range(20, 30))):
            with Bus(run_dir, [WandB(id=named)], strict=True) as bus:
                train(bus, lr, steps)
                bus.flush()
    found = [(run.config, [(row["step"], row["loss"]) for row in run.rows]) for run in service.runs.values()]
    if named:
        assert (list(service.runs), found[0][1][-30:]) == (["mine"], flat(2, range(30)))
    else:
        assert found == [({"lr": 1}, flat(1)), ({"lr": 2}, flat(2, range(30)))]
        assert list(service.runs) == [busylog.read(run_dir / name).id for name in ("earlier-1", "")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_experiment_has_its_own_mlflow_run(run_dir):
    import mlflow

    uri = f"sqlite:///{run_dir.parent}/mlflow.db"
    for lr in (1, 2):
        with Bus(run_dir, [MLflow(tracking_uri=uri)], strict=True) as bus:
            train(bus, lr)
            bus.close(None)
    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    values = [[each.value for each in client.get_metric_history(run.info.run_id, "loss")] for run in runs]
    assert sorted(zip((run.data.params["lr"] for run in runs), values, strict=True)) == [
        ("1", [1] * 20),
        ("2", [2] * 20),
    ]


def test_the_summary_writer_restarts_and_reruns(run_dir):
    def write(value, steps):
        with SummaryWriter(run_dir) as writer:
            for step in steps:
                writer.add_scalar("loss", value, step)
                writer.add_scalars("pair", {"a": value}, step)

    with TorchsWriter(run_dir) as writer:
        writer.add_scalar("theirs", 1, 0)
    write(1, range(100))
    write(2, range(95, 110))
    restarted = flat(1, range(95)) + flat(2, range(95, 110))
    assert (board_scalars(run_dir)["loss"], board_scalars(run_dir / "pair_a")["pair"]) == (
        restarted,
        restarted,
    )
    write(3, range(20))
    assert board_scalars(run_dir) == {"theirs": [(0, 1)], "loss": flat(3)}
    assert (board_scalars(run_dir / "pair_a")["pair"], board_scalars(run_dir / "earlier-1")["loss"]) == (
        flat(3),
        restarted,
    )


def test_the_drop_in_for_wandb_restarts(tmp_path, monkeypatch, warned):
    with serving(monkeypatch) as service:
        for value, steps, code in ((1, range(50), 1), (2, range(30, 60), 0)):
            run = wandb.init(id="a", resume="allow", dir=tmp_path, subscribers=[TensorBoard(), Csv()])
            for step in steps:
                with run.bus.timer("time"):
                    run.log({"loss": value}, step=step)
            run.finish(code)
    expected = flat(1, range(30)) + flat(2, range(30, 60))
    assert everywhere(run.bus.run_dir) == expected
    assert [(row["_step"], row["loss"]) for row in service.rows if "loss" in row] == expected
    assert [step for step, _ in busylog.read(run.bus.run_dir).scalars("time")] == list(range(60))
    assert len(warned()) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [(range(12, 500, 25), range(17, 200, 25)), (range(1, 200), range(10, 100, 10))],
    ids=range(2),
)
def test_a_rerun_whose_first_step_is_a_little_later_hides_no_unfinished_run(run_dir, old, new):
    for lr, steps in ((1, old), (2, new)):
        with Bus(run_dir, []) as bus:
            bus.set_status("interrupted")
            train(bus, lr, steps)
    found = [busylog.read(run_dir / name).scalars("loss") for name in ("earlier-1", "")]
    assert found == [flat(1, old), flat(2, new)]


def test_an_evaluation_with_other_hparams_displaces_nothing(run_dir):
    for lr, steps in ((1, range(20)), (2, [0])):
        with Bus(run_dir, []) as bus:
            train(bus, lr, steps)
    assert (len(busylog.read(run_dir).scalars("loss")), list(run_dir.glob("earlier*"))) == (21, [])


def test_a_rerun_that_fails_at_once_leaves_an_unfinished_run_its_hparams(run_dir):
    for lr, steps in ((1, range(20)), (9, [])):
        with pytest.raises(KeyError), Bus(run_dir, []) as bus:
            train(bus, lr, steps)
            raise KeyError
    assert busylog.read(run_dir).hparams == {"lr": 1}


def test_a_cell_that_runs_twice_without_closing_its_summary_writer(run_dir):
    for value in (1, 2):
        writer = SummaryWriter(run_dir)
        for step in range(20):
            writer.add_scalar("loss", value, step)
    writer.close()
    assert [board_scalars(run_dir / name)["loss"] for name in ("earlier-1", "")] == [flat(1), flat(2)]


def test_two_summary_writers_that_are_run_again_each_keep_their_earlier_run(run_dir):
    for value in (1, 2):
        with (
            SummaryWriter(run_dir) as first,
            SummaryWriter(run_dir) as second,
        ):
            for step in range(20):
                first.add_scalar("loss", value, step)
                second.add_scalar("val", value, step)
    assert board_scalars(run_dir / "earlier-1") | board_scalars(run_dir / "earlier-2") == {
        "loss": flat(1),
        "val": flat(1),
    }


def test_a_copy_that_fails_is_a_problem_and_costs_no_point(run_dir, monkeypatch):
    with Bus(run_dir, []) as bus:
        train(bus, 1)
    monkeypatch.setattr("busylog.journal.copying._copy", lambda *_: 1 / 0)
    train(bus := Bus(run_dir, []), 2)
    assert "not set apart" in bus.close().problems[0]
    assert (busylog.read(run_dir).scalars("loss"), list(run_dir.glob("*earlier*"))) == (flat(1) + flat(2), [])
