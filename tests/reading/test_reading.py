import math

import pytest
from support import scripts
from support.scripts import log, points

import busylog
from busylog import Bus, JournalError, Metrics, Text


def test_a_live_run_is_read_as_it_is_now(run_dir):
    with Bus(run_dir, []) as bus:
        run = busylog.read(run_dir)
        for count in (3, 6):
            log(bus, range(count - 3, count))
            bus.flush()
            assert (run.status, run.scalars("loss")) == ("running", points(range(count)))
    assert (run.status, run.scalars("unknown")) == ("finished", [])


def test_to_pandas(run_dir):
    with Bus(run_dir, []) as bus:
        assert list(busylog.read(run_dir).to_pandas()) == ["name", "axis", "step", "value", "wall_time"]
        bus.emit(Metrics({"loss": 1.0, "count": 2**63}, 1, wall_time=10.0))
        bus.emit(Text("note", ""))
        bus.emit(Metrics({"loss": math.inf}, 2, axis="epoch", wall_time=11.0))
    run = busylog.read(run_dir)
    assert run.to_pandas().to_numpy().tolist() == [
        ["loss", "step", 1, 1.0, 10.0],
        ["count", "step", 1, 2.0**63, 10.0],
        ["loss", "epoch", 2, math.inf, 11.0],
    ]
    assert (run.scalars("loss"), run.scalars("loss", axis="epoch")) == ([(1, 1.0)], [(2, math.inf)])


def test_reading_streams_and_imports_no_torch(run_dir):
    with Bus(run_dir, []) as bus:
        log(bus, range(100_000))
    source = """
        import tracemalloc
        tracemalloc.start()
        assert sum(1 for _ in read(run_dir).events()) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
        tracemalloc.stop()
        assert len(read(run_dir).to_pandas()) == 100_000
        assert "torch" not in sys.modules
    """
    scripts.run(source, run_dir)


def test_a_folder_that_is_no_run(run_dir):
    with pytest.raises(JournalError, match="no such folder"):
        busylog.read(run_dir)
    Bus(run_dir / "inner", []).close()
    with pytest.raises(JournalError, match=r"There is one in .*inner"):
        busylog.read(run_dir)
