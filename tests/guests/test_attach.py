"""`Bus.attach`: another process adds to a run, while it is live or afterwards."""

import errno
import fcntl
import io
import os
import random
import shutil
import signal
import threading

import numpy as np
import pytest
from support import scripts
from support.backends import LOADERS, board_scalars, csv_rows, csv_scalars, wandb_run
from support.scripts import command, hear, log, points
from support.waiting import wait_until

import busylog
from busylog import Bus, BusylogError, HParams, Image, JournalError, Log, Metrics, SubscriberError, Text
from busylog.guests import collector
from busylog.guests import journals as guests
from busylog.journal import format, lock
from busylog.journal.reader import scan
from busylog.media import image
from busylog.reading.run import overview
from busylog.subscribers import Console, Csv, Jsonl, TensorBoard, WandB
from busylog.testing import Recorder


def evaluate(bus, steps):
    for step in steps:
        bus.emit(Metrics({"score": step / 2}, step))


def views():
    return [TensorBoard(), Csv()]


def assert_everywhere(run_dir, expected, loader="python"):
    run = busylog.read(run_dir)
    assert {name: run.scalars(name) for name in expected} == expected
    assert board_scalars(run_dir, loader) == csv_scalars(run_dir / "metrics.csv") == expected


def crashed(run_dir, steps):
    source = "bus = Bus(run_dir, [TensorBoard(), Csv()]); log(bus, range(%d)); bus.flush(); os._exit(0)"
    scripts.run(source % steps, run_dir)


