"""Every check goes through TensorBoard's own loaders."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backends import LOADERS, board, board_scalars, float32
from support.scripts import log, points
from tensorboard import plugin_util
from tensorboard.compat.proto import event_pb2

from busylog import Bus, HParams, Metrics, Text
from busylog.journal.records import row_of
from busylog.subscribers import TensorBoard
from busylog.subscribers.tensorboard.tfrecords import ScalarTemplate

both_loaders = pytest.mark.parametrize("loader", LOADERS)


@given(
    st.dictionaries(st.text(min_size=1, max_size=200), st.floats(width=32, allow_nan=False), min_size=1),
    st.integers(0, 2**63 - 1),
    st.sampled_from([1, 30]),
)
def test_packed_scalars_are_what_protobuf_reads(values, step, times):
    rows = [row_of(1.5, "step", 3, dict.fromkeys(values, 0.0)), row_of(2.5, "step", step, values)]
    records = ScalarTemplate(values).records(rows * times)[-2:]
    first, second = (event_pb2.Event.FromString(record[12:-4]) for record in records)
    assert (first.wall_time, first.step, second.wall_time, second.step) == (1.5, 3, 2.5, step)
    assert {value.tag: value.simple_value for value in second.summary.value} == values


@both_loaders
def test_scalars(run_dir, loader):
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        log(bus, range(3000))
        odd = {
            "big": -1e300,
            "bf16": torch.tensor(99840.0, dtype=torch.bfloat16),
            "é/名": 0.1,
            "nan": math.nan,
        }
        bus.emit(Metrics(odd, 2**40))
    found = board_scalars(run_dir, loader)
    assert math.isnan(found.pop("nan")[0][1])
    assert found == {
        "loss": points(range(3000)),
        "big": [(2**40, -math.inf)],
        "bf16": [(2**40, 99840)],
        "é/名": float32([(2**40, 0.1)]),
    }


@both_loaders
def test_a_name_on_a_second_axis_is_a_second_series_across_restarts(run_dir, loader):
    with Bus(run_dir, [TensorBoard()]) as bus:
        log(bus, range(100))
        bus.emit(Metrics({"loss": 9.0, "val": 1.0}, 0, axis="epoch"))
    with Bus(run_dir, [TensorBoard()]) as bus:
        bus.emit(Metrics({"loss": 8.0}, 1, axis="epoch"))
        bus.emit(Text("loss", "also a text"))
    with board(run_dir, loader) as loaded:
        assert loaded.scalars() == {
            "loss": points(range(100)),
            "loss_epoch": [(0, 9), (1, 8)],
            "val": [(0, 1)],
        }
        assert list(loaded.texts()) == ["loss_text"]


@both_loaders
def test_hparams_of_every_kind_show_in_the_runs_own_file(run_dir, loader):
    values = {
        "list": [1, "é"],
        "a": {"b": None, "c": {}},
        "a/b": True,
        "dtype": torch.half,
        "seed": 2**60 + 1,
    }
    with Bus(run_dir, [TensorBoard()]) as bus:
        bus.emit(HParams(values | {"clip": math.inf, "lr": 0.1}))
        bus.flush()
        with board(run_dir, loader) as loaded:
            assert loaded.runs() == ["."]
            assert loaded.hparams() == {
                "list": '[1, "é"]',
                "a/b": "None",
                "a/c": "{}",
                "a/b_": True,
                "dtype": "torch.float16",
                "seed": str(2**60 + 1),
                "clip": "inf",
                "lr": 0.1,
            }


@both_loaders
def test_later_hparams_and_final_metrics_show_once_the_run_is_closed(run_dir, loader):
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        log(bus, range(5))
        bus.flush()
        bus.emit(HParams({"depth": 2}, name="model"))
        bus.flush()
        bus.emit(HParams({"lr": 0.5}, name="optimizer"))
        log(bus, range(5, 10))
        bus.emit(HParams({}, metrics={"loss": 0.25, "best": 0.75}))
    with board(run_dir, loader) as loaded:
        assert loaded.runs() == ["."]
        assert loaded.hparams() == {"model/depth": 2, "optimizer/lr": 0.5}
        assert loaded.scalars() == {"loss": points(range(10)), "loss_final": [(0, 0.25)], "best": [(0, 0.75)]}


@both_loaders
def test_text_is_shown_as_typed_or_as_markdown_on_request(run_dir, loader):
    typed = "one\n__init__ *a* <b>b</b>\n```\n# code\n````\n    é"
    with Bus(run_dir, [TensorBoard()]) as bus:
        bus.emit(Text("plain", typed, 3))
        bus.emit(Text("rich", "*a*", markdown=True))
    with board(run_dir, loader) as loaded:
        page = {tag: plugin_util.markdown_to_safe_html(found[0][1]) for tag, found in loaded.texts().items()}
    escaped = typed.replace("<", "&lt;").replace(">", "&gt;")
    assert page == {"plain": f"<pre><code>{escaped}\n</code></pre>", "rich": "<p><em>a</em></p>"}


def test_a_repeat_is_warned_of_once(run_dir, warned):
    with Bus(run_dir, [TensorBoard()]) as bus:
        bus.emit(Metrics({"a": 1.0}, 1))
        bus.emit(Metrics({"b": 1.0}, 1))
        bus.emit(Metrics({"a": 1.0}, 1, axis="epoch"))
        bus.flush()
        assert warned() == []
        for name in "bab":
            bus.emit(Metrics({name: 2.0}, 1))
    [warning] = warned()
    assert "'b' was logged twice at step 1" in warning


def test_a_file_that_is_removed_in_mid_run_comes_back(run_dir):
    with Bus(run_dir, [TensorBoard(run_dir / "board")], strict=True) as bus:
        log(bus, range(5))
        bus.flush()
        next((run_dir / "board").iterdir()).unlink()
        log(bus, range(5, 10))
    assert board_scalars(run_dir / "board") == {"loss": points(range(10))}
