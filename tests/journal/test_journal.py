"""The journal's format, under damage, locks and a full disk."""

import errno
import os
import shutil
import tempfile
import threading
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scripts
from support.backends import board_scalars, csv_scalars
from support.scripts import command, hear, log, points
from support.waiting import wait_until

import busylog
from busylog import Bus, GenericEvent, JournalError, RunLockedError, Video
from busylog._base import files
from busylog.delivery import live_journal
from busylog.journal import format
from busylog.journal.reader import scan
from busylog.journal.records import Data
from busylog.subscribers import Csv, TensorBoard
from busylog.testing import Recorder


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """A journal's bytes, and for each of its eight batches of three steps, where it starts and ends."""
    folder = tmp_path_factory.mktemp("sample")
    with Bus(folder, []) as bus:
        for first in range(0, 24, 3):
            log(bus, range(first, first + 3))
            bus.flush()
    path = folder / format.FILE_NAME
    frames = [(start, stop, range(f.first, f.end)) for start, stop, f in scan(path) if f.end > f.first]
    return path.read_bytes(), frames


def journal_with(folder, data):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, format.FILE_NAME).write_bytes(data)
    return busylog.read(folder)


def test_a_journal_cut_at_any_byte_gives_its_whole_frames_and_no_complaint(sample, run_dir):
    data, frames = sample
    for cut in range(len(data) + 1):
        run = journal_with(run_dir, data[:cut])
        assert run.scalars("loss") == points(
            step for _, stop, steps in frames if stop <= cut for step in steps
        )
        assert run.damage == []


def test_damage_at_any_byte_costs_one_frame_and_is_reported(sample, run_dir):
    data, frames = sample
    path = journal_with(run_dir, data).run_dir / format.FILE_NAME
    declared_at = next(start for start, _, frame in scan(path) if frame.kind == format.DECLARATION)
    frames = [(declared_at, *frames[0][1:]), *frames[1:]]  # The first batch can't do without that one.
    for at in range(len(data)):
        run = journal_with(run_dir, data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        kept = (step for start, stop, steps in frames if not start <= at < stop for step in steps)
        assert run.scalars("loss") == points(kept)
        assert run.damage[0][0] <= at < run.damage[0][1]
        assert run.damage[1:] in ([], [(run.damage[0][1], frames[0][1])])


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_and_cut_journal_resumes_with_all_that_was_untouched(sample, draws):
    data, frames = sample
    cut = draws.draw(st.integers(frames[1][1], len(data)))
    at = draws.draw(st.integers(frames[0][1], cut))  # Damage before this could take both declarations.
    removed, inserted = draws.draw(st.integers(0, 200)), draws.draw(st.binary(max_size=200))
    untouched = [
        s
        for start, stop, steps in frames
        if stop <= cut and not (at < stop and start < at + removed)
        for s in steps
    ]
    with tempfile.TemporaryDirectory() as folder:
        before = journal_with(folder, data[:at] + inserted + data[at + removed : cut]).scalars("loss")
        assert set(points(untouched)) <= set(before) <= set(points(range(24)))
        assert before == sorted(set(before))
        with Bus(folder, []) as bus:
            log(bus, [100])
        assert busylog.read(folder).scalars("loss") == before + points([100])


def test_a_torn_tail_is_cut_off(sample, run_dir, warned):
    data, frames = sample
    journal_with(run_dir, data[: frames[2][1] - 1])
    with Bus(run_dir, []) as bus:
        log(bus, [6])
    run = busylog.read(run_dir)
    assert (run.scalars("loss"), run.damage, warned()) == (points(range(7)), [], [])


def test_a_subscriber_is_told_of_what_damage_cost_it(run_dir):
    with Bus(run_dir, [Recorder()]) as bus:
        for step in range(3):
            log(bus, [step])
            bus.flush()
    shutil.rmtree(run_dir / "cursors")
    path = run_dir / format.FILE_NAME
    _, stop, _ = [found for found in scan(path) if found[2].kind == format.EVENTS][1]
    path.write_bytes(path.read_bytes()[: stop - 1] + b"!" + path.read_bytes()[stop:])
    report = Bus(run_dir, [recorder := Recorder()]).close()
    assert (recorder.scalars("loss"), report.subscribers["Recorder"].shed) == (points([0, 2]), 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(format.file_header(99) + b"new", "format 99.*upgrade"), (b"some other file, not ours", "not a")],
)
def test_a_newer_or_foreign_file_is_refused_and_left_alone(run_dir, data, cause):
    with pytest.raises(JournalError, match=cause):
        journal_with(run_dir, data)
    with pytest.raises(JournalError, match=cause):
        Bus(run_dir)
    assert [path.read_bytes() for path in run_dir.iterdir()] == [data]


