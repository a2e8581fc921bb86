"""Runs a test's script in a real process."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from busylog import Metrics
from support.waiting import wait_until

PRELUDE = """\
import os, signal, sys, threading, time
from pathlib import Path
import busylog
from busylog import *
from busylog.subscribers import *
from busylog.testing import Recorder
from support.scripts import log
from support.subscribers import *
from support.waiting import wait_until
run_dir = Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for background jobs.
def say(word): print(word, flush=True)
"""

_PATHS = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}


def log(bus, steps):
    for step in steps:
        bus.emit(Metrics({"loss": step / 2}, step))


def points(steps):
    """What `log` logs."""
    return [(step, step / 2) for step in steps]


@contextmanager
def started(source, run_dir, *arguments, launcher=(), env=None):
    path, text = run_dir.parent / "script.py", PRELUDE + textwrap.dedent(source)
    if not path.exists() or path.read_text() != text:  # Another rank may be reading it.
        path.write_text(text)
    process = subprocess.Popen(
        [sys.executable, *launcher, path, run_dir, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=run_dir.parent,
        env=os.environ | ENVIRONMENT | (env or {}),
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()


def finished(process, code=0):
    output, errors = process.communicate(timeout=150)
    assert process.returncode == code, errors
    return subprocess.CompletedProcess(process.args, code, output, errors)


def run(source, run_dir, *arguments, code=0, **options):
    with started(source, run_dir, *arguments, **options) as process:
        return finished(process, code)


def hear(process, word):
    for line in process.stdout:
        if line.strip() == word:
            return
    raise AssertionError(f"the script never said {word!r}:\n{process.stderr.read()}")


def command(*arguments, code=0, **options):
    result = subprocess.run(
        [sys.executable, "-m", "busylog", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def wait_until_stopped(pid):
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
