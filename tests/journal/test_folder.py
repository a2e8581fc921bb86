"""A run writes only to its own folder, and only one job writes to it."""

import errno
import fcntl
import re
import shutil
import signal

import numpy as np
import pytest
from support import scripts
from support.backends import board_scalars, csv_scalars
from support.scripts import command, log, points
from support.waiting import wait_until

import busylog
from busylog import Bus, ConfigError, Image, RunLockedError
from busylog.journal import lock
from busylog.subscribers import Csv, TensorBoard
from busylog.testing import Recorder

NO_FLOCK = """
        import errno, fcntl
        def flock(*_): raise OSError(errno.ENOSYS, "Function not implemented")
        fcntl.flock = flock
"""


class InFolder(Recorder):
    def open(self, run):
        self.path = run.dir / "own.txt"

    def write(self, events):
        self.path.touch()


def test_a_call_that_fails_as_the_folder_goes_gets_no_warning_of_its_own(
    run_dir, tmp_path, warned, impatient
):
    class Mover(InFolder):
        def write(self, events):
            run_dir.rename(tmp_path / "moved")
            raise OSError(errno.ESTALE, "Stale file handle")

    with Bus(run_dir, [Mover()]) as bus:
        log(bus, [0])
    assert "is now" in warned()[0] and "is failing" not in "".join(warned())


@pytest.mark.parametrize("how", ["mv", "rm", "relink"])
def test_an_old_job_never_writes_into_a_new_one_at_its_path(run_dir, tmp_path, warned, impatient, how):
    old = tmp_path / "old"
    if how == "relink":
        old.mkdir()
        run_dir.symlink_to(old)
    (recorder := Recorder()).catches_up = False
    bus = Bus(run_dir, [TensorBoard(), Csv(), InFolder(), recorder])
    log(bus, range(5))
    bus.flush()
    {"mv": lambda: run_dir.rename(old), "rm": lambda: shutil.rmtree(run_dir), "relink": run_dir.unlink}[how]()
    scripts.run("with Bus(run_dir, [TensorBoard(), Csv()]) as bus: log(bus, [100])", run_dir)
    before = {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
    [warning] = wait_until(warned)
    log(bus, range(5, 10))
    bus.emit(Image("picture", np.zeros((8, 8))))
    assert bus.flush().problems[0] == warning.removeprefix("busylog: ")
    if how == "rm":
        old.mkdir()
        shutil.copy(re.search(r"copy (\S+)", warning)[1], old / "journal.busylog")
    assert not bus.close().ok
    assert {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()} == before
    assert recorder.scalars("loss") == busylog.read(old).scalars("loss") == points(range(10))
    assert how == "rm" or f"busylog sync {old}" in warning
    command("sync", old, code=int(how == "rm"))  # The picture went with the folder.
    assert board_scalars(old) == csv_scalars(old / "metrics.csv") == {"loss": points(range(10))}


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("host", ["this", "another"])
def test_without_flock_a_live_job_is_kept_apart_and_a_dead_one_is_resumed(
    run_dir, no_flock, monkeypatch, host
):
    source = f"""{NO_FLOCK}
        if {host == "another"}: __import__("socket").gethostname = lambda: "elsewhere"
        log(bus := Bus(run_dir, []), range(3))
        bus.flush()
        say("ready")
        sys.stdin.read()
    """
    with scripts.started(source, run_dir) as job:
        scripts.hear(job, "ready")
        assert busylog.read(run_dir).status == "running"
        with pytest.raises(RunLockedError):
            Bus(run_dir, [])
    with monkeypatch.context() as patch:
        patch.setattr(lock, "LEASE_SECONDS", 0.2)
        assert busylog.read(run_dir).status == "crashed"
    for step in (3, 4):
        with Bus(run_dir, [], strict=True) as bus:
            log(bus, [step])
    assert (busylog.read(run_dir).scalars("loss"), busylog.read(run_dir).status) == (
        points(range(5)),
        "finished",
    )


def test_a_frozen_job_that_lost_its_lease_writes_no_more(run_dir, no_flock, monkeypatch):
    source = f"""{NO_FLOCK}
        log(bus := Bus(run_dir, [Csv()]), [0])
        bus.flush()
        os.kill(os.getpid(), signal.SIGSTOP)
        log(bus, [99])
        print(bus.close(2).problems)
    """
    with scripts.started(source, run_dir) as job:
        scripts.wait_until_stopped(job.pid)
        with Bus(run_dir, [Csv()], strict=True) as bus:
            log(bus, [1])
            job.send_signal(signal.SIGCONT)
            assert "another job took over" in scripts.finished(job).stdout
    assert (
        busylog.read(run_dir).scalars("loss")
        == csv_scalars(run_dir / "metrics.csv")["loss"]
        == points([0, 1])
    )


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run"])
def test_a_url_is_no_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for given in (url, type(tmp_path)(url)):
        with pytest.raises(ConfigError, match=r'TensorBoard\("s3://'):
            Bus(given)
    assert list(tmp_path.iterdir()) == []
