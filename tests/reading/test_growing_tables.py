"""Tables whose rows add up, from every sort of process to every backend."""

import csv
import io
import json
from pathlib import Path

import pandas
import pytest
import torch
from support import jobs
from support.backends import LOADERS, board, records, wandb_run
from support.scripts import command

import busylog
from busylog import Bus, JournalError, Metrics, Table, Text
from busylog.integrations import wandb
from busylog.journal import format
from busylog.subscribers import TensorBoard, WandB


def add(bus, steps, text="a"):
    for step in steps:
        bus.emit(
            Table(
                "rollouts", [{"text": f"{text}{step}", "reward": torch.tensor(step / 2)}], step, append=True
            )
        )


def increments(run_dir, key):
    run = wandb_run(run_dir)
    cells = [row[key] for row in run.rows if key in row]
    return cells, [json.loads((run.files / each["path"]).read_text())["data"] for each in cells]


def test_each_backend_gets_all_rows(run_dir):
    with Bus(run_dir, [TensorBoard(), WandB()], strict=True) as bus:
        add(bus, [0, 1])
        add(bus, [1], "again")
        bus.emit(Table("rollouts", [{"text": "new", "step": "own"}], 2, append=True))
    table = busylog.read(run_dir).table("rollouts")
    assert list(table.columns) == ["step", "text", "reward", "step_"]
    assert (list(table.step), list(table.text)) == ([0, 1, 1, 2], ["a0", "a1", "again1", "new"])
    for loader in LOADERS:
        with board(run_dir, loader) as loaded:
            assert all(each in str(loaded.texts()) for each in table.text)
    cells, parts = increments(run_dir, "rollouts")
    assert [row[0] for part in parts for row in part] == list(table.text)
    if not hasattr(wandb.Table(), "log_mode"):
        pytest.skip("this SDK has no incremental tables")
    assert [
        (each["_type"], each["increment_num"], len(each["previous_increments_paths"])) for each in cells
    ] == [("incremental-table-file", at, at) for at in range(len(cells))]
    with pytest.raises(JournalError, match=r"no table 'rollout'\. Did you mean 'rollouts'"):
        busylog.read(run_dir).table("rollout")


def test_the_drop_in_loses_no_rows_that_outnumber_its_own(tmp_path):
    with wandb.init(dir=tmp_path) as run:
        add(run.bus, range(3))
        run.log({"loss": 1})
    _, parts = increments(run.bus.run_dir, "rollouts")
    artifacts = [each.artifact for each in records(run.bus.run_dir) if each.HasField("artifact")]
    stored = [
        json.loads(Path(file.local_path).read_text()) for each in artifacts for file in each.manifest.contents
    ]
    assert parts and sorted(
        row[0] for each in stored if "text" in each["columns"] for row in each["data"]
    ) == ["a0", "a1", "a2"]


def test_a_rewind_takes_rows_back_and_a_step_is_found_without_reading_the_rest(run_dir, monkeypatch):
    with Bus(run_dir, []) as bus:
        for step in range(200):
            add(bus, [step], "x" * 20_000)
            bus.flush() if step % 5 == 0 else None
        bus.rewind(150)
        add(bus, range(150, 160), "new")
    with Bus.attach(run_dir, name="judge") as guest:
        add(guest, [155], "guest")
    run = busylog.read(run_dir)
    assert list(run.table("rollouts").step) == [*range(160), 155]
    assert run.table("rollouts", step=155).fillna("")[["guest", "text"]].values.tolist() == [
        ["", "new155"],
        ["judge", "guest155"],
    ]
    assert "rollouts table 161 step 0 to 159" in " ".join(command("show", run_dir).stdout.split())
    decoded, records_of = [], format.records_of
    monkeypatch.setattr(
        format, "records_of", lambda frame: decoded.append(len(frame.payload)) or records_of(frame)
    )
    assert len(run.table("rollouts", step=20)) == 1
    assert sum(decoded) < (run_dir / format.FILE_NAME).stat().st_size / 2


def test_many_names_are_all_counted(run_dir):
    with Bus(run_dir, []) as bus:
        for step in range(300):
            bus.emit(Text(f"sample {step}", "x", step))
    (found,) = json.loads(command("show", run_dir, "--json").stdout)
    assert [each["name"] for each in found["others"]] == [f"sample {step}" for step in range(300)]