def killed_guest(run_dir, steps):
    source = f"""
        bus = Bus.attach(run_dir, name="eval")
        for step in {steps}: bus.emit(Metrics({{"score": step / 2}}, step))
        bus.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    scripts.run(source, run_dir, code=-signal.SIGKILL)


@pytest.mark.parametrize("loader", LOADERS)
def test_a_guest_behind_the_trainer_leaves_both_curves_whole(run_dir, loader, warned):
    with Bus(run_dir, views() + [WandB()] * (loader == "python"), strict=True) as bus:
        log(bus, range(151))
        with Bus.attach(run_dir, name="eval") as guest:
            evaluate(guest, [50, 100])
        bus.flush()
        bus.emit(Metrics({"rate": 1}))
        assert bus.latest("score") == 50
    expected = {"loss": points(range(151)), "score": points([50, 100]), "rate": [(150, 1)]}
    assert_everywhere(run_dir, expected, loader)
    assert (os.listdir(run_dir / "guests"), warned()) == ([], [])
    if loader == "python":
        rows = wandb_run(run_dir).rows
        assert {
            name: [(row["step"], row[name]) for row in rows if name in row] for name in expected
        } == expected


def test_every_kind_of_event_arrives_unasked_and_names_its_guest(run_dir):
    class Saved(busylog.Event):
        path: str

    with Bus(run_dir, [recorder := Recorder(), Console(file=(screen := io.StringIO()))]) as bus:
        guest = Bus.attach(run_dir, name="an/eval é")
        guest.emit(HParams({"split": "test"}))
        with guest.timer("time", 3):
            guest.emit(Image("picture", np.zeros((3, 8, 8))))
        guest.emit(Metrics({"mean": 2}, reduce="mean"))
        (tracker := guest.tracker("val")).update({"loss": 1.0})
        assert tracker.emit(4).result(60) == {"loss": 1}
        guest.emit(Saved("a.pt"))
        guest.emit(Log("first line"))
        guest.set_step(5)
        guest.emit(Text("note", "text"))
        wait_until(lambda: len(recorder.events) == 8)
        assert guest.close().ok and bus.flush().ok
    assert {event.guest for event in recorder.events} == {"an/eval é"}
    assert recorder.of(Image)[0].data[0].parent == run_dir / "media"
    assert recorder.events == list(busylog.read(run_dir).events())
    assert "[an/eval é] step 5" in screen.getvalue()
    assert "[an/eval é] " in next(
        line for line in (run_dir / "log.txt").read_text().splitlines() if "first" in line
    )


def test_the_owner_waits_for_a_guests_file_but_not_for_a_dead_guests(run_dir, monkeypatch):
    released, real = threading.Event(), image.store
    monkeypatch.setattr(image, "store", lambda *given: released.wait() and real(*given))
    with Bus(run_dir, [recorder := Recorder()], strict=True) as bus, Bus.attach(run_dir) as guest:
        evaluate(guest, [1])
        guest.emit(Image("picture", np.zeros((3, 8, 8))))
        evaluate(guest, [2])
        wait_until(lambda: len(busylog.read(run_dir).scalars("score")) == 2)
        bus.flush()
        assert len(recorder.events) == 1
        released.set()
        wait_until(lambda: len(recorder.events) == 3)
    source = """
        import numpy, busylog.media.image
        busylog.media.image.store = lambda *given: signal.pause()
        bus = Bus.attach(run_dir)
        bus.emit(Image("never", numpy.zeros((3, 8, 8))))
        log(bus, [3])
        wait_until(lambda: read(run_dir).scalars("loss"))
        os._exit(0)
    """
    scripts.run(source, run_dir)
    report = Bus(run_dir, [recorder := Recorder()]).close()
    assert (recorder.scalars("loss"), report.subscribers["Recorder"].shed) == (points([3]), 1)


def test_what_is_no_run_and_what_a_guest_may_not_do(run_dir, monkeypatch):
    with pytest.raises(JournalError, match="not a busylog run"):
        Bus.attach(run_dir)
    assert not run_dir.exists()
    with Bus(run_dir, []) as bus:
        state = bus.state_dict()
    with pytest.raises(ValueError, match="name"):
        Bus.attach(run_dir, name="two\nlines")
    with Bus.attach(run_dir) as guest:
        for call in (lambda: guest.rewind(0), lambda: guest.load_state_dict(state)):
            with pytest.raises(BusylogError, match="only adds"):
                call()
        with pytest.raises(SubscriberError, match="run's own"):
            guest.subscribe(Csv())
        guest.subscribe((own := []).append)
        evaluate(guest, [1])
        assert guest.state_dict() == {}
    assert [event.step for event in own] == [1]
    monkeypatch.setenv("BUSYLOG_DISABLED", "1")
    assert not Bus.attach(run_dir / "none").enabled


def test_the_last_guest_updates_a_crashed_runs_files_and_it_stays_crashed(run_dir, monkeypatch):
    crashed(run_dir, 5)
    run, statuses, real = busylog.read(run_dir), [], Csv.flush
    monkeypatch.setattr(Csv, "flush", lambda csv: statuses.append(run.status) or real(csv))
    with Bus.attach(run_dir) as last:
        with Bus.attach(run_dir) as first:
            first.emit(HParams({"split": "test"}))
            evaluate(first, [2])
        assert (run.scalars("score"), run.hparams, run.status) == (points([2]), {"split": "test"}, "crashed")
        assert overview(run).series["score", "step"].last == 1
        assert "score" not in csv_scalars(run_dir / "metrics.csv")
        evaluate(last, [4])
    assert_everywhere(run_dir, {"loss": points(range(5)), "score": points([2, 4])})
    assert ({*statuses, run.status}, len(statuses) > 0, os.listdir(run_dir / "guests")) == (
        {"crashed"},
        True,
        [],
    )


def test_a_trainer_that_resumes_while_a_guest_tidies_waits_for_it(run_dir):
    crashed(run_dir, 5)
    source = """
        real = Csv.close
        def close(*given):
            say("tidying")
            sys.stdin.readline()
            real(*given)
        Csv.close = close
        with Bus.attach(run_dir) as bus: bus.emit(Metrics({"score": 1.0}, 2))
    """
    with scripts.started(source, run_dir) as guest, pytest.MonkeyPatch.context() as patch:
        hear(guest, "tidying")
        tries, real = [], lock._try_to_acquire

        def try_to_acquire(folder):
            tries.append(real(folder))
            print("\n" * (len(tries) == 6), end="", file=guest.stdin, flush=True)
            return tries[-1]

        patch.setattr(lock, "_try_to_acquire", try_to_acquire)
        with Bus(run_dir, views(), strict=True) as bus:
            log(bus, [5])
    assert tries[:6] == [None] * 6
    assert_everywhere(run_dir, {"loss": points(range(6)), "score": points([2])})


@pytest.mark.parametrize("is_taken", [True, False])
def test_going_back_to_a_checkpoint_drops_a_guests_points_by_step(run_dir, is_taken):
    with Bus(run_dir, views()) as bus:
        log(bus, range(101))
        state = bus.state_dict()
        log(bus, range(101, 151))
        if is_taken:
            with Bus.attach(run_dir) as guest:
                evaluate(guest, [100, 140])
    if not is_taken:
        killed_guest(run_dir, [100, 140])
    with Bus.attach(run_dir) as actor:
        actor.emit(Metrics({"return": 1}, 500, axis="episode"))
        actor.flush()
        with Bus(run_dir, views(), strict=True) as bus:
            bus.load_state_dict(state)
            log(bus, [101])
    run = busylog.read(run_dir)
    assert (run.scalars("score"), run.scalars("return")) == (points([100]), [(500, 1)])
    assert board_scalars(run_dir)["score"] == csv_scalars(run_dir / "metrics.csv")["score"] == points([100])


def test_sync_delivers_what_a_killed_guest_left(run_dir):
    crashed(run_dir, 3)
    killed_guest(run_dir, [1, 2])
    assert "score" in command("tail", run_dir).stdout
    command("sync", run_dir)
    assert_everywhere(run_dir, {"loss": points(range(3)), "score": points([1, 2])})
    assert (busylog.read(run_dir).status, os.listdir(run_dir / "guests")) == ("crashed", [])


@pytest.mark.usefixtures("in_miniature")
def test_each_event_comes_once_wherever_either_journal_is_cut(run_dir, tmp_path):
    """A kill leaves a journal cut at some byte, and the guest's as it was before its removal."""
    with Bus(run_dir, []) as bus, Bus.attach(run_dir) as guest:
        for first in range(0, 30, 5):
            evaluate(guest, range(first, first + 5))
            guest.flush()
            bus.flush()
        shutil.copytree(run_dir / "guests", tmp_path / "guests")
    path, chance = run_dir / format.FILE_NAME, random.Random(0)
    whole, ends = path.read_bytes(), [stop for _, stop, _ in scan(path)]
    for size in [*ends, *chance.sample(range(len(whole)), 10)]:
        path.write_bytes(whole[:size])
        shutil.copytree(tmp_path / "guests", run_dir / "guests", dirs_exist_ok=True)
        assert busylog.read(run_dir).scalars("score") == points(range(30))
        Bus(run_dir, [], strict=True).close()
        assert (busylog.read(run_dir).scalars("score"), os.listdir(run_dir / "guests")) == (
            points(range(30)),
            [],
        )


