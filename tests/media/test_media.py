"""Images, audio, histograms, tables and files."""

import html
import io
import json
import math
import re
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support.backends import LOADERS, board, csv_rows, records, wandb_run
from support.device import on_device
from support.scripts import command
from tensorboard import plugin_util

import busylog
from busylog import Audio, Bus, EventError, File, Histogram, Image, Metrics, Table
from busylog.capture import histograms
from busylog.subscribers import Csv, Jsonl, TensorBoard, WandB
from busylog.testing import Recorder, RecordingBus

PICTURE = np.arange(6 * 7 * 3, dtype=np.uint8).reshape(6, 7, 3)


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus


def delivered(bus, event):
    bus.emit(event)
    return bus.recorded.events[-1]


def pixels(file):
    with PIL.Image.open(file) as picture:
        return np.asarray(picture)


def test_each_form_of_a_picture_gives_the_same_pixels(bus, device, tmp_path):
    PIL.Image.fromarray(PICTURE).save(tmp_path / "a.bmp")
    chw = PICTURE.transpose(2, 0, 1) / 255
    for data in (
        PICTURE,
        chw,
        on_device(chw),
        chw[None],
        [PICTURE],
        PIL.Image.fromarray(PICTURE),
        tmp_path / "a.bmp",
    ):
        [path] = delivered(bus, Image("a", data)).data
        np.testing.assert_array_equal(pixels(path), PICTURE)
    np.testing.assert_array_equal(
        pixels(delivered(bus, Image("a", PICTURE[..., 0])).data[0]), PICTURE[..., 0]
    )


def test_a_batch_is_a_grid_unless_each_has_a_caption(bus):
    batch = np.stack([PICTURE] * 4)
    [grid] = delivered(bus, Image("a", batch, caption="all")).data
    np.testing.assert_array_equal(pixels(grid)[8:, 9:], PICTURE)
    event = delivered(bus, Image("a", [PICTURE, np.ones((9, 8))], caption=["x", "y"]))
    assert ([pixels(path).shape for path in event.data], event.caption) == ([(6, 7, 3), (9, 8)], ["x", "y"])


def test_a_figure_is_drawn_at_emit(bus):
    figure = Figure((1, 1), facecolor="red")
    bus.emit(Image("a", figure))
    figure.set_facecolor("blue")
    assert pixels(bus.recorded.events[0].data[0])[0, 0].tolist() == [255, 0, 0, 255]


@pytest.mark.parametrize("place", [np.array, torch.tensor, on_device])
def test_audio(bus, device, place):
    stereo = [[0.0, 0.5, 2.0, math.nan], [-1.0, 0.0, 0.0, 0.0]]
    as_integers = np.array([[0, -32768], [16384, 0], [32767, 0], [0, 0]], np.int16)
    for data in (stereo, as_integers):
        path = delivered(bus, Audio("a", place(data), sample_rate=8000)).data
        with wave.open(str(path)) as file:
            assert (file.getframerate(), file.getnchannels(), file.readframes(9)) == (
                8000,
                2,
                as_integers.tobytes(),
            )
    assert delivered(bus, Audio("b", path)).data.read_bytes() == path.read_bytes()


@pytest.mark.parametrize("place", [np.array, torch.tensor])
def test_a_histogram_counts_nan_and_inf_apart(bus, place):
    bins = delivered(
        bus, Histogram("a", place([[0.0, 1, 1, 4], [math.nan, math.inf, -math.inf, 3]]), bins=4)
    ).data
    assert (bins.edges, bins.counts, bins.nan, bins.inf) == ([0, 1, 2, 3, 4], [1, 2, 0, 2], 1, 2)
    assert (bins.sum, bins.sum_of_squares) == (9, 27)


def binned(tensor, count):
    with Bus(None, [recorder := Recorder()]) as bus:
        bus.emit(Histogram("values", tensor, bins=count))
    return recorder.events[0].data


