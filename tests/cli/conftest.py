import fcntl
import math
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pyte
import pytest
from click.testing import CliRunner

from busylog import Bus, HParams, Metrics
from busylog.cli import main

ODD = "[b]$x^$\x1b[2J 日本"


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, as through a pipe."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return call


@pytest.fixture
def on_a_terminal(tmp_path):
    """Gives the rows that a real process leaves on a screen. It fails if one of them has wrapped."""

    def call(columns, *arguments, **variables):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 200, columns, 0, 0))
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        command, data = [sys.executable, "-m", "busylog", *arguments], b""
        with subprocess.Popen(command, stdout=theirs, cwd=tmp_path, env=env | variables) as process:
            os.close(theirs)
            with suppress(OSError):
                while chunk := os.read(ours, 1 << 16):
                    data += chunk
        os.close(ours)
        pyte.ByteStream(screen := pyte.Screen(columns, 200)).feed(data)
        assert (process.returncode, screen.cursor.y) == (0, data.count(b"\n")) and b"\x1b[2J" not in data
        return "\n".join(row.rstrip() for row in screen.display).rstrip()

    return call


@pytest.fixture
def sweep(tmp_path):
    """The loss falls to `lr` plus `seed`, and rises by 1 at the end. Seed 2 logs less often."""
    for lr in (0.5, 10.0):
        for seed in (0, 1, 2):
            with Bus(tmp_path / "sweep" / f"lr{lr}-s{seed}", [], provenance=False) as bus:
                settings = {"optim": {"lr": lr, "name": "sgd"}, "seed": seed, ODD: ODD * seed}
                bus.emit(HParams(settings, metrics={"test/score": seed}))
                for step in range(0, 11, 1 + (seed == 2)):
                    loss = math.nan if (lr, seed) == (10, 0) else lr + seed + abs(8 - step) / 2
                    bus.emit(Metrics({"val/loss": loss, "val/acc": step / 10 + seed, ODD: step}, step))
    return tmp_path / "sweep"
