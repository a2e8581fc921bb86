import io
import threading

import av
import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageSequence
from support.backends import board
from support.waiting import wait_until

import busylog
from busylog import Bus, EventError, Metrics, Video
from busylog.media import video
from busylog.subscribers import TensorBoard
from busylog.testing import Recorder

COLOURS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)], np.uint8)
CLIP = np.broadcast_to(COLOURS[:, None, None, :], (5, 63, 65, 3))


def gif_frames(data):
    with Image.open(io.BytesIO(data)) as gif:
        frames = [
            (np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
        ]
    return np.stack([pixels for pixels, _ in frames]), sum(duration for _, duration in frames)


def shown(run_dir):
    with board(run_dir) as loaded:
        return gif_frames(loaded.images()["clip"][0][1])


def assert_is_the_clip(frames):
    np.testing.assert_allclose(np.asarray(frames)[:, 30, 30], COLOURS, atol=6)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (CLIP, {}),
        (CLIP.transpose(0, 3, 1, 2) / 255, {}),
        (torch.tensor(CLIP / 255, dtype=torch.bfloat16, requires_grad=True), {}),
        (CLIP / 127.5 - 1, {"value_range": (-1, 1)}),
        (np.where(CLIP, np.inf, np.nan), {}),
        (CLIP * 3.0 - 1, {}),
        (CLIP.astype(np.int64), {}),
        (CLIP > 0, {}),
        (CLIP.transpose(3, 0, 2, 1), {"layout": "CTWH"}),
        (list(CLIP), {}),
        ([Image.fromarray(frame) for frame in CLIP], {}),
    ],
    ids=range(11),
)
def test_each_form_of_frames_gives_the_same_pixels(data, options, monkeypatch):
    stored = []
    monkeypatch.setattr(video, "store", lambda pixels, *_: stored.append(pixels))
    with Bus(None, []) as bus:
        bus.emit(Video("clip", data, **options))
    np.testing.assert_array_equal(stored, [CLIP])


def test_a_clip_of_odd_size_is_stored_as_h264_and_shown_as_a_gif(run_dir):
    frames = CLIP.copy()
    with Bus(run_dir, [TensorBoard(), recorder := Recorder()], strict=True) as bus:
        bus.emit(Video("clip", frames, 3, fps=30))
        frames[:] = 0
    with av.open(str(recorder.events[0].data)) as container:
        stream = container.streams.video[0]
        assert (stream.codec.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 30)
        assert_is_the_clip([frame.to_ndarray(format="rgb24") for frame in container.decode(stream)])
    pixels, duration = shown(run_dir)
    np.testing.assert_array_equal(pixels, CLIP)
    assert duration == 170
    assert sorted(path.suffix for path in (run_dir / "media").iterdir()) == [".gif", ".mp4"]


@pytest.mark.parametrize("shape", [(1, 1, 9, 9), (2, 9, 9, 4), (2, 9, 9), (2, 3, 1, 2)])
def test_grey_alpha_and_tiny_clips(run_dir, shape):
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        bus.emit(Video("clip", np.ones(shape)))
    assert shown(run_dir)[0].min() == 255


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (Video("clip", np.zeros((8, 3, 16, 3))), "layout="),
        (Video("clip", np.zeros((3, 16, 16))), "layout="),
        (Video("clip", np.zeros((2, 8, 3, 16, 16))), "layout="),
        (Video("clip", CLIP, layout="TCHW"), "1, 3 or 4 channels"),
        (Video("clip", CLIP, layout="THW"), "doesn't fit"),
        (Video("clip", CLIP[:0]), "a frame or more"),
        (Video("clip", []), "no frames"),
        (Video("clip", [CLIP[0], CLIP[0, 1:]]), "differ in shape"),
        (Video("clip", None), "must be a path"),
        (Video("clip", CLIP, fps=0), "fps"),
        (Video("clip", CLIP, value_range=(1, 1)), "value_range"),
        (Video("clip", "missing.mp4"), "not a file"),
        (Video("clip", np.broadcast_to(CLIP[:1], (10**8, 63, 65, 3))), "max_bytes"),
    ],
    ids=range(13),
)
def test_a_bad_clip_raises_at_the_call(event, cause):
    with Bus(None, []) as bus, pytest.raises(EventError, match=f"'clip'.*{cause}|{cause}.*'clip'"):
        bus.emit(event)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("b.MP4", "mpeg4"), ("c.avi", "mpeg4")])
