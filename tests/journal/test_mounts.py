"""What `flush` calls durable is so, and one job has a folder, on the mounts that clusters have.

Each mount's documented behaviour is imitated, in the system calls that it affects.
"""

import errno
import fcntl
import os
import threading
from pathlib import Path

import pytest
from support import scripts
from support.backends import board_scalars, csv_scalars
from support.scripts import log, points
from support.waiting import wait_until

import busylog
from busylog import Bus, ConfigError, RunLockedError
from busylog.delivery import live_journal
from busylog.subscribers import Csv, TensorBoard


def name_of(descriptor):
    return Path(f"/proc/self/fd/{descriptor}").readlink().name


@pytest.mark.parametrize("victim", ["journal.busylog", "metrics.csv", "tfevents"])
def test_bytes_that_a_failed_sync_has_lost_are_written_again(run_dir, monkeypatch, patient, victim):
    synced, failures, real = {}, [], os.fsync

    def fsync(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        if victim in path.name and failures and failures.pop():
            with path.open("r+b") as file:
                file.seek(synced[path])
                file.write(bytes(path.stat().st_size - synced[path]))
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        synced[path] = path.stat().st_size
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with Bus(run_dir, [TensorBoard(), Csv()], strict=True) as bus:
        for start in (0, 100, 200):
            failures += [True] * (start == 100)
            log(bus, range(start, start + 100))
            bus.flush()
    assert not failures
    assert board_scalars(run_dir) == csv_scalars(run_dir / "metrics.csv") == {"loss": points(range(300))}
    assert busylog.read(run_dir).scalars("loss") == points(range(300))


def test_the_journal_is_synced_unasked_and_a_slow_sync_holds_up_no_write(run_dir, monkeypatch):
    sizes, released = [], threading.Event()

    def fsync(descriptor):
        if name_of(descriptor) == "journal.busylog":
            sizes.append(os.fstat(descriptor).st_size)
            released.wait()

    monkeypatch.setattr(live_journal, "SYNC_SECONDS", 0.1)
    monkeypatch.setattr(os, "fsync", fsync)
    with Bus(run_dir, []) as bus:
        wait_until(lambda: sizes)
        log(bus, range(10))
        wait_until(lambda: busylog.read(run_dir).summary)
        released.set()
        wait_until(lambda: sizes[-1] == (run_dir / "journal.busylog").stat().st_size)


def test_where_only_closing_stores_a_file_a_flush_closes_it(run_dir, monkeypatch):
    stored, real = {}, os.close

    def close(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE:
            stored[name_of(descriptor)] = os.fstat(descriptor).st_size
        real(descriptor)

    with Bus(run_dir, []) as bus, monkeypatch.context() as patch:
        patch.setattr(os, "close", close)
        log(bus, range(10))
        assert bus.flush().ok
        assert stored["journal.busylog"] == (run_dir / "journal.busylog").stat().st_size


@pytest.mark.parametrize(("call", "code"), [("open", errno.EPERM), ("rename", errno.ENOSYS)])
def test_a_mount_that_cannot_append_or_rename_is_refused_at_once(run_dir, monkeypatch, call, code):
    real = getattr(Path, call)

    def refuse(path, *arguments, **options):
        if path.is_relative_to(run_dir) and path.exists():
            raise OSError(code, os.strerror(code))
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, call, refuse)
    with pytest.raises(ConfigError, match=r"can't append.*folder on a disk"):
        Bus(run_dir)
    assert list(run_dir.iterdir()) == []


LOCAL_FLOCK = """
    import fcntl, socket
    fcntl.flock, socket.gethostname = lambda *_: None, lambda: f"node{os.getpid()}"
    say("ready")
    sys.stdin.readline()
    try: bus = Bus(run_dir, [])
    except RunLockedError: say("refused")
    else: say("owner")
    sys.stdin.read()
"""


def test_where_flock_is_local_one_of_the_jobs_that_start_together_gets_the_folder(run_dir):
    first, second, third = (scripts.started(LOCAL_FLOCK, run_dir) for _ in range(3))
    with first as one, second as two, third as three:
        for job in (jobs := (one, two, three)):
            scripts.hear(job, "ready")
        for job in jobs:
            print(file=job.stdin, flush=True)
        assert sorted(job.stdout.readline().strip() for job in jobs) == ["owner", "refused", "refused"]
        assert busylog.read(run_dir).status == "running"
        with pytest.raises(RunLockedError):
            Bus(run_dir, [])


def test_where_flock_is_mandatory_no_file_that_is_read_is_locked(run_dir, monkeypatch):
    locked, real = set(), fcntl.flock

    def flock(descriptor, mode):
        if mode & fcntl.LOCK_EX:
            locked.add(name_of(descriptor))
        real(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", flock)
    with Bus(run_dir, [Csv()], strict=True) as bus, Bus.attach(run_dir) as guest:
        log(bus, [0]), log(guest, [1])
        assert busylog.read(run_dir).status == "running"
    assert len(locked) == 2
    assert all(".lease-" in name or name.endswith(".lock") for name in locked)
    assert [path.name for path in run_dir.rglob(".*")] == []


def test_the_lease_is_renewed_while_a_flush_waits_for_a_slow_sync(run_dir, monkeypatch):
    def slow(descriptor):
        monkeypatch.undo()
        before = lease.stat().st_mtime_ns
        wait_until(lambda: lease.stat().st_mtime_ns > before)
        renewed.append(True)

    with Bus(run_dir, []) as bus:
        bus.flush()
        [lease], renewed = run_dir.glob(".lease-*"), []
        monkeypatch.setattr(os, "fsync", slow)
        scripts.log(bus, [0])
        assert (bus.flush().ok, renewed) == (True, [True])
