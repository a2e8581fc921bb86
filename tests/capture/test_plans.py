"""Whatever came under the same names before, each call logs just what it was given."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from busylog import EventError, Metrics
from busylog.testing import RecordingBus

FORMS = [
    float,
    int,
    np.float32,
    Decimal,
    lambda number: None,
    lambda number: np.full(1, number),
    torch.tensor,
    lambda number: torch.tensor(float(number)),
    lambda number: torch.tensor([float(number)], requires_grad=True),
]
scalars = st.builds(lambda form, number: form(number), st.sampled_from(FORMS), st.integers(0, 99))


def mappings(inner):
    kinds = st.sampled_from([dict, dict, OrderedDict, lambda items: defaultdict(float, items)])
    return st.builds(lambda kind, items: kind(items), kinds, st.dictionaries(st.sampled_from("abc"), inner))


def flat(values, prefix=""):
    found = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            found |= flat(value, f"{prefix}{key}/")
        elif value is not None:
            found[prefix + key] = value.item() if hasattr(value, "item") else value
    return found


@settings(max_examples=40)
@given(st.lists(mappings(scalars | mappings(scalars)), min_size=20, max_size=20))
def test_any_series_of_calls(series):
    series = [each for each in series for _ in range(2)] + series
    expected = list(map(flat, series))
    with RecordingBus() as bus:
        tracker, averages = bus.tracker(), []
        for step, values in enumerate(series):
            bus.emit(Metrics(values, step))
        assert [event.values for event in bus.recorded.events] == list(filter(None, expected))
        for values in series:
            tracker.update(values)
            averages.append(tracker.emit())
        assert [dict(each.result()) for each in averages] == expected
    assert list(map(flat, series)) == expected  # Not even a defaultdict has gained a key.


def test_a_tensor_that_is_changed_in_place_is_checked_again():
    with RecordingBus() as bus:
        value = torch.tensor(0.5)
        for data in (torch.tensor(0.25), torch.tensor(2**60 + 1), torch.tensor([3.0]), torch.tensor(True)):
            value.data = data
            bus.emit(Metrics({"a": value}))
        for data in (torch.ones(2), torch.tensor(1j)):
            bus.emit(Metrics({"a": torch.tensor(1.0)}))
            value.data = data
            with pytest.raises(EventError, match="'a'"):
                bus.emit(Metrics({"a": value}))
        assert [value for _, value in bus.recorded.scalars("a")] == [0.25, 2**60 + 1, 3, 1, 1, 1]


def test_a_trackers_plan_lets_no_vector_into_a_row():
    with RecordingBus() as bus:
        bus.tracker().update({"a": torch.ones(2)})
        for options in ({}, {"reduce": "mean"}):
            with pytest.raises(EventError, match="must be a scalar"):
                bus.emit(Metrics({"a": torch.ones(2)}, **options))


def test_a_nested_dict_counts_as_it_was_at_the_call():
    with RecordingBus() as bus:
        inner = {"a": 0.0}
        for step in range(3):
            bus.emit(Metrics({"train": inner}, step))
            inner["a"] += 1
        assert bus.recorded.scalars("train/a") == [(0, 0), (1, 1), (2, 2)]
