"""Device tensors follow a plan as floats do, and a plan that no longer fits is noticed."""

import itertools

import pytest
import torch
from support.counting import work_of
from support.gpu import behind_busy_device

from busylog import EventError, Metrics

pytestmark = pytest.mark.cuda


def usual_calls(bus):
    values = {f"metric{index}": torch.full((), float(index), device="cuda") for index in range(9)} | {
        "lr": 0.1
    }
    with_graph = values | {"metric0": torch.ones((), device="cuda", requires_grad=True) * 2}
    tracker = bus.tracker()

    def timer(step):
        with bus.timer("time", step):
            pass

    return {
        "nine scalars and a float": lambda step: bus.emit(Metrics(values, step)),
        "a loss that requires grad": lambda step: bus.emit(Metrics(with_graph, step)),
        "nested": lambda step: bus.emit(Metrics({"train": values}, step)),
        "reduce": lambda step: bus.emit(Metrics(values, step, reduce="mean")),
        "a tracker": lambda step: tracker.update(with_graph),
        "a timer": timer,
    }


def test_a_usual_call_makes_at_most_twelve_calls(bus):
    found = {}
    for name, call in usual_calls(bus).items():
        call(0)
        bus.flush()  # Its slots are free again.
        found[name] = work_of(lambda call=call: call(0))[0]
    assert max(found.values()) <= 12, found


def test_a_plan_that_no_longer_fits_is_never_a_wrong_value(bus):
    places = ["cpu", *(f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 2)))]
    numbers = {torch.float32: 0.5, torch.bfloat16: 1.5, torch.float64: 0.1, torch.int64: 2**62 + 1}
    sorts = [(place, dtype, ()) for place in places for dtype in numbers] + [("cuda:0", torch.float32, (1,))]
    given = [torch.full(shape, numbers[dtype], dtype=dtype, device=place) for place, dtype, shape in sorts]
    beside, expected = torch.full((), 7.0, device="cuda:0"), []
    for pair in itertools.permutations([*given, 0.25, None], 2):
        for value in pair:
            bus.emit(Metrics({"beside": beside, "value": value}, len(expected)))
            expected.append(numbers[value.dtype] if torch.is_tensor(value) else value)
    assert [event.values.get("value") for event in bus.recorded.events] == expected
    assert {event.values["beside"] for event in bus.recorded.events} == {7}


def test_mistakes_still_raise_once_there_is_a_plan(bus):
    good = torch.ones((), device="cuda")
    for bad in (torch.ones(2, device="cuda"), torch.ones((), dtype=torch.complex64, device="cuda"), "text"):
        bus.emit(Metrics({"a": good, "b": good}))
        with pytest.raises(EventError, match="'b'"):
            bus.emit(Metrics({"a": good, "b": bad}))
    assert [event.values for event in bus.recorded.events] == [{"a": 1, "b": 1}] * 3


def test_each_call_is_ordered_on_the_stream_that_is_current_then(bus):
    value, other = torch.zeros((), device="cuda"), torch.zeros((), device="cuda")
    bus.emit(Metrics({"loss": value.add_(1)}, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), behind_busy_device():
        bus.emit(Metrics({"loss": other.add_(2)}, 1))
    bus.emit(Metrics({"loss": value.add_(2)}, 2))
    assert bus.recorded.scalars("loss") == [(0, 1), (1, 2), (2, 3)]