def test_a_file_is_stored_in_a_form_that_browsers_play(run_dir, tmp_path, name, codec):
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 10, width=64, height=62)
        for frame in CLIP:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame[:62, :64].copy())))
        container.mux(stream.encode())
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        bus.emit(Video("clip", tmp_path / name))
        bus.flush()
        (tmp_path / name).unlink()
    [event] = busylog.read(run_dir).events()
    with av.open(str(event.data)) as container:
        assert container.streams.video[0].codec.name == "h264"
    pixels, duration = shown(run_dir)
    assert_is_the_clip(pixels)
    assert duration == 500


def test_without_the_extra_it_is_stored_as_a_gif(run_dir, monkeypatch, tmp_path):
    monkeypatch.setattr(video, "HAS_PYAV", False)
    (tmp_path / "a.avi").touch()
    with Bus(run_dir, [], strict=True) as bus:
        bus.emit(Video("clip", CLIP))
        with pytest.raises(EventError, match=r"\[video\]"):
            bus.emit(Video("clip", tmp_path / "a.avi"))
    [event] = busylog.read(run_dir).events()
    np.testing.assert_array_equal(gif_frames(event.data.read_bytes())[0], CLIP)


def test_a_long_clips_gif_skips_frames_and_keeps_its_length(run_dir, monkeypatch):
    monkeypatch.setattr(video, "MAX_GIF_PIXELS", 2 * 63 * 65)
    with Bus(run_dir, [TensorBoard()]) as bus:
        bus.emit(Video("clip", CLIP[:4], fps=10))
    pixels, duration = shown(run_dir)
    assert (pixels[:, 0, 0].tolist(), duration) == (COLOURS[:4:2].tolist(), 400)


def test_a_broken_file_is_reported_and_costs_nothing_else(run_dir, tmp_path, warned):
    (tmp_path / "broken.mp4").write_text("not a video")
    with Bus(run_dir, [recorder := Recorder()]) as bus:
        bus.emit(Video("clip", tmp_path / "broken.mp4"))
        bus.emit(Metrics({"loss": 1.0}))
    assert bus.stats().shed == 1
    assert "'clip' was dropped" in warned()[0]
    assert [type(event) for event in recorder.events] == [Metrics]


def test_scalars_reach_the_journal_while_a_video_is_encoded(run_dir, monkeypatch):
    release, store = threading.Event(), video.store
    monkeypatch.setattr(video, "store", lambda *arguments: release.wait() and store(*arguments))
    everything, only_metrics = Recorder(), Recorder()
    only_metrics.accepts = (Metrics,)
    with Bus(run_dir, [everything, only_metrics]) as bus:
        bus.emit(Video("clip", CLIP))
        bus.emit(Metrics({"loss": 1.0}))
        wait_until(lambda: only_metrics.events and busylog.read(run_dir).scalars("loss"))
        assert everything.events == []
        release.set()
    assert [type(event) for event in everything.events] == [Video, Metrics]


def test_a_large_clip_is_encoded_in_a_process_that_then_ends(run_dir, monkeypatch, tmp_path):
    monkeypatch.setattr(video, "_PIXELS_WORTH_A_PROCESS", 1000)
    monkeypatch.setattr(video, "_write_gif", None)  # Not in this process.
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        bus.emit(Video("clip", np.ascontiguousarray(CLIP.transpose(0, 3, 1, 2))))
    assert_is_the_clip(shown(run_dir)[0])
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        video.store(CLIP, 5, tmp_path / "file" / "clip.mp4", False, lambda: None)

    before = set(psutil.Process().children())

    def new_children():
        return set(psutil.Process().children()) - before

    with pytest.raises(busylog.BusylogError, match="exit code -9"):
        clip = np.zeros((500, 64, 64, 3), np.uint8)
        video.store(clip, 5, tmp_path / "clip.mp4", True, lambda: [child.kill() for child in new_children()])
    assert not new_children()