def test_a_strangers_journal_imports_nothing_and_reaches_nothing_outside(run_dir, tmp_path, capsys):
    (tmp_path / "secret.mp4").touch()

    def record(kind, fields, file=None):
        return Data(1.0, "step", 0, kind, msgspec.Raw(msgspec.msgpack.encode(fields)), file)

    records = [
        record("this:s", {}),
        record("busylog.events:Rewind", {"step": 0}),
        record("Video", {"name": "a", "fps": 1}, "../../secret.mp4"),
        record("Video", {"name": "a", "fps": 1}, str(tmp_path / "secret.mp4")),
        record("Text", {"name": 3}),
    ]
    frames = [
        format.records_frame(0, records),
        format.Frame(format.EVENTS, 5, 6, b"\xc1"),
        format.Frame(format.NOTE, 6, 6, b"\x90"),
    ]
    run = journal_with(run_dir, format.file_header() + b"".join(map(format.frame_bytes, frames)))
    assert [type(event) for event in run.events()] == [GenericEvent, GenericEvent]
    assert (len(run.damage), capsys.readouterr().out) == (2, "")


def test_a_second_process_gets_a_clear_error(run_dir):
    with scripts.started("bus = Bus(run_dir); say('ready'); sys.stdin.read()", run_dir) as process:
        hear(process, "ready")
        with pytest.raises(RunLockedError, match="another process"):
            Bus(run_dir)
        assert "another process" in command("sync", run_dir, code=1).stderr
        assert busylog.read(run_dir).status == "running"


def test_a_cell_run_twice_closes_the_old_bus(run_dir, warned):
    old = Bus(run_dir, [recorder := Recorder()])
    log(old, [0])
    with Bus(run_dir / ".." / "run", []) as new:
        log(new, [1])
    assert (recorder.status, busylog.read(run_dir).scalars("loss")) == ("finished", points([0, 1]))
    assert ["still open" in warning for warning in warned()] == [True]


@pytest.fixture
def disk(monkeypatch):
    """While it is full, a write takes a few bytes and then fails, as a real one does."""

    class Disk:
        is_full = False

    def no_space():
        if Disk.is_full:
            raise OSError(errno.ENOSPC, "No space left on device")

    def pwrite(descriptor, data, offset, real=os.pwrite):
        written = real(descriptor, data[:7] if Disk.is_full else data, offset)
        no_space()
        return written

    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(files, "sync_path", lambda path: no_space())
    return Disk


def test_a_full_disk_is_warned_of_once_counted_and_retried(run_dir, disk, warned, impatient):
    with Bus(run_dir, [TensorBoard(), Csv(), recorder := Recorder()]) as bus:
        log(bus, range(10))
        bus.flush()
        disk.is_full = True
        log(bus, range(10, 20))
        bus.emit(Video("clip", np.zeros((2, 3, 8, 8))))
        report = bus.flush(None)
        assert (report.journal_errors > 0, report.shed) == (True, 1)
        assert any("journal is 11 events behind" in problem for problem in report.problems)
        assert recorder.scalars("loss") == points(range(20))
        assert ["No space left" in warning for warning in warned()] == [True]
        disk.is_full = False
        log(bus, range(20, 30))
    run = busylog.read(run_dir)
    assert (run.scalars("loss"), run.damage) == (points(range(30)), [])
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(30))}


def test_a_disk_that_stays_full_sheds_the_oldest_and_counts_them(run_dir, disk):
    disk.is_full = True
    with Bus(run_dir, [], max_bytes=200_000) as bus:
        log(bus, range(20_000))
        wait_until(lambda: bus.stats().emitted == 20_000 and bus.stats().bytes_held <= 50_000)
        disk.is_full = False
    kept = busylog.read(run_dir).scalars("loss")
    assert kept[-1] == (19_999, 9999.5)
    assert len(kept) + bus.stats().shed == 20_000 > len(kept)


def test_a_flush_that_fails_at_the_end_doubles_nothing(run_dir, monkeypatch, impatient):
    def fail(path):
        if "cursor" not in str(path):
            raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch, Bus(run_dir, [TensorBoard(), Csv()]) as bus:
        log(bus, [0])
        bus.flush()
        patch.setattr(files, "sync_path", fail)
        log(bus, range(1, 5))
    Bus(run_dir, [TensorBoard(), Csv()], strict=True).close()
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(5))}


def test_a_disk_that_hangs_is_reported_and_holds_up_no_subscriber(run_dir, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(live_journal, "_STUCK_SECONDS", 0.1)
    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: threading.current_thread().name.endswith("helper") and released.wait(),
    )
    with Bus(run_dir, [recorder := Recorder()]) as bus:
        bus.flush(0.1)
        log(bus, range(10))
        wait_until(lambda: len(recorder.events) == 10 and not bus.stats().ok)
        assert "not answering" in bus.stats().problems[0]
        released.set()
    assert busylog.read(run_dir).scalars("loss") == points(range(10))


def test_a_deleted_journal_is_reported_and_its_cursors_are_not_inherited(run_dir, impatient):
    with Bus(run_dir, [Csv()]) as bus:
        log(bus, range(3))
        (run_dir / format.FILE_NAME).unlink()
    assert "journal was deleted" in bus.stats().problems[0]
    with Bus(run_dir, [Csv()], strict=True) as bus:
        log(bus, [7])
    assert csv_scalars(run_dir / "metrics.csv") == {"loss": points([7])}
