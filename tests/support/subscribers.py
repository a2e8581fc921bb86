"""Subscribers that misbehave. They live in a module, so that a child process can import them."""

import os
import sys
import threading

from busylog import Metrics, Subscriber
from busylog.testing import Recorder


class Wedged(Recorder):
    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Event(), threading.Event()

    def write(self, events):
        self.entered.set()
        self.released.wait()
        super().write(events)


class Failing(Recorder):
    """Raises whatever `fault` returns for a batch."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def write(self, events):
        if error := self.fault(events):
            raise error
        super().write(events)


class InChild(Subscriber):
    """Keeps steps in memory until a flush, so that its death loses what its cursor doesn't cover."""

    process = True
    accepts = (Metrics,)

    def __init__(self, dies_at=None, hangs_at=None):
        self.dies_at, self.hangs_at, self.steps = dies_at, hangs_at, []

    def open(self, run):
        self.run = run
        (run.dir / "modules").write_text(" ".join(sys.modules))
        (run.dir / "pid.new").write_text(str(os.getpid()))
        (run.dir / "pid.new").replace(run.dir / "pid")

    def write(self, events):
        for event in events:
            if event.step == self.dies_at:
                os._exit(3)
            if event.step == self.hangs_at:
                (self.run.dir / "hung").touch()
                threading.Event().wait()
            self.steps.append(event.step)

    def flush(self):
        with (self.run.dir / "steps").open("a") as file:
            file.writelines(f"{step}\n" for step in self.steps)
        self.steps.clear()

    def close(self, status):
        (self.run.dir / "status").write_text(status)


class Echo(Subscriber):
    accepts = (Metrics,)

    def __init__(self, process):
        self.process = process

    def open(self, run):
        self.run = run
        run.url = "http://localhost/echo"
        run.warn("hello")

    def write(self, events):
        for event in events:
            if "loss" in event.values:
                self.run.emit(Metrics({"echo": event.values["loss"]}, event.step))


def child_pid(run_dir):
    return int((run_dir / "pid").read_text())


def child_steps(run_dir):
    return [int(line) for line in (run_dir / "steps").read_text().split()]