def test_a_reader_finds_each_event_once_while_guests_come_and_go(run_dir, monkeypatch):
    monkeypatch.setattr(collector, "LOOK_SECONDS", 0.001)
    with Bus(run_dir, []) as bus:
        for step in range(40):
            with Bus.attach(run_dir) as guest:
                evaluate(guest, [step])
            assert sorted(busylog.read(run_dir).scalars("score")) == points(range(step + 1))
        bus.flush()
        assert (
            os.listdir(run_dir / "guests"),
            sum(len(getattr(each, "_guests", ())) for each in bus._live.loop.features),
        ) == ([], 0)
    assert len(busylog.read(run_dir)._index.outline().guests) < 20


def test_actors_that_log_one_name_are_told_apart(run_dir, warned):
    with Bus(run_dir, [TensorBoard(), Jsonl()]) as bus:
        log(bus, [0])
        bus.flush()
        for number in range(8):
            with Bus.attach(run_dir, name=f"actor{number}") as actor:
                actor.emit(Metrics({"return": number}, 0))
    run = busylog.read(run_dir)
    assert run.scalars("return", guest="actor3") == [(0, 3)]
    assert run.to_pandas()["guest"].tolist()[1:] == [f"actor{number}" for number in range(8)]
    assert '"guest": "actor7"' in (run_dir / "events.jsonl").read_text()
    command("export", run_dir, "-o", run_dir / "all.csv")
    assert [row[5] for row in csv_rows(run_dir / "all.csv")[:3]] == ["guest", "", "actor0"]
    curves = {"return": [(0, 0)]} | {f"return/actor{number}": [(0, number)] for number in range(1, 8)}
    assert (board_scalars(run_dir, "rust"), warned()) == ({"loss": points([0]), **curves}, [])


