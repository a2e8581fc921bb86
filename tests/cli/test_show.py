"""`show`, `tail` and `export`, after a run."""

import csv
import io
import json
import math
import re
import shutil

import numpy as np
import pandas
import pytest
from support.scripts import command, log

from busylog import Alert, Bus, HParams, Image, Metrics, Progress, Text
from busylog.integrations.summary_writer import SummaryWriter
from busylog.subscribers import Jsonl


def words(output):
    return [" ".join(line.split()) for line in output.splitlines()]


def test_it_leads_with_the_cause_the_alerts_the_first_nan_and_the_best(run_dir, cli):
    with pytest.raises(KeyError), Bus(run_dir, []) as bus:
        bus.emit(HParams({f"key{at}": at for at in range(40)}, metrics={"best": 0.75}))
        for step in range(20):
            bus.emit(Metrics({"loss": abs(step - 5) if step < 12 else math.nan, "val/acc": step % 9}, step))
        bus.emit(Metrics({f"other{at}": at for at in range(40)}))
        for number in range(30):
            bus.emit(Alert(f"number {number}"))
        raise KeyError("why")
    lines = words(cli("show", "run"))
    assert lines[1] == "status failed"
    assert lines[2].startswith("why The job failed because the script raised KeyError at test_show.py:")
    assert [re.sub(r"^alert \S+ \d\d:\d\d: ", "alert ", each) for each in lines[3:11]] == [
        *(f"alert number {number}" for number in (0, 1, 28, 29)),
        "and 26 more between those: see them with --all",
        "first NaN loss is not finite at step 12",
        "best val/acc 8 at step 8",
        "loss 0 at step 5",
    ]
    folds = [line.partition(":")[0] for line in lines[13:] if line.startswith("and ")]
    assert folds == ["and 28 more hparams", "and 18 more metrics"] and "best 0.75" in lines
    everything, chosen = cli("show", "run", "--all"), cli("show", "run", "-m", "*39")
    assert all(each in everything for each in ("number 15", "key39", "other39", "Traceback"))
    assert "key39" in chosen and "other39" in chosen and "key3 " not in chosen and "val/acc" not in chosen
    (data,) = json.loads(cli("show", "run", "--json"), parse_constant=pytest.fail)
    assert (data["final"], data["attempts"][0]["error"]) == ({"best": 0.75}, "KeyError: 'why'")
    assert data["metrics"][0] == {"name": "loss", "axis": "step", "count": 20, "step": 19, "last": "NaN"} | {
        "min": 0,
        "min_step": 5,
        "max": 6,
        "max_step": 11,
        "first_bad_step": 12,
    }


def test_a_sparkline_shows_one_spike_in_a_long_run(run_dir, cli):
    with Bus(run_dir, []) as bus:
        for step in range(20_000):
            fall = 10 - step / 2000
            bus.emit(Metrics({"loss": 9 if step == 15_000 else fall, "ramp": step}, step))
    loss, ramp = (line.split()[-1] for line in cli("show", "run").splitlines()[-2:])
    assert loss[17:20].count("▇") == 1 and set(loss[20:]) <= set("▁▂") and list(ramp) == sorted(ramp)


def test_two_runs_show_what_differs(tmp_path, cli):
    for name, depth in (("a", 2), ("b", 3)):
        with Bus(tmp_path / name, []) as bus:
            bus.emit(HParams({"model": {"depth": depth, "width": 8}}))
            log(bus, [depth])
        (record,) = (tmp_path / name / "attempts").glob("*.json")
        record.write_text(json.dumps({"packages": {"same": "1", "timm": f"0.{depth}"}}))
        record.with_suffix(".txt").write_text(f"commit {name * 40}\nchanges none\n")
    assert "model/width 8" in words(cli("show", "a", "-m", "model.width"))
    assert words(cli("show", "a", "b"))[:6] == [
        "run a b",
        "status finished finished",
        f"commit {'a' * 12} {'b' * 12}",
        "model/depth 2 3",
        "timm (package) 0.2 0.3",
        "The same in each: 1 hparam",
    ]


