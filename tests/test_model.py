"""Any sequence of calls leaves in the journal, TensorBoard and CSV what a few plain lists say it should."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from support.backends import board_scalars, csv_scalars, float32

import busylog
from busylog import Bus, Metrics
from busylog.reading.json_lines import line_of
from busylog.reading.run import overview
from busylog.subscribers import Csv, Jsonl, TensorBoard

pytestmark = pytest.mark.usefixtures("in_miniature")

AXES = ("step", "epoch")
axes, values, weights = st.sampled_from(AXES), st.integers(-50, 50), st.integers(1, 4)
strides = st.integers(0, 2)


def mean(pairs):
    return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self.scratch.name)
        self.points = []  # Each is an axis, a name, a step and a value.
        self.steps = dict.fromkeys(AXES, 0)
        self.repeats = {axis: [] for axis in AXES}  # What is to be reduced at the present step.
        self.checkpoints = []
        self.open()

    def open(self):
        self.bus = Bus(self.folder, [TensorBoard(), Csv(), Jsonl()], strict=True)
        self.tracker, self.window = self.bus.tracker(), []
        for axis, step in self.steps.items():
            self.bus.set_step(step, axis)

    def complete(self, *which):
        for axis in which or AXES:
            if repeats := self.repeats[axis]:
                self.points.append((axis, f"reduced_{axis}", self.steps[axis], mean(repeats)))
            self.repeats[axis] = []

    def advance(self, axis, stride):
        """The step to give, which is None if it stays."""
        if not stride:
            return None
        self.complete(axis)
        self.steps[axis] += stride
        return self.steps[axis]

    @rule(axis=axes, stride=strides, value=values)
    def emit(self, axis, stride, value):
        self.bus.emit(Metrics({f"plain_{axis}": value}, self.advance(axis, stride), axis=axis))
        self.points.append((axis, f"plain_{axis}", self.steps[axis], value))

    @rule(axis=axes, stride=strides, repeats=st.lists(st.tuples(values, weights), min_size=1, max_size=3))
    def reduce(self, axis, stride, repeats):
        step = self.advance(axis, stride)
        for value, weight in repeats:
            self.bus.emit(Metrics({f"reduced_{axis}": value}, step, axis=axis, reduce="mean", weight=weight))
        self.repeats[axis] += repeats

    @rule(value=values, weight=weights)
    def update(self, value, weight):
        self.tracker.update({"tracked": value}, weight)
        self.window.append((value, weight))
        assert self.tracker.peek() == {"tracked": mean(self.window)}

    @precondition(lambda self: self.window)
    @rule(stride=strides, reset=st.booleans())
    def end_window(self, stride, reset):
        future = self.tracker.emit(self.advance("epoch", stride), axis="epoch", reset=reset)
        assert future.result(60) == {"tracked": mean(self.window)}
        self.points.append(("epoch", "tracked", self.steps["epoch"], mean(self.window)))
        self.window = [] if reset else self.window

    @rule(axis=axes, back=st.integers(0, 4))
    def rewind(self, axis, back):
        self.complete()
        self.steps[axis] = step = max(self.steps[axis] - back, 0)
        self.bus.rewind(step, axis)
        self.points = [point for point in self.points if point[0] != axis or point[2] < step]

    @rule()
    def save(self):
        self.complete()
        self.checkpoints.append((self.bus.state_dict(), self.points.copy(), self.steps.copy()))

    @precondition(lambda self: self.checkpoints)
    @rule(number=st.integers(0, 9))
    def load(self, number):
        self.complete()
        state, points, steps = self.checkpoints[number % len(self.checkpoints)]
        self.bus.load_state_dict(state)
        self.points, self.steps = points.copy(), steps.copy()

    @rule()
    def flush(self):
        self.complete()
        self.bus.flush()
        self.compare()

    def reopen(self):
        self.complete()
        self.bus.set_status("interrupted")
        self.bus.close()
        self.open()

    @rule(number=st.integers(0, 9))
    def restart_with_a_call(self, number):
        self.save()
        self.reopen()
        self.load(number - 1)

    @rule(back=st.integers(0, 5))
    def restart_without_a_call(self, back):
        self.train(20)
        self.reopen()
        self.steps["step"] -= back
        self.points = [point for point in self.points if point[0] != "step" or point[2] <= self.steps["step"]]
        self.train(3)
        self.emit("epoch", 1, 0)

    def train(self, steps):
        for _ in range(steps):
            self.emit("step", 1, steps)

    def teardown(self):
        with self.scratch:
            self.complete()
            self.bus.close()
            self.compare()

    def compare(self):
        run, on_board = busylog.read(self.folder), board_scalars(self.folder)
        in_csv = {
            name: found for path in self.folder.glob("*.csv") for name, found in csv_scalars(path).items()
        }
        assert (self.folder / "events.jsonl").read_bytes() == b"".join(map(line_of, run.events()))
        summed_up = {
            name: (s.count, s.step, s.last, s.min, s.max) for (name, _), s in overview(run).series.items()
        }
        for name in ("tracked", *(f"{kind}_{axis}" for kind in ("plain", "reduced") for axis in AXES)):
            expected = [(step, value) for _, each, step, value in self.points if each == name]
            assert run.scalars(name) == expected
            assert in_csv.get(name, []) == expected
            assert on_board.get(name, []) == float32(expected)
            found = [value for _, value in expected]
            assert summed_up.get(name, []) == (
                expected and (len(found), *expected[-1], min(found), max(found))
            )


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=40, stateful_step_count=30)