def test_without_locks_only_a_guest_that_has_closed_or_gone_silent_is_removed(run_dir, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    Bus(run_dir, []).close()
    killed_guest(run_dir, [1])
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with Bus(run_dir, [recorder := Recorder()], strict=True) as bus:
        with Bus.attach(run_dir) as guest:
            evaluate(guest, [2])
        bus.flush()
        assert (recorder.scalars("score"), [file.name for file in guests.listed(run_dir)]) == (
            points([1, 2]),
            ["eval"],
        )
        monkeypatch.setattr(collector, "SILENT_SECONDS", 0)
        bus.flush()
        assert guests.listed(run_dir) == []


def test_a_damaged_guests_journal_is_a_problem_and_a_deleted_one_is_its_guests(run_dir):
    Bus(run_dir, []).close()
    killed_guest(run_dir, [1])
    path = guests.listed(run_dir)[0].path
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert "events of a guest were lost" in Bus(run_dir, []).close().problems[0]
    guest = Bus.attach(run_dir)
    shutil.rmtree(run_dir)
    evaluate(guest, [2])
    assert "no longer reach the run" in guest.close().problems[0]
    assert not run_dir.exists()


def test_a_guests_line_reaches_the_text_log_of_a_run_that_had_none(run_dir):
    Bus(run_dir, [Console(file=io.StringIO())]).close()
    with Bus.attach(run_dir, name="eval") as guest:
        guest.emit(Log("the first line"))
    assert "[eval] " in (text := (run_dir / "log.txt").read_text()) and "the first line" in text


def test_a_folder_that_is_moved_during_a_look_doubles_nothing(run_dir, monkeypatch):
    with Bus(run_dir, []) as bus, Bus.attach(run_dir) as guest:
        evaluate(guest, range(3))
        guest.flush()
        bus.flush()
        with monkeypatch.context() as patch:
            patch.setattr(guests, "GUESTS_FOLDER", "not there just now")
            bus.flush()
        bus.flush()
    assert busylog.read(run_dir).scalars("score") == points(range(3))


def test_a_flush_that_could_not_take_all_says_so(run_dir, monkeypatch):
    released, real = threading.Event(), guests.in_order_of_time
    with Bus(run_dir, []) as bus, Bus.attach(run_dir) as guest:
        monkeypatch.setattr(guests, "in_order_of_time", lambda found: released.wait() and real(found))
        evaluate(guest, [1])
        guest.flush()
        wait_until(lambda: "not all taken" in str(bus.flush(0.1).problems))
        released.set()
        assert bus.flush().ok
    assert busylog.read(run_dir).scalars("score") == points([1])


def test_what_a_guest_writes_while_the_owner_closes_is_left_for_later(run_dir, monkeypatch):
    class Slow(Recorder):
        def close(self, status):
            evaluate(guest, [2])
            wait_until(lambda: 2 in steps_seen)

    def noting_steps(found):
        records = real(found)
        steps_seen.extend(record.step for record in records)
        return records

    steps_seen, real = [], guests.in_order_of_time
    bus = Bus(run_dir, [Csv(), Slow()], strict=True)
    with Bus.attach(run_dir) as guest:
        evaluate(guest, [1])
        guest.flush()
        monkeypatch.setattr(guests, "in_order_of_time", noting_steps)
        assert bus.close().subscribers["Slow"].lag == 0
    assert csv_scalars(run_dir / "metrics.csv") == {"score": points([1, 2])}


def test_subscribers_get_what_guests_added_after_a_first_job_that_died_at_once(run_dir):
    Bus(run_dir, []).close()
    with Bus.attach(run_dir) as guest:
        log(guest, range(3))
    Bus(run_dir, [recorder := Recorder()]).close()
    assert recorder.scalars("loss") == points(range(3))