def test_a_folder_of_runs_and_a_drop_in_writers_folder(sweep, cli):
    assert len(cli("show", "sweep").splitlines()) == 7
    with SummaryWriter("logs") as writer:
        writer.add_scalar("loss", 0.5, 3)
    assert {"run logs", "best loss 0.5 at step 3"} < set(words(cli("show", "logs")))
    assert "step 3  loss 0.5" in command("tail", "logs").stdout
    with SummaryWriter("logs"), SummaryWriter("logs"):
        pass
    assert words(cli("show", "logs"))[0] == "run logs logs (2)"
    assert "holds 6 runs" in cli("tail", "sweep", code=1)


def test_tail_gives_a_phase_its_true_time(run_dir):
    with Bus(run_dir, []) as bus:
        for step in range(5001):
            bus.emit(Progress("train", step, 5000, wall_time=1 + step / 10_000))
    lines = command("tail", run_dir, "-n", 12).stdout.splitlines()
    assert len(lines) == 13 and "done in 500 ms" in lines[-1]


def test_tail_filters_by_name_and_shows_text(run_dir):
    with Bus(run_dir, []) as bus:
        bus.emit(Text("val/sample", "one\n\x1b[2Jtwo", 0))
        bus.emit(Metrics({"val/loss": 1, "lr": 2}, 1))
        bus.emit(Text("other", "no"))
        log(bus, range(5000))
    shown = command("tail", run_dir, "-m", "val/*").stdout
    assert shown == "step 0  val/sample\n    one\n    \\x1b[2Jtwo\nstep 1  val/loss 1\n"
    assert "Did you mean 'loss'?" in command("tail", run_dir, "-m", "los").stderr


def test_json_lines_still_find_their_media_after_a_move(run_dir, tmp_path):
    with Bus(run_dir, [Jsonl()]) as bus:
        bus.emit(Image("picture", np.zeros((4, 4))))
    moved = shutil.move(run_dir, tmp_path / "moved")
    (path,) = json.loads((moved / "events.jsonl").read_text())["data"]
    assert path.startswith("media/") and (moved / path).is_file()


def test_export_of_many_runs_names_each(sweep, cli, tmp_path):
    rows = list(csv.DictReader(io.StringIO(command("export", sweep).stdout)))
    assert list(rows[0]) == ["run", "name", "axis", "step", "value", "wall_time"]
    cli("export", "sweep/lr0.5-s0", "sweep/lr0.5-s2", "-o", "two.parquet")
    assert pandas.read_parquet("two.parquet").run.value_counts().to_dict() == {
        "sweep/lr0.5-s0": 33,
        "sweep/lr0.5-s2": 18,
    }
    events = map(json.loads, command("export", sweep, "-f", "jsonl").stdout.splitlines())
    assert (
        {event["run"] for event in events}
        == {row["run"] for row in rows}
        == {p.name for p in sweep.iterdir()}
    )


def test_a_trace_has_each_timer_on_a_track_with_no_overlap(run_dir, cli, tmp_path):
    with Bus(run_dir, []) as bus:
        for step in range(3):
            with bus.timer("step", step, rates={"rate": 1}), bus.timer("inner"), bus.timer("inner"):
                pass
        bus.emit(Alert("odd", "text"))
    cli("export", "run", "-f", "trace", "-o", "trace.json")
    items = json.loads((tmp_path / "trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    tracks = {item["tid"]: item["args"]["name"] for item in items if item["name"] == "thread_name"}
    assert set(tracks.values()) == {"step", "inner", "alerts"}
    slices = [item for item in items if item["ph"] == "X"]
    assert [item["args"]["step"] for item in slices if item["name"] == "step"] == [0, 1, 2] and len(
        slices
    ) == 9
    for track in tracks:
        ends = [
            end for each in slices if each["tid"] == track for end in (each["ts"], each["ts"] + each["dur"])
        ]
        assert ends == sorted(ends)
