"""The usual calls follow their plans. That is shown by counting, and never by timing."""

import io

import numpy as np
import pytest
import torch
from support.counting import work_of

import busylog
from busylog import Bus, EventError, Metrics, Text, Vector
from busylog._base import memo
from busylog.journal import layouts
from busylog.journal.records import Row
from busylog.subscribers import Console, Csv, TensorBoard
from busylog.testing import Recorder


def usual_calls(bus, count):
    floats = {f"metric{index}": index + 0.5 for index in range(count)}
    scalars = {name: np.float32(value) for name, value in floats.items()}
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in floats.items()}
    tracker, names, vector = bus.tracker(), list(floats), torch.ones(count)
    return {
        "floats": (4, lambda step: bus.emit(Metrics(floats, step))),
        "a new dict": (
            4,
            lambda step: bus.emit(Metrics({**floats, f"{'count'}s": step, "done": False}, step)),
        ),
        "a prefix": (4, lambda step: bus.emit(Metrics(floats, step, prefix="train"))),
        "no step": (4, lambda step: bus.emit(Metrics(floats))),
        "another axis": (4, lambda step: bus.emit(Metrics(floats, step, axis="epoch"))),
        "NumPy": (4, lambda step: bus.emit(Metrics(scalars, step))),
        "tensors": (5, lambda step: bus.emit(Metrics(tensors, step))),
        "reduce": (6, lambda step: bus.emit(Metrics(floats, step, reduce="mean"))),
        "a tracker": (4, lambda step: tracker.update(floats)),
        "a tracker's tensors": (6, lambda step: tracker.update(tensors, 32)),
        "nested": (6, lambda step: bus.emit(Metrics({"train": floats, "lr": 0.1}, step))),
        "a value that is None": (4, lambda step: bus.emit(Metrics({"none": None, **floats}, step))),
        "a vector": (25, lambda step: bus.emit(Vector(names, vector, step))),
    }


@pytest.mark.parametrize("shape", list(usual_calls(Bus(None, enabled=False), 1)))
def test_a_usual_call_makes_a_few_calls_however_many_values_it_has(shape):
    found = []
    for count in (10, 200):
        with Bus(None, []) as bus:
            most, call = usual_calls(bus, count)[shape]
            first = work_of(lambda call=call: call(0))
            call(1)
            found.append(work_of(lambda call=call: call(2)))
    (calls, in_c), (more_calls, more_in_c) = found
    assert calls == more_calls <= most < first[0]
    # An `append` for each value that is not taken with all the rest, and a `tolist` for each tensor.
    assert more_in_c - in_c == 190 * (2 if "tensors" in shape else shape == "nested")


def test_a_timer_and_a_timed_item_only_note_their_clocks():
    with Bus(None, []) as bus:
        loader = iter(bus.timed(range(9), "wait"))

        def timer():
            with bus.timer("time", 1):
                pass

        timer(), next(loader)
        assert (work_of(timer)[0], work_of(lambda: next(loader))[0]) == (7, 2)


def test_no_dict_is_built_for_each_row_and_each_layout_is_made_once(run_dir, monkeypatch):
    made, dicts = [], []
    real_layout, real_values = layouts.Layout.__init__, Row.values.fget
    monkeypatch.setattr(layouts.Layout, "__init__", lambda *given: made.append(real_layout(*given)))
    monkeypatch.setattr(Row, "values", property(lambda row: dicts.append(1) or real_values(row)))
    names = [f"{run_dir}/{index}" for index in range(50)]
    with Bus(run_dir, [TensorBoard(), Csv(), Console(file=io.StringIO())], strict=True) as bus:
        for step in range(3000):
            bus.emit(Vector(names, np.ones(50, np.float32), step))
            bus.emit(Metrics({str(run_dir): 0.5}, step))
    assert (len(made), len(dicts) < 600) == (2, True)


