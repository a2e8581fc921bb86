"""A file counts as it was when it was emitted."""

import threading
import wave
from pathlib import Path

import PIL.Image
import pytest
from support.backends import records
from support.waiting import wait_until

import busylog
from busylog import Audio, Bus, File, Image, Video
from busylog.capture import file_snapshot
from busylog.runtime.media_writer import MediaWriter
from busylog.subscribers import WandB


@pytest.fixture
def released(monkeypatch, tmp_path):
    """No media is stored until this is set."""
    event, real = threading.Event(), MediaWriter._store
    monkeypatch.setattr(MediaWriter, "_store", lambda *given: event.wait() and real(*given))
    monkeypatch.chdir(tmp_path)
    return event


def test_pictures_clips_and_sounds_that_are_saved_under_one_name(run_dir, released):
    with Bus(run_dir, [], strict=True) as bus:
        for step in range(5):
            for name in ("tmp.png", "tmp.gif"):
                PIL.Image.new("L", (2, 2), step).save(name)
            with wave.open("tmp.wav", "wb") as sound:
                sound.setparams((1, 1, 8000, 0, "NONE", ""))
                sound.writeframes(bytes([step]))
            for kind, name in ((Image, "tmp.png"), (Video, "tmp.gif"), (Audio, "tmp.wav")):
                bus.emit(kind(name, name, step))
        Path("tmp.png").unlink()
        released.set()
    for event in (events := list(busylog.read(run_dir).events())):
        if isinstance(event, Audio):
            assert event.data.read_bytes()[44] == event.step
        else:
            with PIL.Image.open(event.data[0] if isinstance(event, Image) else event.data) as picture:
                assert picture.convert("L").getpixel((0, 0)) == event.step
    assert len(events) == 15


def test_a_checkpoint_that_is_overwritten_gives_each_of_its_versions(run_dir, released):
    with Bus(run_dir, [WandB()], strict=True) as bus:
        for step in range(3):
            Path("last.pt").write_text(str(step))
            bus.emit(File("ckpt", "last.pt", step))
        released.set()
    files = [
        file
        for each in records(run_dir)
        if each.HasField("artifact")
        for file in each.artifact.manifest.contents
    ]
    assert [(file.path, Path(file.local_path).read_text()) for file in files] == [
        ("last.pt", n) for n in "012"
    ]
    assert [event.data.read_text() for event in busylog.read(run_dir).events()] == ["0", "1", "2"]


def test_a_large_file_outlasts_its_name_and_its_copy_goes_once_delivered(run_dir, released, monkeypatch):
    monkeypatch.setattr(file_snapshot, "SMALL_BYTES", 0)
    seen = []
    with Bus(run_dir, [lambda event: seen.append(event.data.read_text())], strict=True) as bus:
        for step in range(2):
            Path("new").write_text(str(step))
            bus.emit(File("ckpt", Path("new").replace("last.pt")))
        Path("last.pt").unlink()
        released.set()
        bus.flush()
        assert seen == ["0", "1"]
        wait_until(lambda: not any(run_dir.glob("media/*")))


def test_a_large_file_that_is_written_into_is_a_problem_and_never_the_wrong_version(
    run_dir, released, monkeypatch
):
    monkeypatch.setattr(file_snapshot, "SMALL_BYTES", 0)
    seen = []
    bus = Bus(run_dir, [lambda event: seen.append(event.data)])
    Path("last.pt").write_text("first")
    bus.emit(File("ckpt", "last.pt"))
    Path("last.pt").write_text("the second")
    released.set()
    assert (bus.close().ok, seen) == (False, [None])


def test_a_large_file_that_goes_nowhere_is_not_copied(run_dir, monkeypatch):
    monkeypatch.setattr(file_snapshot, "SMALL_BYTES", 0)
    monkeypatch.delattr(file_snapshot.FileSnapshot, "write_to")
    with Bus(run_dir, strict=True) as bus:
        bus.emit(File("source", __file__))
    assert [event.data for event in busylog.read(run_dir).events()] == [Path(__file__)]
