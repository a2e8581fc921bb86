"""A journal of a frame a step is read many frames at a time, with the same result as one by one."""

import random

import pytest
from support.scripts import points

import busylog
from busylog import Bus, Metrics, Text
from busylog.journal import format, index, reader
from busylog.runtime import dispatch

STEPS = 1500


@pytest.fixture
def journal(run_dir, monkeypatch):
    monkeypatch.setattr(dispatch, "_FRAME_BYTES", 1)
    with Bus(run_dir, []) as bus:
        for step in range(STEPS):
            with bus.timer("time", step):
                bus.emit(Metrics({"loss": step / 2}))
            if step % 400 == 399:
                bus.emit(Text("note", "long " * 500))
                bus.emit(Metrics({"looks like a frame": int.from_bytes(format.FRAME_MAGIC, "little")}))
                bus.emit(Metrics({"loss": -1.0}, step + 1))
                bus.rewind(step + 1)
    return run_dir / format.FILE_NAME


def test_frames_are_decoded_hundreds_at_a_time(journal, monkeypatch):
    run, calls, real = busylog.read(journal.parent), [], format.records_of
    monkeypatch.setattr(format, "records_of", lambda frame: calls.append(1) or real(frame))
    assert (run.scalars("loss"), run.damage) == (points(range(STEPS)), [])
    assert len(calls) < 2 * STEPS / 5


def test_damage_costs_the_same_as_when_frames_are_read_one_by_one(journal, monkeypatch):
    whole, chance, damaged = journal.read_bytes(), random.Random(0), 0
    declarations = [start for start, _, frame in reader.scan(journal) if frame.kind == format.DECLARATION]

    def found():
        (journal.parent / index.FILE_NAME).unlink(missing_ok=True)
        run = busylog.read(journal.parent)
        return list(run.events()), sorted(run.damage)

    for at in [*chance.sample(range(len(whole)), 40), *(start + 30 for start in declarations)]:
        journal.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with monkeypatch.context() as patch:
            patch.setattr(reader, "_LONGEST_TO_JOIN", -1)
            expected = found()
        assert found() == expected
        damaged += bool(expected[1])
    assert damaged > 40
