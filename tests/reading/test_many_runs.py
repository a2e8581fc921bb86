import math
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scripts import log

import busylog
from busylog import Bus, HParams, JournalError, Metrics, MetricSummary


def test_read_all_gives_readers_and_tables(tmp_path, warned):
    for name, depth in (("run10", 3), ("run9", 2), ("deep/er", 1)):
        with Bus(tmp_path / name, []) as bus:
            bus.emit(HParams({"model": {"depth": depth}, "status": "mine"}, metrics={"score": depth / 2}))
            log(bus, range(depth))
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "journal.busylog").write_text("something else altogether")
    runs = busylog.read_all(tmp_path)
    assert [run.results for run in runs[1:]] == [{"score": 1}, {"score": 1.5}] and "foreign" in warned()[0]
    assert runs.summary().loc["run10"].to_dict() == {"status": "finished", "model/depth": 3} | {
        "status:hparam": "mine",
        "score:final": 1.5,
        "loss:last": 1,
        "loss:min": 0,
        "loss:max": 1,
    }
    assert runs.to_pandas().groupby("run", observed=True).step.max().to_dict() == {
        "deep/er": 0,
        "run9": 1,
        "run10": 2,
    }
    assert runs[:0].summary().empty and runs[:0].to_pandas().empty
    with pytest.raises(JournalError, match="no folder"):
        busylog.read_all(tmp_path / "nowhere")


def test_a_misspelt_name_is_warned_of(run_dir, warned):
    with Bus(run_dir, []) as bus:
        log(bus, [0])
    run = busylog.read(run_dir)
    assert (run.names, run.scalars("loss", axis="epoch"), warned()) == (["loss"], [], [])
    assert run.scalars("los") == [] and "Did you mean 'loss'?" in warned()[0]


VALUES = st.sampled_from([math.nan, math.inf, -1.5, 0.0, 2.0, 3, 2**62, 2**62 + 1])


@settings(max_examples=25)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=40), st.integers(1, 50))
def test_a_summary_has_the_first_step_of_each_extreme(in_miniature, rows, rewound_to):
    with tempfile.TemporaryDirectory() as folder:
        with Bus(folder, [], provenance=False) as bus:
            for step, (a, b) in enumerate(rows):
                bus.emit(Metrics({"a": a, "b": b}, step))
            bus.rewind(rewound_to)
        found = busylog.read(folder).summary
    for name, values in zip("ab", zip(*rows[:rewound_to], strict=True), strict=True):
        numbers = [each for each in values if each == each]
        extremes = [
            each
            for pick in (min, max)
            for each in ((pick(numbers), values.index(pick(numbers))) if numbers else (math.nan, None))
        ]
        bad = next((step for step, each in enumerate(values) if not math.isfinite(each)), None)
        assert repr(found[name]) == repr(
            MetricSummary("step", len(values), values[-1], len(values) - 1, *extremes, bad)
        )