def test_export_writes_a_table_or_some_metrics(run_dir, tmp_path):
    with Bus(run_dir, []) as bus:
        bus.emit(Metrics({"loss": 1, "lr": 2}, 0))
        bus.emit(
            Table(
                "t", [["=1+1", 1, 1, [1]], ["两\n行", 0.5, "x", None]], 0, columns=list("abcd"), append=True
            )
        )
    rows = list(csv.reader(io.StringIO(command("export", run_dir, "-m", "t").stdout)))
    assert rows == [["step", *"abcd"], ["0", "'=1+1", "1", "1", "[1]"], ["0", "两\n行", "0.5", "x", ""]]
    command("export", run_dir, "-m", "t", "-o", path := tmp_path / "t.parquet")
    assert pandas.read_parquet(path).fillna("").values.tolist() == [
        [0, "=1+1", 1.0, "1", "[1]"],
        [0, "两\n行", 0.5, "x", ""],
    ]
    assert [row.partition(",")[0] for row in command("export", run_dir, "-m", "lr").stdout.split()] == [
        "name",
        "lr",
    ]
    assert "no run has the name 'x'" in command("export", run_dir, "-m", "x", code=1).stderr


JOB = """
    rank, world = join()
    saved = run_dir.parent / "saved.json"
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        if is_resumed := saved.exists():
            bus.load_state_dict(json.loads(saved.read_text()))
        for step in range(3 if is_resumed else 0, 5):
            dist.barrier()
            size = 1_500_000 if step == 0 and rank else 1
            rows = {"is resumed": [is_resumed] * 7, "text": ["x" * size] * 7}
            bus.emit(Table("rollouts", rows, step, append=True))
            if step == 2 and (state := bus.state_dict()) and rank == 0:
                saved.write_text(json.dumps(state))
    dist.destroy_process_group()
"""


def test_every_rank_adds_rows_through_a_resume(run_dir):
    for _ in range(2):
        assert "busylog" not in jobs.run_job(JOB, run_dir)
    counts = busylog.read(run_dir).table("rollouts").groupby(["step", "rank", "is resumed"]).size()
    assert counts.to_dict() == {(step, rank, step > 2): 7 for step in range(5) for rank in (0, 1)}


UNEVEN = """
    rank, world = join()
    way, skew = {way!r}, {skew}
    saved = run_dir.parent / "saved.json"
    is_again = saved.exists()
    if rank and skew:
        true_time = time.time
        time.time = lambda: true_time() + skew

    def emit(step):
        bus.emit(Table("rollouts", {{"is again": [is_again]}}, step, append=True))
        bus.emit(Metrics({{"loss": 1.0}}, step))

    def in_turn(first, action):
        for turn in (first, 1 - first):
            if rank == turn:
                action()
                bus.flush()
            dist.barrier()
            if rank == 0 and first == 1:
                bus.flush()  # The writer takes in what the other rank sent.

    def go_back():
        if way == "rewind":
            bus.rewind(2)
        elif way == "load" or (way == "the writer loads" and rank == 0):
            bus.load_state_dict(json.loads(saved.read_text()))
        emit(2)

    with Bus(run_dir, [], strict=True) as bus:
        for step in range(0 if is_again else 4):
            emit(step)
            if step == 1 and (state := bus.state_dict()) and rank == 0:
                saved.write_text(json.dumps(state))
            bus.flush()
            dist.barrier()
        if is_again or way == "rewind":
            is_again = True
            in_turn({first}, go_back)
            emit(3)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("first", "skew"), [(1, 0), (0, -3600)], ids=["ahead", "with a slow clock"])
@pytest.mark.parametrize("way", ["load", "the writer loads", "rewind", "restart"])
def test_a_rank_keeps_its_new_rows_whoever_goes_back_first(run_dir, way, first, skew):
    for _ in range(1 if way == "rewind" else 2):
        jobs.run_job(UNEVEN.format(way=way, first=first, skew=skew), run_dir)
    rows = busylog.read(run_dir).table("rollouts")
    found = sorted(rows[["step", "rank", "is again"]].itertuples(index=False, name=None))
    assert found == [(step, rank, step > 1) for step in range(4) for rank in (0, 1)]


def test_rows_that_were_on_their_way_go_with_a_rewind(run_dir):
    job = """
        rank, world = join()
        with Bus(run_dir, [], strict=True) as bus:
            for step in range(4):
                bus.emit(Table("rollouts", {"step again": [step]}, step, append=True))
            dist.barrier()
            if rank == 0:
                bus.rewind(2)
                bus.flush()
            dist.barrier()
            if rank:
                bus.rewind(2)
        dist.destroy_process_group()
    """
    jobs.run_job(job, run_dir)
    assert sorted(busylog.read(run_dir).table("rollouts")["step"]) == [0, 0, 1, 1]


def test_a_restart_with_no_state_replaces_the_rows_of_its_first_step(run_dir):
    for attempt, start in enumerate((0, 97)):
        with Bus(run_dir, []) as bus:
            for step in range(start, 100 + attempt):
                bus.emit(Table("rollouts", {"attempt": [attempt]}, step, append=True))
                bus.emit(Metrics({"loss": 1.0}, step))
    assert list(busylog.read(run_dir).table("rollouts")["attempt"]) == [0] * 97 + [1] * 4
