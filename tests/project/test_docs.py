"""The manual's examples run as a reader would run them, and its links and docstrings are whole."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import faults, jobs
from support.backends import board_scalars, csv_scalars
from test_public_surface import MADE_BY_BUSYLOG, MODULES

import busylog

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIAL, RECIPES = (ROOT / "docs" / name for name in ("tutorial.md", "recipes.md"))
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def blocks_in(text, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def shell(line, folder, fails=False, **variables):
    env = os.environ | ENVIRONMENT | variables
    result = subprocess.run(["bash", "-c", line], cwd=folder, env=env, capture_output=True, text=True)
    assert (result.returncode != 0) == fails, result.stderr
    assert fails or "busylog:" not in result.stderr.replace("busylog: this job", "")  # That one is only news.
    return result.stdout + result.stderr


def follow(text, folder):
    """Saves each block under the name in its first comment, and types each command. Gives what they print."""
    for block in blocks_in(TUTORIAL.read_text() + text, "python|bash"):
        (folder / re.search(r"^# (\S+)", block, re.MULTILINE)[1]).write_text(block)
    return [shell(line, folder, "--crash" in line) for line in "".join(blocks_in(text, "sh")).splitlines()]


def recipe(title, folder):
    return follow(RECIPES.read_text().split(f"## {title}\n")[1].split("\n## ")[0], folder)


def assert_each_step_once(run_dir, name, statuses):
    run = busylog.read(run_dir)
    for points in (
        run.scalars(name),
        board_scalars(run_dir)[name],
        csv_scalars(run_dir / "metrics.csv")[name],
    ):
        assert [step for step, _ in points] == list(range(300))
    assert [attempt.status for attempt in run.attempts][-len(statuses) :] == statuses


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks_in(page.read_text(), "python") and page not in (TUTORIAL, RECIPES)],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order_without_a_warning(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks_in(page.read_text(), "python")))
    shell("python example.py", tmp_path)


def test_the_tutorial_in_one_process(tmp_path):
    printed = follow(TUTORIAL.read_text().partition("## Several GPUs")[0], tmp_path)
    assert re.search("raised RuntimeError at resume.py.*the node went down", printed[4])
    assert_each_step_once(tmp_path / "runs/resumed", "train/loss", ["failed", "finished"])


@pytest.mark.slow
def test_the_whole_tutorial(tmp_path):
    assert follow(TUTORIAL.read_text(), tmp_path)[-1].count("finished") == 3
    assert_each_step_once(tmp_path / "runs/many", "train/loss", ["finished"])
    assert [step for step, _ in busylog.read(tmp_path / "runs/many").scalars("val/loss")] == [99, 199, 299]


SRUN = """
import os, runpy, signal, sys, time
from busylog import Bus

def emit(bus, event, emit=Bus.emit):
    emit(bus, event)
    if event.step == int(os.environ["PREEMPTED_AT"]):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(100)

Bus.emit, sys.argv = emit, sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
def test_the_recipe_for_slurm(tmp_path):
    recipe("A SLURM job that is pre-empted", tmp_path)
    (tmp_path / "srun.py").write_text(SRUN)
    for step in ("150", "-1"):
        job = 'srun() { python srun.py "$@"; }; source job.sh'
        shell(job, tmp_path, step == "150", SLURM_JOB_ID="7", PREEMPTED_AT=step)
    assert_each_step_once(tmp_path / "runs/job-7", "loss", ["interrupted", "finished"])


@pytest.mark.slow
def test_the_recipe_for_an_evaluator(tmp_path):
    recipe("An evaluator", tmp_path)
    assert [step for step, _ in csv_scalars(tmp_path / "runs/scored/metrics.csv")["eval/loss"]] == [
        99,
        199,
        299,
    ]


@pytest.mark.slow
def test_the_recipe_for_a_nan(tmp_path):
    _, shown, plotted = recipe("Finding a NaN", tmp_path)
    assert re.search(r"alert .*: Not finite at step \d+: the ", shown) and "weight_norm/0.weight" in plotted


@pytest.mark.slow
def test_the_recipe_for_a_slow_step(tmp_path):
    assert "total += loss.item()" in recipe("Finding a slow step", tmp_path)[0]
    assert dict(busylog.read(tmp_path / "runs/slow").scalars("time/data"))[30] >= 0.3
    assert "time/step" in (tmp_path / "trace.json").read_text()


@pytest.mark.slow
def test_the_recipe_for_a_hang(tmp_path):
    launched, _ = RECIPES.read_text().split("## My job hangs\n")[1].split("```sh")[:2]
    (tmp_path / "hang.py").write_text(blocks_in(launched, "python")[0])
    command = [sys.executable, *jobs.launcher(3), "hang.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | jobs.ENV, stdout=subprocess.DEVNULL) as job:
        try:
            faults.until(tmp_path / "runs/hang", kind="hang", step=119)
        finally:
            job.terminate()
    words = r"because rank 1 \(on \S+\) hung at hang.py:12 in load,\snear\sstep\s119"
    assert re.search(words, shell("busylog why runs/hang", tmp_path)) and re.search(
        words, RECIPES.read_text()
    )


def test_the_recipe_for_actors(tmp_path):
    recipe("RL actors", tmp_path)
    counts = {name: each.count for name, each in busylog.read(tmp_path / "runs/agent").summary.items()}
    assert counts == {"learner/loss": 60} | {f"actor{number}/reward": 20 for number in range(3)}


def test_the_manual_is_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 20_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_table_of_events_names_real_fields():
    rows = re.findall(r"^\| \[?`(\w+)`.*\| (`.*) \|$", (ROOT / "docs/events.md").read_text(), re.MULTILINE)
    assert len(rows) >= 12
    for kind, fields in rows:
        assert {*re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", fields))} <= {
            *getattr(busylog, kind).__struct_fields__
        }


def public_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if inspect.isclass(thing := getattr(module, name)) or inspect.isfunction(thing):
                yield name, thing
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                is_inherited = any(hasattr(base, member) for base in thing.__bases__)
                if (
                    member[0] != "_"
                    and not is_inherited
                    and isinstance(value, property | classmethod | type(follow))
                ):
                    yield f"{name}.{member}", getattr(thing, member)


def unexplained(thing):
    if not thing.__doc__:
        return ["a docstring"]
    if isinstance(thing, property) or thing in MADE_BY_BUSYLOG:
        return []
    try:
        arguments = inspect.signature(thing).parameters
    except ValueError:  # An exception that takes any.
        return []
    explained = (
        {"self", "wall_time", "rank", "guest", "script_row"}
        if inspect.isclass(thing) and issubclass(thing, busylog.Event)
        else {"self"}
    )
    return [
        name
        for name in arguments
        if name not in explained and not re.search(rf"^ +\**{name}:", thing.__doc__, re.MULTILINE)
    ]


def test_every_public_name_has_a_docstring_that_gives_its_arguments():
    found = {name: unexplained(thing) for name, thing in public_names()}
    assert len(found) > 100 and {name: missing for name, missing in found.items() if missing} == {}


def test_the_reference_lists_every_name():
    listed = re.findall(r"^\.\. \S+:: (\w+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert [name for name in busylog.__all__ if name not in listed and not name.endswith("Error")] == []
