"""What NumPy masks is skipped, as None is, and what lies under the mask is never logged."""

import numpy as np
import pytest
import torch
from support.device import on_device

from busylog import Bus, EventError, Histogram, HParams, Metrics, Progress, Table, Vector
from busylog.testing import Recorder

pytestmark = pytest.mark.filterwarnings("error")

HIDDEN = [np.ma.masked, np.ma.masked_array(9.0, True), np.ma.masked_array([9], [True])]
GAPPED = [np.ma.masked_equal([1, 9, 3], 9), [1, np.ma.masked, 3], np.ma.masked_invalid([1, np.nan, 3])]


def logged(*events):
    with Bus(None, [recorder := Recorder()], strict=True) as bus:
        for event in events:
            bus.emit(event)
    return recorder.events


def tracked(*updates, reduce="mean"):
    with Bus(None, [], strict=True) as bus:
        tracker = bus.tracker(reduce=reduce)
        for values, *weight in updates:
            tracker.update(values, *weight)
        return dict(tracker.emit().result(10))


@pytest.mark.parametrize("hidden", HIDDEN)
@pytest.mark.parametrize("shown", [2.0, np.ma.masked_array(2.0), np.ma.masked_array([2.0], [False])])
@pytest.mark.parametrize("options", [{}, {"reduce": "mean"}])
def test_a_metric_comes_and_goes_whichever_plan_is_cached(hidden, shown, options):
    given = [hidden, hidden, shown, shown, hidden, None, shown]
    events = [Metrics({"a": each, "in": {"b": each}, "c": 1}, at, **options) for at, each in enumerate(given)]
    assert [event.values for event in logged(*events, Metrics({"a": hidden}, 9, **options))] == [
        {"a": 2, "in/b": 2, "c": 1} if each is shown else {"c": 1} for each in given
    ]


@pytest.mark.parametrize("hidden", HIDDEN)
def test_a_masked_value_or_weight_adds_nothing_to_a_mean(hidden):
    updates = [({"a": 2.0}, 1), ({"a": hidden}, 1), ({"a": 7.0}, hidden), ({"a": 7.0}, {"a": hidden})]
    updates += [({"a": 4.0}, {"a": None})]
    events = [Metrics(values, 0, reduce="mean", weight=weight) for values, weight in updates]
    events.append(Vector(["a"], [7.0], 0, reduce="mean", weight=hidden))
    assert tracked(*updates, *updates) == logged(*events)[0].values == {"a": 3}


@pytest.mark.parametrize("gapped", GAPPED)
def test_a_tracker_skips_masked_elements(gapped, device):
    for reduce, expected in {"mean": 2, "sum": 4, "min": 1, "max": 3, "last": 3}.items():
        values = {"a": gapped, "none": np.ma.masked_all(2)}
        assert tracked([values], reduce=reduce) == {"a": expected}
    for weight in ([1, 5, 3], {"a": torch.tensor([1, 5, 3])}, on_device([1.0, 5.0, 3.0])):
        assert tracked([{"a": gapped}, weight]) == {"a": 2.5}
    assert tracked([{"a": gapped, "b": [0, 3, 0]}, on_device(2.0)], [{"a": 8.0}, 2]) == {"a": 4, "b": 1}
    assert tracked([{"a": [1, np.nan, 3]}, gapped]) == {"a": 2.5}


@pytest.mark.parametrize("gapped", GAPPED)
@pytest.mark.parametrize("options", [{}, {"reduce": "mean", "weight": 2}, {"reduce": {"a": "max"}}])
def test_a_vector_skips_masked_elements(gapped, options):
    given = [[1, 2, 3], gapped, np.ma.masked_all(3), np.ma.masked_array([1, 2, 3])]
    events = [Vector(list("abc"), data, at, prefix="p", axis="x", **options) for at, data in enumerate(given)]
    whole = {"p/a": 1, "p/b": 2, "p/c": 3}
    assert [(event.axis, event.step, event.values) for event in logged(*events)] == [
        ("x", 0, whole),
        ("x", 1, {"p/a": 1, "p/c": 3}),
        ("x", 3, whole),
    ]


def test_integers_beside_a_masked_element_stay_exact():
    assert logged(Vector(["a", "b"], [2**60 + 1, np.ma.masked]))[0].values == {"a": 2**60 + 1}


@pytest.mark.parametrize("gapped", GAPPED)
def test_a_histogram_counts_only_what_is_shown(gapped):
    one, two, empty = logged(*(Histogram("h", each, bins=2) for each in (gapped, [gapped] * 2, np.ma.masked)))
    assert (one.data.edges, one.data.counts, one.data.nan) == ([1, 2, 3], [1, 1], 0)
    assert (two.data.counts, empty.data.counts) == ([2, 2], [0, 0])


@pytest.mark.parametrize("gapped", GAPPED)
def test_tables_and_hparams_have_none_in_its_place(gapped):
    records = np.ma.masked_array(np.array([(1,), (9,), (3,)], [("a", int)]), [(False,), (True,), (False,)])
    columns, fields, rows = logged(*(Table("t", each) for each in ({"a": gapped}, records, [gapped])))
    assert columns.data == fields.data == [[1], [None], [3]] and rows.data == [[1, None, 3]]
    results = {"best": 1, **dict(zip("xyz", HIDDEN, strict=True))}
    settings, progress = logged(
        HParams({"a": gapped, "b": HIDDEN}, metrics=results), Progress("train", 0, values=results)
    )
    assert settings.values == {"a": [1, None, 3], "b": [None, None, [None]]}
    assert settings.metrics == progress.values == {"best": 1}


def test_a_mask_does_not_hide_a_mistake():
    for event in (Metrics({"a": np.ma.masked_all(2)}), Vector(["a"], np.ma.masked_array(["x"], [True]))):
        with pytest.raises(EventError):
            logged(event)
