"""Tables, pictures, histograms and numbers mean what the user sees."""

import collections
import dataclasses
import math
import wave
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas
import PIL.Image
import pyarrow
import pytest
import torch
from matplotlib.figure import Figure
from support.backends import board
from support.device import on_device

import busylog
from busylog import Audio, Bus, EventError, Histogram, Image, Log, Metrics, Table, Vector, Video
from busylog.media import video
from busylog.subscribers import Csv, TensorBoard
from busylog.testing import Recorder


@pytest.fixture
def deliver(run_dir):
    def deliver(*events):
        with Bus(run_dir, [recorder := Recorder()], strict=True, if_exists="new") as bus:
            for event in events:
                bus.emit(event)
        return recorder.events

    return deliver


def pixels(event):
    with PIL.Image.open(event.data[0]) as picture:
        return np.asarray(picture)


@dataclasses.dataclass
class Result:
    cls: str
    acc: float


FRAME = pandas.DataFrame({"cls": ["cat", "dog"], "acc": [0.5, 1.0]})
ROWS, BY_CLASS = [["cat", 0.5], ["dog", 1.0]], FRAME.groupby("cls")


def test_each_form_of_a_table_has_its_names_and_rows(deliver):
    arrow = pyarrow.table(FRAME)
    forms = [
        FRAME,
        BY_CLASS.mean(),
        BY_CLASS["acc"].mean(),
        arrow,
        arrow.to_batches()[0],
        {name: arrow[name] for name in arrow.column_names},
        FRAME.to_records(index=False),
        FRAME.itertuples(index=False),
        [row for _, row in FRAME.iterrows()],
        [Result(*row) for row in ROWS],
        {"cls": FRAME["cls"], "acc": [Decimal("0.5"), Fraction(1)]},
    ]
    found = deliver(*(Table("t", form) for form in forms))
    assert [(table.columns, table.data) for table in found] == [(["cls", "acc"], ROWS)] * len(forms)


def test_labels_are_kept_and_columns_picks(deliver):
    pair, means = collections.namedtuple("Pair", "a b"), BY_CLASS["acc"].mean()
    cases = [
        (Table("t", FRAME[FRAME.acc > 0.5]), ["index", "cls", "acc"], [[1, "dog", 1.0]]),
        (Table("t", FRAME.set_index("cls", drop=False)[:1]), ["cls_", "cls", "acc"], [["cat", "cat", 0.5]]),
        (Table("t", FRAME.set_index(["cls", "acc"])), ["cls", "acc"], ROWS),
        (Table("t", BY_CLASS.agg(["min"])), ["cls", "acc/min"], ROWS),
        (Table("t", BY_CLASS.mean(), columns=["acc"]), ["cls", "acc"], ROWS),
        (Table("t", BY_CLASS.mean(), columns=["acc", "cls"]), ["acc", "cls"], [row[::-1] for row in ROWS]),
        (Table("t", pyarrow.table(FRAME), columns=["acc"]), ["acc"], [[0.5], [1.0]]),
        (Table("t", pandas.DataFrame([[1, 2]], columns=[1, 0])), ["1", "0"], [[1, 2]]),
        (Table("t", [pair(1, 2)], columns=["x", "y"]), ["x", "y"], [[1, 2]]),
        (Table("t", {"a": means, "b": means[::-1]}), ["cls", "a", "b"], [[*row, row[1]] for row in ROWS]),
        (Table("t", FRAME[:0]), ["cls", "acc"], []),
    ]
    found = deliver(*(event for event, *_ in cases))
    assert [(table.columns, table.data) for table in found] == [case[1:] for case in cases]


def test_a_missing_cell_is_empty_and_nan_stays(deliver):
    frame = pandas.DataFrame(
        {
            "count": pandas.array([2**60 + 1, None], "Int64"),
            "text": ["a", None],
            "kind": pandas.Categorical(["a", None]),
            "day": pandas.to_datetime(["2024-01-02", None]),
            "loss": [0.5, math.nan],
        }
    )
    whole, listed = deliver(Table("t", frame), Table("t", [[pandas.NA, pandas.NaT]]))
    assert repr(whole.data) == repr(
        [[2**60 + 1, "a", "a", "2024-01-02 00:00:00", 0.5], [None] * 4 + [math.nan]]
    )
    assert listed.data == [[None, None]]


