"""The index spares readers the journal, and never changes what they find."""

import math
import os
import random
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from support.scripts import log, points

import busylog
from busylog import Bus, HParams, JournalError, Metrics, Vector
from busylog.journal import format, index, summary
from busylog.journal.reader import scan
from busylog.reading.run import overview

pytestmark = pytest.mark.usefixtures("in_miniature")


def write(folder, steps):
    with Bus(folder, [], provenance=False) as bus:
        bus.emit(HParams({"from": steps[0]}))
        for step in steps:
            bus.emit(Metrics({"loss": step / 2, "tokens": 2**62 + step}, step))
            bus.emit(Vector(["a", "b"], np.array([-step, math.nan], np.float32), step))


def seen(folder):
    run = busylog.read(folder)
    series = {name: (s.count, s.step, s.last, s.min, s.max) for (name, _), s in overview(run).series.items()}
    return run.status, run.hparams, repr(series)


def expected(first, count):
    last, big = count - 1, 2**62
    series = {
        "loss": (count, last, last / 2, 0.0, last / 2),
        "tokens": (count, last, big + last, big, big + last),
        "a": (count, last, -float(last), -float(last), 0.0),
        "b": (count, last, math.nan, math.nan, math.nan),
    }
    return "finished", {"from": first}, repr(series)


@pytest.fixture
def decoded(monkeypatch):
    """Has an entry for each frame of events that is read."""
    frames, real = [], format.records_of
    monkeypatch.setattr(format, "records_of", lambda frame: frames.append(frame) or real(frame))
    return frames


@pytest.mark.parametrize("worth_a_call", [0, 10**9])
def test_a_closed_run_is_summed_up_without_reading_an_event(run_dir, decoded, monkeypatch, worth_a_call):
    monkeypatch.setattr(summary, "_WORTH_A_CALL", worth_a_call)
    write(run_dir, range(300))
    decoded.clear()
    assert (seen(run_dir), decoded) == (expected(0, 300), [])
    course = overview(busylog.read(run_dir)).series["loss", "step"].course(10)
    assert [(count, total / count) for _, count, total, _, _ in course] == [
        (128, 31.75),
        (128, 95.75),
        (44, 138.75),
    ]


def test_only_the_end_that_a_stale_index_lacks_is_read(run_dir, decoded, warned):
    write(run_dir, range(300))
    stale = (run_dir / index.FILE_NAME).read_bytes()
    write(run_dir, range(300, 310))
    (run_dir / index.FILE_NAME).write_bytes(stale)
    decoded.clear()
    assert (seen(run_dir), warned()) == (expected(300, 310), [])
    assert min(frame.first for frame in decoded) > 600


def test_a_missing_index_is_made_again_and_a_read_only_folder_still_reads(run_dir, monkeypatch, decoded):
    write(run_dir, range(50))
    (run_dir / index.FILE_NAME).unlink()
    with monkeypatch.context() as read_only:  # Root can write anywhere.
        read_only.setattr(Path, "write_bytes", lambda path, data: open("/proc/no-such-file", "wb"))  # noqa: SIM115
        assert seen(run_dir) == expected(0, 50)
    assert [path.name for path in run_dir.iterdir()] == [format.FILE_NAME]
    assert seen(run_dir) == expected(0, 50)
    decoded.clear()
    assert (seen(run_dir), decoded) == (expected(0, 50), [])


@pytest.mark.parametrize("count", [20, 50, 80])
def test_another_runs_index_is_not_believed(run_dir, tmp_path, count):
    write(run_dir, range(50))
    write(tmp_path / "other", range(1, count + 1))
    shutil.copy(tmp_path / "other" / index.FILE_NAME, run_dir)
    assert seen(run_dir) == expected(0, 50)


def test_a_damaged_index_is_reported_and_costs_nothing(run_dir, warned):
    write(run_dir, range(20))
    whole, chance = (run_dir / index.FILE_NAME).read_bytes(), random.Random(0)
    for _ in range(40):
        at = chance.randrange(len(whole))
        rest = chance.choice([b"", bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]])
        (run_dir / index.FILE_NAME).write_bytes(whole[:at] + rest)
        assert seen(run_dir) == expected(0, 20)
    assert ["journal.index is damaged" in warning for warning in warned()] == [True] * 40


def test_a_journal_that_was_changed_in_the_middle_is_read_again(run_dir, monkeypatch):
    monkeypatch.setattr(index, "_SAMPLE_BYTES", 50)
    write(run_dir, range(50))
    path = run_dir / format.FILE_NAME
    stop = next(stop for _, stop, frame in scan(path) if (frame.kind, frame.first) == (format.EVENTS, 41))
    data, changed_at = path.read_bytes(), path.stat().st_mtime_ns
    path.write_bytes(data[: stop - 1] + b"!" + data[stop:])
    os.utime(path, ns=(changed_at, changed_at + 10**9))
    for _ in range(2):  # The new index remembers the damage.
        run = busylog.read(run_dir)
        assert (overview(run).series["loss", "step"].count, len(run.damage)) == (49, 1)


def test_damage_behind_a_stale_index_is_known_to_all_once_it_has_been_met(run_dir, monkeypatch):
    monkeypatch.setattr(index, "_SAMPLE_BYTES", 50)
    write(run_dir, range(50))
    path, stale = run_dir / format.FILE_NAME, (run_dir / index.FILE_NAME).read_bytes()
    write(run_dir, range(50, 52))
    stop = next(stop for _, stop, frame in scan(path) if (frame.kind, frame.first) == (format.EVENTS, 41))
    path.write_bytes(path.read_bytes()[: stop - 1] + b"!" + path.read_bytes()[stop:])
    (run_dir / index.FILE_NAME).write_bytes(stale)
    assert len(busylog.read(run_dir).scalars("loss")) == 51
    run = busylog.read(run_dir)
    assert (overview(run).series["loss", "step"].count, len(run.damage)) == (51, 1)


