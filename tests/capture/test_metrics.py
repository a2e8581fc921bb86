"""What `emit` takes as a scalar, and where it lands."""

import asyncio
import enum
import gc
import math
import threading
import weakref
from collections import OrderedDict
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
import torch
from support import scripts
from support.gpu import FLOATS, INTEGERS
from support.subscribers import Wedged

import busylog
from busylog import Bus, EventError, Metrics, Text
from busylog.testing import RecordingBus


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus


def logged(bus, values, **options):
    bus.emit(Metrics(values, **options))
    return bus.recorded.events[-1].values


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_scalars_of_every_real_dtype_are_exact(bus, shape):
    given = {str(dtype): torch.full(shape, 1.5).to(dtype) for dtype in FLOATS}
    expected = dict.fromkeys(given, 1.5)
    for dtype in INTEGERS:
        expected[str(dtype)] = largest = torch.iinfo(dtype).max
        given[str(dtype)] = torch.tensor(largest, dtype=dtype).reshape(shape)
        expected[f"numpy {dtype}"], given[f"numpy {dtype}"] = largest, given[str(dtype)].numpy()
    for kind in (np.float16, np.float32, np.float64, np.longdouble):
        expected[kind.__name__], given[kind.__name__] = 0.25, np.full(shape, 0.25, kind)[()]
    given |= {"torch bool": torch.ones(shape, dtype=torch.bool), "numpy bool": np.ones(shape, bool)[()]}
    expected |= {"torch bool": 1, "numpy bool": 1}
    for _ in range(2):  # The second time takes the path for known types.
        found = logged(bus, given)
        assert found == expected
        assert [type(found[name]) for name in expected] == list(map(type, expected.values()))


def test_python_numbers(bus):
    given = {
        "a": True,
        "b": 2**62 + 1,
        "c": Fraction(1, 4),
        "d": Decimal("0.5"),
        "e": 6 * 10**23,
        "f": -(10**400),
    }
    assert logged(bus, given) == {"a": 1, "b": 2**62 + 1, "c": 0.25, "d": 0.5, "e": 6e23, "f": -math.inf}
    assert math.isnan(logged(bus, {"nan": math.nan})["nan"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *(
            (True, 1),
            (7, 7),
            (2**70, 2.0**70),
            (10**400, math.inf),
            (Decimal("0.5"), 0.5),
            (np.float32(2), 2.0),
        ),
        *((np.ones(1), 1.0), (torch.tensor(3), 3), (None, None), ("1", EventError), (np.ones(2), EventError)),
        *((1j, EventError), ([1.0], EventError), ((1.0,), EventError)),
    ],
    ids=range(14),
)
def test_a_name_known_as_a_float_is_still_checked(bus, value, expected):
    bus.emit(Metrics({"a": 1.0, "b": 1.0}, 0))
    if expected is EventError:
        with pytest.raises(EventError, match="'a'"):
            bus.emit(Metrics({"a": value, "b": 1.0}, 1))
    else:
        found = logged(bus, {"a": value, "b": 1.0}, step=1).get("a")
        assert (found, type(found)) == (expected, type(expected))


def test_half_beside_a_large_integer(bus):
    given = {"half": torch.tensor(0.5, dtype=torch.float16), "count": torch.tensor(70000)}
    assert logged(bus, given) == {"half": 0.5, "count": 70000}


def test_none_is_skipped(bus):
    assert logged(bus, {"a": None, "b": 1.0}) == {"b": 1.0}
    bus.emit(Metrics({"a": None}, 7))
    bus.emit(Metrics({"b": 2.0}))
    assert [(event.step, event.values) for event in bus.recorded.events[1:]] == [(7, {"b": 2.0})]