def test_a_table_that_would_lose_something_says_so(deliver, warned):
    deliver(Table("t", [[1, PIL.Image.new("L", (2, 2))]], columns=["id", "photo"]))
    assert ["row 0 of its column 'photo'" in text for text in warned()] == [True]
    unknown = type("Frame", (), {"columns": ["a"], "__len__": lambda _: 1, "__iter__": lambda _: iter([[1]])})
    for data, cause in ((FRAME.set_axis(["a", "a"], axis=1), "'a'"), (unknown(), "from a Frame")):
        with pytest.raises(EventError, match=f"the table 't' .*(?s:.*){cause}"):
            deliver(Table("t", data))


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize("place", [np.array, on_device])
def test_values_far_from_black_to_white_are_warned_of_once(deliver, device, warned, place):
    floats = RAMP.astype(np.float32)
    deliver(
        *[Image("bytes", place(floats))] * 2,
        Video("signed", place(floats[None].repeat(2, 0) / 127.5 - 1)),
        Image("overshoot", place(floats / 230)),
        Image("nan", place(floats * math.nan)),
        Image("told", place(floats), value_range=(0, 1)),
    )
    advice = "but is drawn from 0 for black to 1 for white: pass value_range=(black, white)"
    assert warned() == [
        f"busylog: 'bytes' has values from 0 to 255, {advice}",
        f"busylog: 'signed' has values from -1 to 1, {advice}",
    ]


def test_wide_pictures_keep_all_levels(deliver, warned, tmp_path):
    words, floats = (RAMP * 257).astype(np.uint16), RAMP.astype(np.float32)
    PIL.Image.fromarray(words).save(tmp_path / "words.png")
    PIL.Image.fromarray(floats - 100).save(tmp_path / "floats.tif")
    forms = [words, torch.from_numpy(words), RAMP.astype(np.uint16), tmp_path / "words.png"]
    forms += map(PIL.Image.fromarray, (words, floats, floats / 255))
    ranged = [
        PIL.Image.fromarray(floats - 100),
        PIL.Image.fromarray(RAMP.astype(np.int32) - 100),
        tmp_path / "floats.tif",
    ]
    events = [Image("a", form) for form in forms] + [
        Image("a", form, value_range=(-100, 155)) for form in ranged
    ]
    assert [pixels(event).tolist() for event in deliver(*events)] == [RAMP.tolist()] * len(events)
    assert warned() == []
    deliver(Image("twelve bits", words >> 4))
    assert ["from 0 to 4095" in text and "value_range" in text for text in warned()] == [True]


def test_frames_with_a_palette_have_their_colours(monkeypatch):
    stored = []
    monkeypatch.setattr(video, "store", lambda pixels, *_: stored.append(pixels))
    with Bus(None, []) as bus:
        bus.emit(Video("clip", [PIL.Image.new("RGB", (8, 8), "red").convert("P")] * 2))
    assert stored[0][1, 0, 0].tolist() == [255, 0, 0]


def test_axes_are_drawn_as_their_figure(deliver):
    figure = Figure((1, 1), 20, facecolor="red")
    axes = figure.subplots(1, 2)
    whole, *others = map(pixels, deliver(Image("a", figure), Image("a", axes[0]), Image("a", axes)))
    assert [other.tolist() for other in others] == [whole.tolist()] * 2