def test_too_many_names_are_summed_up_only_on_demand(run_dir, monkeypatch):
    monkeypatch.setattr(summary, "MOST_NAMES", 100)
    monkeypatch.setattr("busylog.journal.courses._MOST_NAMES", 1)
    for start in (0, 200):
        with Bus(run_dir, []) as bus:
            for step in range(start, start + 200):
                bus.emit(Metrics({"loss": step, f"name{step}": 1}, step))
    series = overview(busylog.read(run_dir)).series
    assert (len(series), series["loss", "step"].count, series["loss", "step"].last) == (401, 400, 399)
    assert len(series["loss", "step"].parts) <= 32
    assert b"name" not in (run_dir / index.FILE_NAME).read_bytes()


@pytest.mark.parametrize("seed", range(3))
def test_names_in_random_subsets_are_summed_up_like_a_fixed_set(run_dir, decoded, seed):
    chance, names, step = random.Random(seed), [f"name{index}" for index in range(25)], 0
    for _ in range(4):
        with Bus(run_dir, []) as bus:
            for _ in range(150):
                some = chance.sample(names, chance.choice([1, 2, 12, 20]))
                kind = chance.choice([float, float, int, np.float32])
                for _ in range(chance.choice([1, 1, 1, 1, 3])):
                    bus.emit(Metrics({name: kind(chance.randrange(1000)) for name in some}, step := step + 1))
                if chance.random() < 0.015:
                    bus.rewind(step := chance.randrange(step))
        assert sorted(busylog.read(run_dir).names) == sorted(names)
        decoded.clear()
        found = (run := busylog.read(run_dir)).summary
        assert min((frame.first for frame in decoded), default=math.inf) > run._index.outline().end - 100
        values = {name: [] for name in names}
        for event in run.events():
            for name, value in event.values.items():
                values[name].append((value, event.step))
        for name, each in found.items():
            assert (each.count, (each.last, each.last_step)) == (len(values[name]), values[name][-1])
            assert ((each.min, each.min_step), each.max) == (min(values[name]), max(values[name])[0])
        assert len(run._index.summary()[1].chunks) < 130


def test_damage_anywhere_gives_no_wrong_value_and_costs_only_its_neighbourhood(run_dir):
    with Bus(run_dir, []) as bus:
        for step in range(
            150
        ):  # Of one size, so that a row read by the wrong layout would pass for a right one.
            bus.emit(Metrics({f"name{step // 7 % 3}": step / 2}, step))
    path, chance = run_dir / format.FILE_NAME, random.Random(0)
    whole = path.read_bytes()
    for _ in range(100):
        at, length = chance.randrange(len(whole) - 700), chance.randrange(1, 200)
        junk = chance.choice([bytes(length), chance.randbytes(length), b""])
        path.write_bytes(damaged := whole[:at] + junk + whole[at + length :])
        (run_dir / index.FILE_NAME).unlink(missing_ok=True)
        run = busylog.read(run_dir)
        events = list(run.events())
        assert all(each.values == {f"name{each.step // 7 % 3}": each.step / 2} for each in events)
        assert len(events) >= 138
        assert run.damage or (len(events) == 150 and (damaged == whole or not junk))


def test_frames_with_sound_checksums_and_any_contents_are_read_or_reported(run_dir):
    """As a stranger or a faulty program could write them."""
    with Bus(run_dir, []) as bus:
        bus.emit(HParams({"lr": 1}))
        log(bus, range(3))
        bus.rewind(2)
        bus.emit(Metrics({"a": 1, "b": np.float32(2)}, reduce="sum"))
    path, chance = run_dir / format.FILE_NAME, random.Random(0)
    frames, reported = [frame for _, _, frame in scan(path)], 0
    assert busylog.read(run_dir).scalars("loss") == points(range(2))
    for _ in range(300):
        changed = [msgspec.structs.replace(frame) for frame in frames]
        frame = chance.choice(changed)
        if frame.payload and chance.random() < 0.8:
            at = chance.randrange(len(frame.payload))
            frame.payload = (
                frame.payload[:at] + chance.randbytes(1) + frame.payload[at + chance.randrange(3) :]
            )
        else:
            frame.kind, frame.first = chance.randrange(5), chance.choice([0, frame.first, 2**64 - 9])
            frame.end = frame.first + chance.randrange(3)
        path.write_bytes(format.file_header() + b"".join(map(format.frame_bytes, changed)))
        (run_dir / index.FILE_NAME).unlink(missing_ok=True)
        run = busylog.read(run_dir)
        events = [event for event in run.events() if isinstance(event, Metrics)]
        assert sum(len(event.values) for event in events) == len(run.to_pandas())
        assert len(overview(run).series) <= 4 and isinstance(run.hparams, dict) and run.status
        reported += bool(run.damage)
    assert reported > 50


def test_an_index_does_not_hide_a_newer_format(run_dir):
    write(run_dir, range(5))
    with (run_dir / format.FILE_NAME).open("r+b") as file:
        file.write(format.file_header(format.VERSION + 1))
    with pytest.raises(JournalError, match="upgrade"):
        busylog.read(run_dir)