@given(st.lists(st.floats(allow_subnormal=False), max_size=20), st.integers(1, 9))
def test_any_values_are_all_counted_between_the_edges(values, count):
    bins = binned(torch.tensor(values, dtype=torch.float64), count)
    finite = list(filter(math.isfinite, values))
    assert (sum(bins.counts), bins.nan + bins.inf, len(bins.edges)) == (
        len(finite),
        len(values) - len(finite),
        count + 1,
    )
    assert all(bins.edges[0] <= value <= bins.edges[-1] for value in finite)


def test_counting_goes_past_two_to_the_24():
    assert binned(torch.ones(2**24 + 1, dtype=torch.bfloat16), 4).counts == [0, 0, 0, 2**24 + 1]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int32])
def test_a_histogram_in_chunks_is_numpys(monkeypatch, dtype):
    monkeypatch.setattr(histograms, "_CHUNK", 100)
    values = torch.randperm(1001, generator=torch.Generator().manual_seed(0)).to(dtype) - 300
    before, bins = values.clone(), binned(values, 7)
    counts, edges = np.histogram(values.double().numpy(), 7)
    assert (bins.counts, bins.edges) == (counts.tolist(), pytest.approx(edges))
    assert (bins.sum, bins.sum_of_squares) == (values.sum(), values.double().square().sum())
    assert values.equal(before)


def test_each_form_of_a_table(bus, device):
    columns, rows = ["a", "b"], [[1, "x"], [2, None]]
    for event in (
        Table("t", rows, columns=columns),
        Table("t", [{"a": 1, "b": "x"}, {"a": np.int8(2)}]),
        Table("t", {"a": on_device([1, 2]), "b": ["x", None]}),
        Table("t", {"b": ["x", None], "c": [], "a": [1, 2]}, columns=np.array(columns)),
        Table("t", pandas.DataFrame(rows, columns=columns, dtype=object)),
    ):
        found = delivered(bus, event)
        assert (found.columns, found.data) == (columns, rows)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (Image("odd", np.ones((3, 8, 3))), "layout="),
        (Image("odd", np.ones((4, 3, 8, 8)), caption=["a", "b"]), "4 pictures and 2 captions"),
        (Image("odd", []), "0 pictures"),
        (Audio("odd", np.ones(9)), "sample_rate"),
        (Audio("odd", np.ones((20, 20)), sample_rate=8000), "channels"),
        (Audio("odd", __file__), "WAV"),
        (Histogram("odd", "text"), "real numbers"),
        (Histogram("odd", [1], bins=0), "bins"),
        (Table("odd", [[1], [1, 2]]), "another length"),
        (Table("odd", [1, 2]), "lists"),
        (Table("odd", {"a": range(10**9)}), "200,000 cells"),
        (File("odd", "nowhere.pt"), "not a file"),
    ],
    ids=range(12),
)
def test_mistakes_raise_at_the_call(bus, event, cause):
    with pytest.raises(EventError, match=cause) as caught:
        bus.emit(event)
    assert "'odd'" in str(caught.value)


