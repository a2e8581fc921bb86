"""A view that rewinds keeps its bytes up to a mark, and still ends as if it had been written afresh."""

import shutil

import pytest
from support.backends import LOADERS, board, board_scalars, csv_rows, csv_scalars
from support.scripts import log, points

import busylog
from busylog import Bus, HParams, Metrics, Subscriber, SubscriberError
from busylog.delivery.host import Host
from busylog.reading.json_lines import line_of
from busylog.subscribers import Csv, Jsonl, TensorBoard

pytestmark = pytest.mark.usefixtures("in_miniature")


def opened(run_dir):
    return Bus(run_dir, [TensorBoard(), Csv(max_columns=3), Jsonl()], strict=True)


def train(bus, steps):
    """Each flush comes in the middle of a step."""
    for step in steps:
        bus.emit(Metrics({"loss": step / 2}, step))
        if step % 10 == 0:
            bus.flush()
        bus.emit(Metrics({"rate": step}, step))


def assert_whole(run_dir, count, loader="python"):
    expected = {"loss": points(range(count)), "rate": [(step, step) for step in range(count)]}
    assert board_scalars(run_dir, loader) == csv_scalars(run_dir / "metrics.csv") == expected
    assert len(csv_rows(run_dir / "metrics.csv")) == count + 1
    assert (run_dir / "events.jsonl").read_bytes() == b"".join(map(line_of, busylog.read(run_dir).events()))


@pytest.fixture
def replayed_from(monkeypatch):
    starts, real = [], Host._history
    monkeypatch.setattr(Host, "_history", lambda *given: starts.extend(given[1:2] * given[2]) or real(*given))
    return starts


@pytest.mark.parametrize("loader", LOADERS)
def test_going_back_replays_only_the_end_and_forgets_later_names_and_hparams(run_dir, replayed_from, loader):
    with opened(run_dir) as bus:
        bus.emit(HParams({"lr": 1}))
        train(bus, range(95))
        state = bus.state_dict()
        train(bus, range(95, 100))
        bus.emit(HParams({"lr": 2, "late": 1}))
        bus.emit(Metrics({"late": 1, "later": 2}, 100))
    replayed_from.clear()
    with opened(run_dir) as bus:
        bus.load_state_dict(state)
        train(bus, range(95, 97))
    assert len(replayed_from) == 3 and min(replayed_from) > 150
    assert_whole(run_dir, 97, loader)
    assert csv_rows(run_dir / "metrics.csv")[0] == ["step", "loss", "rate"]
    assert not (run_dir / "metrics.long.csv").exists()
    with board(run_dir, loader) as loaded:
        assert loaded.hparams() == {"lr": 1}


def test_after_a_crash_only_what_came_since_the_last_flush_is_replayed(run_dir, tmp_path, replayed_from):
    with opened(run_dir) as bus:
        train(bus, range(90))
    shutil.copytree(run_dir / "cursors", tmp_path / "cursors")
    with opened(run_dir) as bus:
        train(bus, range(90, 100))
    shutil.copytree(tmp_path / "cursors", run_dir / "cursors", dirs_exist_ok=True)
    replayed_from.clear()
    opened(run_dir).close()
    assert len(replayed_from) == 3 and min(replayed_from) > 150
    assert_whole(run_dir, 100)


def test_a_file_that_was_edited_to_the_same_size_is_not_kept(run_dir):
    with opened(run_dir) as bus:
        train(bus, range(50))
    for path in (run_dir / "metrics.csv", run_dir / "events.jsonl", *run_dir.glob("*tfevents*")):
        path.write_bytes(path.read_bytes().replace(b"loss", b"LOSS").replace(b"3.5", b"9.9"))
    with opened(run_dir) as bus:
        bus.rewind(45)
    assert_whole(run_dir, 45)


def test_undoing_a_rewind_brings_back_what_it_dropped(run_dir):
    with opened(run_dir) as bus:
        train(bus, range(60))
        state = bus.state_dict()
        bus.rewind(20)
        bus.flush()
        bus.load_state_dict(state)
    assert_whole(run_dir, 60)


def test_names_past_the_last_column_go_to_the_long_file_and_rewind_with_it(run_dir, warned):
    with Bus(run_dir, [Csv(max_columns=2)], strict=True) as bus:
        for step in range(40):
            bus.emit(Metrics({f'=name,"{step}': step / 2}, step))
            bus.flush()
        bus.rewind(30)
    assert [len(row) for row in csv_rows(run_dir / "metrics.csv")] == [3] * 3
    assert csv_rows(run_dir / "metrics.long.csv") == [
        ["name", "axis", "step", "value"],
        *([f"'=name,\"{step}", "step", str(step), str(step / 2)] for step in range(2, 30)),
    ]
    assert ["metrics.long.csv" in warning for warning in warned()] == [True]
    with pytest.raises(SubscriberError, match="max_columns"):
        Csv(max_columns=0)


def test_a_subclass_that_overrides_write_gets_dicts_and_is_told_that_a_view_takes_rows(run_dir):
    class Passing(Csv):
        def write(self, events):
            with pytest.raises(SubscriberError) as refusal:
                super().write(events)
            found.append((events[0].values, "set `takes_rows = True`" in str(refusal.value)))

    found = []
    with Bus(run_dir, [Passing()], strict=True) as bus:
        bus.emit(Metrics({"loss": 1.0}))
    assert found == [({"loss": 1.0}, True)]


def test_a_users_subclass_or_wrapper_of_a_view_passes_rows_on(run_dir, tmp_path):
    class Even(Csv):
        takes_rows = True

        def write(self, rows):
            super().write([row for row in rows if row.step % 2 == 0])

    class Wrapper(Subscriber):
        def __init__(self):
            inner = TensorBoard()
            self.takes_rows = True
            self.open, self.flush, self.close, self.write = inner.open, inner.flush, inner.close, inner.write

    class Looking(TensorBoard):
        def open(self, run):
            self.history = run.history
            super().open(run)

        def close(self, status):
            kinds.extend(type(event) for events in self.history() for event in events)

    kinds = []
    with Bus(run_dir, [Even(), Wrapper()], strict=True) as bus:
        log(bus, range(3))
    with Bus(tmp_path / "other", [Looking()], strict=True) as bus:
        log(bus, range(5))
        bus.rewind(3)
    assert (kinds, board_scalars(tmp_path / "other")) == ([Metrics] * 3, {"loss": points(range(3))})
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points([0, 2])}
    assert board_scalars(run_dir) == {"loss": points(range(3))}


def test_anyones_subscriber_can_take_rows(run_dir):
    class Rows(Subscriber):
        takes_rows, only = True, ("b", "c")

        def write(self, rows):
            found.extend((row.layout.names, row.layout.types, row.step, row.values) for row in rows)

    found = []
    with Bus(run_dir, [Rows()]) as bus:
        bus.emit(Metrics({"a": 1.0, "b": 2**62 + 1, "c": 0.1}, 3))
        bus.emit(Metrics({"a": 1.0}, 4))
    assert found == [(("b", "c"), "qd", 3, {"b": 2**62 + 1, "c": 0.1})]