@pytest.mark.parametrize(
    "value",
    [
        *(torch.ones(3), np.ones(2), torch.ones(0), [1.0], "0.5", np.str_("1"), b"1", object()),
        *(1j, torch.tensor(1j), np.complex64(1), torch.empty((), device="meta"), np.array("a")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_scalar_raises_and_names_the_key(bus, value):
    bus.emit(Metrics({"known": torch.tensor(1.0)}))
    with pytest.raises(EventError, match="'train/odd'"):
        bus.emit(Metrics({"fine": 1.0, "odd": value}, 9, prefix="train"))
    bus.emit(Metrics({"after": 1.0}))
    assert [(event.step, *event.values) for event in bus.recorded.events] == [(0, "known"), (0, "after")]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        ({"loss": 1.0}, "emit takes an event"),
        (Metrics([1.0]), "must be a mapping"),
        (Metrics({3: 1.0}), "a name must be a string"),
        (Metrics({"": 1.0}), "a name must be a string"),
        (Metrics({"a/b": 1.0, "a": {"b": 2.0}}), "'a/b' is given twice"),
        (Metrics({"a": 1.0}, -1), "from 0"),
        (Metrics({"a": 1.0}, 2**63), "from 0"),
        (Metrics({"a": 1.0}, 1.5), "whole number"),
        (Metrics({"a": 1.0}, "3"), "whole number"),
        (Metrics({"a": 1.0}, axis=""), "an axis"),
        (Metrics({"a": 1.0}, axis=["step"]), "an axis"),
        (Metrics({"a": 1.0}, axis="x" * 65), "64 bytes"),
        (Metrics({"a": 1.0}, prefix=3), "a prefix"),
        (Metrics({"a": 1.0}, wall_time="now"), "wall_time"),
        (Text("a", 3), "must be a string"),
        (busylog.Rewind(3), "bus.rewind"),
    ],
)
def test_mistakes_raise_at_the_call(bus, event, cause):
    with pytest.raises(EventError, match=cause):
        bus.emit(event)
    assert bus.recorded.events == []


def test_a_mapping_that_holds_itself_is_refused(bus):
    values = {}
    values["again"] = values
    with pytest.raises(EventError, match="holds itself"):
        bus.emit(Metrics(values))


def test_names(bus):
    class Name(enum.StrEnum):
        LOSS = "loss"

    assert logged(bus, {"a": {"b": 1.0, 2: 2.0}}, prefix="p/") == {"p/a/b": 1.0, "p/a/2": 2.0}
    assert logged(bus, {Name.LOSS: 1.0, np.str_("n"): 2.0}) == {"loss": 1.0, "n": 2.0}
    assert logged(bus, MappingProxyType(OrderedDict({"é\udc80": 1.0}))) == {"é\\udc80": 1.0}


def test_values_are_those_at_emit(bus):
    tensor, array = torch.tensor(1.0), np.ones(1)
    mixed, plain = {"tensor": tensor, "array": array}, {"float": 1.0}
    bus.emit(Metrics(mixed))
    bus.emit(Metrics(plain, 0))
    bus.emit(Metrics(plain, 1))
    tensor += 1
    array += 1
    plain["float"] = 2.0
    mixed.clear()
    assert [event.values for event in bus.recorded.events] == [
        {"tensor": 1.0, "array": 1.0},
        *[{"float": 1.0}] * 2,
    ]


def test_the_graph_is_freed_with_the_step(run_dir):
    slow = Wedged()
    with Bus(run_dir, [slow]) as bus:
        activations = torch.ones(100, requires_grad=True) * 2
        loss = (activations * activations).sum()
        bus.emit(Metrics({"loss": loss, "view": activations[:1]}))
        references = [weakref.ref(activations), weakref.ref(loss)]
        del activations, loss
        gc.collect()
        assert [reference() for reference in references] == [None, None]
        slow.released.set()
    assert slow.events[0].values == {"loss": 400.0, "view": 2.0}


def test_steps_follow_emit_order_on_each_axis(bus):
    bus.emit(Metrics({"a": 0.0}))
    bus.set_step(5)
    bus.emit(Metrics({"a": 1.0}))
    bus.emit(Metrics({"a": 2.0}, axis="epoch"))
    bus.emit(Text("note", "", np.int64(8)))
    bus.set_step(torch.tensor(2), axis="epoch")
    bus.emit(Metrics({"a": 3.0}))
    bus.emit(Metrics({"a": 4.0}, axis="epoch"))
    bus.emit(Metrics({"a": 5.0}, 1e3, wall_time=12.5))
    assert bus.recorded.scalars("a") == [(0, 0.0), (5, 1.0), (8, 3.0), (1000, 5.0)]
    assert bus.recorded.scalars("a", axis="epoch") == [(0, 2.0), (2, 4.0)]
    assert bus.recorded.events[-1].wall_time == 12.5


def test_latest(bus):
    assert bus.latest("loss", "none yet") == "none yet"
    for step in range(500):
        bus.emit(Metrics({"loss": torch.tensor(step)}, step))
        assert bus.latest("loss") == step
    bus.flush()
    assert bus.latest("loss") == 499


def test_threads_and_tasks_can_emit_at_once(bus):
    async def emit_all(name):
        for step in range(3000):
            busylog.current().emit(Metrics({name: float(step)}, step))

    threads = [threading.Thread(target=asyncio.run, args=(emit_all(name),)) for name in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in "abcd":
        assert bus.recorded.scalars(name) == [(step, step) for step in range(3000)]
    assert bus.close().bytes_held == 0


def test_logging_leaves_random_streams_alone(run_dir):
    source = """
        import random, numpy as np, torch
        def states():
            return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        before = states()
        with Bus(run_dir, [TensorBoard(), Csv(), Console(), WandB()]) as bus:
            bus.emit(Metrics({"a": torch.ones(())}))
            bus.emit(Video("v", torch.ones(2, 3, 8, 8)))
        assert states() == before
    """
    scripts.run(source, run_dir)
    assert busylog.read(run_dir).scalars("a") == [(0, 1.0)]


def test_emit_in_a_compiled_step_does_not_recompile(run_dir):
    source = """
        import torch
        from torch._dynamo.utils import counters
        bus = Bus(run_dir, [])

        @torch.compile(backend="eager")
        def train(x, step):
            bus.set_step(step, "other")
            with bus.timer("time", step):
                loss = (x * 2).sum()
            bus.emit(Metrics({"loss": loss}, step))
            return loss + 1

        for step in range(100):
            assert train(torch.full((2,), step / 8), step) == step / 2 + 1
            if step == 4:
                compiled = counters["frames"]["total"]
        assert counters["frames"]["total"] == compiled
        inside = busylog.capture.readings.read.__code__
        assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(inside)
    """
    assert "recompile" not in scripts.run(source, run_dir).stderr
    assert busylog.read(run_dir).scalars("loss") == scripts.points(range(100))
    assert [step for step, _ in busylog.read(run_dir).scalars("time")] == list(range(100))