def test_each_kind_reaches_tensorboard_wandb_and_json_lines(run_dir, tmp_path):
    (checkpoint := tmp_path / "model.pt").write_text("weights")
    cell = "<b>a|b</b> *c* __d__ `e`"
    with Bus(run_dir, [TensorBoard(), WandB(), Jsonl()], strict=True) as bus:
        bus.set_step(3)
        bus.emit(Image("one", PICTURE))
        bus.emit(Image("pair", [PICTURE, PICTURE], caption=["x", "y"]))
        bus.emit(Audio("sound", np.zeros(80), sample_rate=8000))
        bus.emit(Histogram("spread", [0, 1, 1, math.nan], bins=2))
        bus.emit(Table("cells", [[cell, 0.5], [1, None]], columns=["a", "b"]))
        bus.emit(File("best/model", checkpoint, kind="model", aliases=["best"]))
        bus.emit(Metrics({"dropped": 1}, 4))
        bus.rewind(4)
    for loader in LOADERS:
        with board(run_dir, loader) as loaded:
            images, texts = loaded.images(), loaded.texts()
            assert (sorted(images), loaded.scalars()) == (
                ["one", "pair/0", "pair/1"],
                {"spread/nan": [(3, 1)]},
            )
            np.testing.assert_array_equal(pixels(io.BytesIO(images["one"][0][1])), PICTURE)
            shown = re.findall("<td>(.*)</td>", plugin_util.markdown_to_safe_html(texts["cells"][0][1]))
            assert (list(map(html.unescape, shown)), "<b>" in shown[0]) == ([cell, "0.5", "1", ""], False)
            assert "| y |" in texts["pair/captions"][0][1]
            assert loaded._ask("read_tensors", "histograms", downsample=9)["spread"][0].numpy.tolist() == [
                [0, 0.5, 1],
                [0.5, 1, 2],
            ]
            assert list(loaded._ask("list_blob_sequences", "audio")) == ["sound"]
    offline = wandb_run(run_dir)
    row = offline.rows[0]
    np.testing.assert_array_equal(pixels(offline.files / row["one"]["path"]), PICTURE)
    assert (row["pair"]["captions"], row["sound"]["_type"], row["spread"]["values"]) == (
        ["x", "y"],
        "audio-file",
        [1, 2],
    )
    assert json.loads((offline.files / row["cells"]["path"]).read_text())["data"] == [[cell, 0.5], [1, None]]
    [artifact] = [each for each in artifacts(run_dir) if each.type == "model"]
    assert (artifact.name, set(artifact.aliases)) == ("best-model", {"best", "latest"})
    assert Path(artifact.manifest.contents[0].local_path).read_text() == "weights"
    exported = command("export", run_dir, "-f", "jsonl").stdout
    assert (run_dir / "events.jsonl").read_text() == exported.replace(f"{run_dir}/", "")
    checkpoint.write_text("other weights")
    assert list(busylog.read(run_dir).events())[-1].data.read_text() == "weights"


def artifacts(run_dir):
    return [record.artifact for record in records(run_dir) if record.HasField("artifact")]


def test_summaries_by_epoch_across_a_restart_and_code_without_environments(run_dir, tmp_path):
    for name in ("train.py", "src/model.py", ".venv/lib/a.py", "env/pyvenv.cfg", "env/lib/b.py"):
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text("")
    for epoch, extra in ((0, {}), (1, {"top5": 9})):
        wandb = WandB(summary={"eval/l*": "min"}, log_code=tmp_path / "code")
        with Bus(
            run_dir, [Csv(), Csv("summary.csv", separator="_", axis="epoch"), wandb], strict=True
        ) as bus:
            bus.emit(Metrics({"loss": 5}, epoch))
            bus.emit(Metrics({"train": {"loss": 1}}, epoch, axis="epoch"))
            bus.flush()
            bus.emit(Metrics({"eval": {"loss": 2, **extra}}, epoch, axis="epoch"))
    rows = [["0", "1", "2", ""], ["1", "1", "2", "9"]]
    assert csv_rows(run_dir / "summary.csv") == [["epoch", "train_loss", "eval_loss", "eval_top5"], *rows]
    assert csv_rows(run_dir / "metrics_epoch.csv")[1:] == rows
    assert {record.metric.name for record in records(run_dir) if record.metric.summary.min} == {"eval/loss"}
    assert {entry.path for entry in artifacts(run_dir)[0].manifest.contents} == {"train.py", "src/model.py"}


@pytest.mark.slow
def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "train.py"
    result = subprocess.run(
        [sys.executable, script, "epochs=2"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, "busylog:" in result.stderr) == (0, False), result.stderr
    folder = tmp_path / "runs" / "example"
    header, _, last = csv_rows(folder / "summary.csv")
    assert float(last[header.index("eval_accuracy")]) > 0.5
    assert busylog.load_config(folder / "config.yaml").epochs == 2
    assert all(
        text in (folder / "log.txt").read_text() for text in ("saved model.pt", "done in", "time/iter")
    )