def test_names_that_look_alike_are_not_confused():
    given = [
        ({"a": 1.0, "b": 2.0}, {}),
        ({"a": 1.0, "c": 2.0}, {}),
        ({"a": 1.0}, {}),
        ({"a": 1.0, "b": 2.0}, {"prefix": "p"}),
        ({"a": 1.0, "b": 2.0}, {"axis": "epoch"}),
        ({"a": 1, "b": 2.0}, {}),
        ({"a": 2**63, "b": 2.0}, {}),
        ({"a": np.float32(0.1), "b": 2.0}, {}),
        ({"a": 0.1, "b": 2.0}, {}),
        ({"a": torch.tensor(2**60 + 1), "b": torch.tensor(0.1, dtype=torch.float64)}, {}),
        ({"a": torch.tensor(0.1), "b": torch.tensor([7])}, {}),
    ]
    given = [each for each in given for _ in range(3)] + given[::-1]
    with Bus(None, [recorder := Recorder()]) as bus:
        for values, options in given:
            bus.emit(Metrics(values, 0, **options))
            bus.emit(Vector(list(values), np.arange(len(values)), 0, **options))
    for (values, options), event, vector in zip(
        given, recorder.events[::2], recorder.events[1::2], strict=True
    ):
        start = "p/" * ("prefix" in options)
        expected = {start + name: v.item() if hasattr(v, "item") else v for name, v in values.items()}
        assert (repr(event.values), event.axis) == (repr(expected), options.get("axis", "step"))
        assert repr(vector.values) == repr({name: index for index, name in enumerate(expected)})


def test_a_list_of_names_that_is_changed_in_place_is_checked_again():
    with Bus(None, [recorder := Recorder()]) as bus:
        bus.emit(Vector(names := ["a", "b"], [1.0, 2.0]))
        names[1] = "c"
        bus.emit(Vector(names, [1.0, 2.0]))
    assert [list(event.values) for event in recorder.events] == [["a", "b"], ["a", "c"]]


def test_what_is_remembered_of_names_that_never_repeat_is_bounded(run_dir, monkeypatch):
    monkeypatch.setattr(memo, "_MOST_BYTES", 20_000)
    monkeypatch.setattr(layouts, "_recent", memo.Memo())
    with Bus(run_dir, [TensorBoard(), Csv(max_columns=5)]) as bus:
        for step in range(2000):
            bus.emit(Metrics({f"never{step}": 1.0}, step))
        bus.flush()
        plans = bus._live.trainer.plans
        assert len(plans.last) <= len(plans._all) + 1 < 50
        assert sum(layout.names[0].startswith("never") for layout in list(layouts._alive.values())) < 200
    assert len(busylog.read(run_dir).to_pandas()) == 2000


def test_a_text_past_the_limit_is_refused_and_one_within_it_is_kept(run_dir):
    with Bus(run_dir, [], max_bytes=32 << 20, strict=True) as bus:
        for text in ("x" * 100_000_000, "é" * 1_500_000):
            with pytest.raises(EventError, match=r"the text 'big' takes .* may take 2,097,152.*max_bytes"):
                bus.emit(Text("big", text))
        bus.emit(Text("big", "x" * 2_000_000))
    assert [len(event.data) for event in busylog.read(run_dir).events()] == [2_000_000]


def test_weights_beside_none_and_past_a_float():
    with Bus(None, []) as bus:
        tracker = bus.tracker()
        tracker.update({"accuracy": None}, weight={"loss": 8})
        tracker.update({"loss": 1.0}, weight={"accuracy": None})
        with pytest.raises(EventError, match="finite"):
            tracker.update({"loss": 1.0}, weight=10**400)
        assert tracker.peek() == {"loss": 1}


def test_a_tensor_inside_vmap_gets_a_clear_error():
    with Bus(None, []) as bus:
        for log in (lambda x: bus.emit(Metrics({"a": x})), lambda x: bus.tracker().update({"a": x})):
            log(torch.ones(()))
            with pytest.raises(EventError, match="vmap"):
                torch.vmap(log)(torch.ones(2))
