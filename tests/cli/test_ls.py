import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import log

from busylog import Bus, HParams, Metrics


def rows(cli, *arguments):
    return json.loads(cli("ls", "sweep", "--json", *arguments))


def labels(cli, *arguments):
    return " ".join(row["run"].removeprefix("lr") for row in rows(cli, *arguments))


def test_a_row_has_the_hparams_that_differ_and_the_main_scores(sweep, cli):
    heading, first, *rest = (line.split() for line in cli("ls", "sweep", "--where", "seed=0").splitlines())
    assert " ".join(heading) == "run status step age optim/lr val/loss:min val/acc:max test/score:final"
    assert first[:3] + first[5:] == ["lr0.5-s0", "finished", "10", "0.5", "0.5", "1", "0"] and len(rest) == 1


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("", "0.5-s0 0.5-s1 0.5-s2 10.0-s0 10.0-s1 10.0-s2"),
        ("--sort val/loss:min", "0.5-s0 0.5-s1 0.5-s2 10.0-s1 10.0-s2 10.0-s0"),
        ("--sort val/loss:min -r", "10.0-s2 10.0-s1 0.5-s2 0.5-s1 0.5-s0 10.0-s0"),
        ("--sort val/acc --where lr=10", "10.0-s2 10.0-s1 10.0-s0"),
        ("--sort test/score --where optim.lr=5e-1", "0.5-s2 0.5-s1 0.5-s0"),
        ("--sort seed --where seed!=1 --where status=finished", "0.5-s0 10.0-s0 0.5-s2 10.0-s2"),
        ("--where val/loss:min<2 --where optim/name=s*", "0.5-s0 0.5-s1"),
        ("--where val/loss=nan", "10.0-s0"),
        ("--where run=*-s1", "0.5-s1 10.0-s1"),
    ],
)
def test_sorting_and_choosing(sweep, cli, options, order):
    assert labels(cli, *options.split()) == order


def test_groups_have_a_mean_and_a_deviation(sweep, cli):
    options = ("--group-over", "seed", "--group-over", "*x^*", "--sort", "val/loss:min")
    first, second = rows(cli, *options)
    assert (first["hparams"], len(first["runs"])) == ({"optim/lr": 0.5}, 3)
    assert first["metrics"]["val/loss:min"] == {"mean": 1.5, "deviation": 1, "count": 3}
    assert second["metrics"]["val/loss:min"]["mean"] == "NaN"
    assert "1.5 ± 1" in cli("ls", "sweep", *options)
    assert "add --group-over [b]" in cli("ls", "sweep", "--group-over", "seed", "--where", "lr=10")


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--sort val/los:min", 1, "Did you mean 'val/loss'?"),
        ("--where sed=1", 1, "Did you mean 'seed'?"),
        ("--group-over sed", 1, "Did you mean 'seed'?"),
        ("--sort val/*", 1, "could be any of val/loss, val/acc"),
        ("--where seed", 2, "is no test such as"),
        ("--where seed<x", 2, "with a number"),
        ("--where seed=7", 0, "None of the 6 runs passes seed=7"),
    ],
)
def test_mistakes_are_named(sweep, cli, options, code, message):
    assert message in cli("ls", "sweep", *options.split(), code=code)


def test_nothing_is_joined_or_ranked_on_a_guess_in_silence(tmp_path, cli):
    for name, settings in {"a": {"wd": 0, "seed": 0}, "b": {"wd": 0.0, "seed": 1}, "bare": {}}.items():
        with Bus(tmp_path / "sweep" / name, []) as bus:
            bus.emit(HParams(settings))
            bus.emit(Metrics({"valAcc": len(name), "quality": 1, "loss": 1.7e308 * (-1) ** (name == "a")}, 0))
            bus.emit(Metrics({"quality": 2}, 0, axis="epoch"))
            bus.emit(Metrics({"loss": math.nan}, 1))
    output = cli("ls", "sweep", "--group-over", "seed", "--sort", "quality")
    notes = ("no hparams to group by", "the lowest is first", "quality is on several axes")
    assert all(each in output for each in notes) and "\n2 finished" in output and "0 ± inf!" in output
    assert labels(cli, "--sort", "valAcc") == "bare a b"


def test_damaged_live_nested_and_linked_runs(sweep, cli):
    (sweep / "lr0.5-s0" / "journal.busylog").write_text("not a journal at all, by any means")
    journal = sweep / "lr0.5-s1" / "journal.busylog"
    journal.write_bytes(journal.read_bytes().replace(b"sgd", b"xxx"))
    (sweep / "circle").symlink_to(sweep)
    with Bus(sweep / "lr0.5-s2" / "inner", []) as bus:
        log(bus, [7])
        bus.flush()
        output = cli("ls", "sweep")
    statuses = dict(line.split()[:2] for line in output.splitlines()[1:8])
    assert [*statuses.values()] == ["unreadable", "damaged", "finished", "running", *["finished"] * 3]
    assert "lr0.5-s2/inner" in statuses and "is not a busylog journal" in output


@pytest.mark.parametrize("columns", [80, 160])
def test_every_output_fits_the_terminal_and_text_stays_text(sweep, on_a_terminal, columns):
    for command in (
        "ls sweep",
        "show sweep/lr0.5-s2",
        "show sweep/lr0.5-s1 sweep/lr0.5-s2",
        "plot sweep -m *x*",
    ):
        assert r"[b]$x^$\x1b[2J" in (shown := on_a_terminal(columns, *command.split())), shown


def test_a_narrow_terminal_keeps_the_score_and_says_what_it_left_out(sweep, on_a_terminal):
    heading, *_, last = on_a_terminal(60, "ls", "sweep", "--sort", "val/acc:max").splitlines()
    assert heading.split()[-1] == "val/acc:max" and last.startswith("No room for")


@pytest.mark.slow
def test_the_example_goes_from_training_to_a_ranking_and_a_figure(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "sweep.py"
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    scores = [float(line.split()[-3]) for line in result.stdout.splitlines() if line.startswith("lr0")]
    assert len(scores) == 12 and scores == sorted(scores) and result.stdout.count("3 finished") == 4
    assert (tmp_path / "runs" / "sweep.pdf").read_bytes().startswith(b"%PDF")


def test_a_long_name_loses_its_middle_in_a_terminal_and_nothing_in_a_pipe(tmp_path, cli, on_a_terminal):
    name = "first" + "-" * 200 + "last"
    with Bus(tmp_path / "sweep" / name, []) as bus:
        log(bus, [0])
    assert cli("ls", "sweep").splitlines()[1].split()[0] == name
    assert re.match("first-+…-+last +finished", on_a_terminal(80, "ls", "sweep").splitlines()[1])