def test_labels_in_a_tensor_are_captions(deliver):
    found = deliver(
        Image("a", torch.ones(2, 1, 8, 8), caption=torch.tensor([3, 7])), Image("a", RAMP, caption=3)
    )
    assert [event.caption for event in found] == [["3", "7"], ["3"]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_histogram_is_that_of_the_dense_tensor(deliver):
    embedding = torch.nn.Embedding(10, 2, sparse=True)
    (embedding(torch.tensor([1, 1, 4])) * torch.tensor([1.0, -3])).sum().backward()
    gradient = embedding.weight.grad
    others = [torch.eye(3), -torch.eye(3), torch.ones(2), torch.zeros(3)]
    for_each = [gradient, gradient.to_dense().to_sparse_csr(), *(each.to_sparse() for each in others)]
    found = deliver(*(Histogram("h", form, bins=4) for each in for_each for form in (each, each.to_dense())))
    assert [event.data for event in found[::2]] == [event.data for event in found[1::2]]
    assert (found[0].data.edges, found[0].data.counts) == ([-6, -4, -2, 0, 2], [1, 1, 0, 18])
    [huge] = deliver(Histogram("h", torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)), bins=2))
    assert huge.data.counts == [10**12 - 1, 1]


def test_a_constants_histogram_has_no_width(run_dir):
    with Bus(run_dir, [TensorBoard(), recorder := Recorder()], strict=True) as bus:
        bus.emit(Histogram("zeros", torch.zeros(5), bins=2))
        bus.emit(Histogram("masked", np.ma.masked_equal([0.1, 9, 0.1], 9), bins=3))
    assert [(event.data.edges, event.data.counts) for event in recorder.events] == [
        ([0, 0, 0], [0, 5]),
        ([0.1] * 4, [0, 0, 2]),
    ]
    with board(run_dir) as loaded:
        assert loaded._ask("read_tensors", "histograms", downsample=9)["zeros"][0].numpy.tolist()[-1] == [
            0,
            0,
            5,
        ]


class Saved(busylog.Event):
    step: int | None = None


@pytest.mark.parametrize(
    "kind", [np.int64, np.uint8, float, np.float32, Decimal, Fraction, np.array, torch.tensor]
)
def test_a_whole_number_is_taken_in_any_type(deliver, kind):
    twenty = kind(20)
    key = twenty if kind is not np.array else 20
    metrics, sound, spread, clip, saved, line, vector = deliver(
        Metrics({"accuracy": {key: 0.5}}, twenty, wall_time=twenty),
        Audio("a", np.zeros(8), sample_rate=twenty),
        Histogram("h", [1], bins=twenty),
        Video("v", np.ones((2, 8, 8)), fps=twenty),
        Saved(twenty),
        Log("line", level=twenty),
        Vector(["v"], [1], reduce="mean", weight=twenty),
    )
    assert (metrics.values, metrics.wall_time, clip.fps, vector.values) == (
        {"accuracy/20": 0.5},
        20,
        20,
        {"v": 1},
    )
    numbers = [metrics.step, sound.sample_rate, spread.bins, saved.step, line.level]
    assert repr([*numbers, Csv(max_columns=twenty).declare_output()[1]["max_columns"]]) == repr([20] * 6)


@pytest.mark.parametrize(
    "number", [2.5, math.inf, math.nan, Decimal("NaN"), "2", np.ones(2), 2j], ids=range(7)
)
def test_any_other_number_is_refused(number):
    with Bus(None, []) as bus:
        for event in (Metrics({"a": 1}, number), Histogram("h", [1], bins=number)):
            with pytest.raises(EventError, match=r"step|bins"):
                bus.emit(event)


def test_audio_may_be_a_batch_of_one(deliver, warned):
    def shape_of(event):
        with wave.open(str(event.data)) as file:
            return file.getnchannels(), file.getnframes(), file.getframerate()

    shapes = [(1, 1, 50), (50, 1, 1), (1, 2, 50), (1, 1, 50, 2)]
    found = deliver(*(Audio("a", torch.zeros(shape), sample_rate=16e3) for shape in shapes))
    assert list(map(shape_of, found)) == [(1, 50, 16000)] * 2 + [(2, 50, 16000)] * 2
    with pytest.raises(EventError, match=r"shape \(4, 1, 50\)"):
        deliver(Audio("a", torch.zeros(4, 1, 50), sample_rate=8000))
    deliver(Audio("loud", [0, -20000], sample_rate=8000))
    assert ["'loud' reaches 20000, and was clipped" in text for text in warned()] == [True]
