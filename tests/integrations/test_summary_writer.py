"""The same calls on torch's writer and on ours, compared by what TensorBoard loads."""

import inspect
import io
import wave

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure
from support import scripts
from support.backends import LOADERS, board, board_scalars
from support.device import on_device
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils import tensorboard

from busylog.integrations.summary_writer import SummaryWriter

WRITERS = {"theirs": tensorboard.SummaryWriter, "ours": SummaryWriter}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def test_every_public_method_has_the_same_arguments():
    def arguments(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    for name, method in inspect.getmembers(tensorboard.SummaryWriter, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            assert arguments(getattr(SummaryWriter, name))[: len(arguments(method))] == arguments(method)


def make_calls(writer):
    pixels = torch.arange(10 * 3 * 4 * 5).remainder(256).view(10, 3, 4, 5).to(torch.uint8)
    for step in range(3):
        writer.add_scalar("a/loss", torch.tensor([step / 3]), step, walltime=100 + step)
        writer.add_scalars("both/x", {"train": step, "val": np.float32(0.5)}, np.int64(step))
    writer.add_scalar("a/loss", "1.5", 3, walltime=0)
    writer.add_scalar("no step", 1)
    writer.add_scalar("before the start", 1, -1)
    writer.add_text("note", "*a*", 2)
    writer.add_image("one", pixels[0] / 255, 1)
    writer.add_image("grey", pixels[0, 0].numpy(), 1, dataformats="HW")
    writer.add_images("grid", pixels.permute(0, 2, 3, 1), 1, dataformats="NHWC")
    writer.add_image_with_boxes("boxes", pixels[0], torch.tensor([[0, 0, 2, 2]]))
    writer.add_figure("figure", Figure((1, 1), facecolor="red"), close=False)
    writer.add_audio("sound", torch.linspace(-1, 1, 9)[None], 1, sample_rate=8000)
    writer.add_histogram("spread", torch.arange(10.0), 1)
    writer.add_pr_curve("curve", torch.tensor([0, 1]), torch.tensor([0.2, 0.8]))
    writer.add_mesh("mesh", torch.ones(1, 3, 3))
    writer.add_graph(torch.nn.Linear(2, 1), torch.ones(2))
    writer.add_embedding(torch.eye(2), ["a", "b"])
    writer.add_hparams({"lr": 0.1, "name": "a"}, {"best": 0.5}, run_name="trial", global_step=2)
    writer.close()
    writer.add_scalar("after close", 1, 5)
    writer.close()


def loaded(folder):
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    with board(folder) as main, board(folder / "trial") as trial:
        exact = {
            "runs": sorted(main.runs()),
            "scalars": [
                board_scalars(folder / run, loader)
                for run in (".", "both_x_train", "both_x_val", "trial")
                for loader in LOADERS[: 1 + (run == ".")]
            ],
            "texts": main.texts(),
            "hparams": trial.hparams(),
            "tags": {
                kind: sorted(tags) if isinstance(tags, list) else tags for kind, tags in events.Tags().items()
            },
            "times": [point.wall_time for point in events.Scalars("a/loss")],
            "histogram": [
                getattr(events.Histograms("spread")[0].histogram_value, key)
                for key in ("min", "max", "num", "sum", "sum_squares")
            ],
            "embedding": (folder / "00000" / "default" / "tensors.tsv").read_text(),
        }
        close = {
            tag: np.asarray(PIL.Image.open(io.BytesIO(found[0][1])).convert("RGB"), int)
            for tag, found in main.images().items()
        }
    with wave.open(io.BytesIO(events.Audio("sound")[0].encoded_audio_string)) as sound:
        close["sound"] = np.frombuffer(sound.readframes(99), np.int16).astype(int)
    return exact, close


def test_tensorboard_loads_the_same(tmp_path):
    for name, kind in WRITERS.items():
        make_calls(kind(tmp_path / name, filename_suffix=".mine"))
        assert all(path.name.endswith(".mine") for path in (tmp_path / name).glob("*tfevents*"))
    (exact, close), (our_exact, our_close) = (loaded(tmp_path / name) for name in WRITERS)
    assert (our_exact, our_close.keys()) == (exact, close.keys())
    for name, expected in close.items():
        np.testing.assert_allclose(our_close[name], expected, atol=1)  # torch truncates where busylog rounds.


@pytest.mark.parametrize("folder", ["~/tb", "~draft", "运行 [1]?#%41"])
def test_the_folder_is_found_once(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(folder) as writer:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        writer.add_scalars("both", {"a": 1, "b/../../c": 2})
        writer.add_hparams({"lr": 1}, {"best": 1}, run_name="trial")
    found = {
        str(path.parent.relative_to(tmp_path / folder.removeprefix("~/")))
        for path in tmp_path.rglob("*tfevents*")
    }
    assert found == {".", "both_a", "both_b/__/__/c", "trial"}


@pytest.mark.parametrize("loader", LOADERS)
def test_purge_step_does_the_same(tmp_path, loader):
    for name, kind in WRITERS.items():
        for purge_step, steps in ((None, range(9)), (6, range(6, 8)), (3, range(3, 5))):
            with kind(tmp_path / name, purge_step=purge_step) as writer:
                for step in steps:
                    writer.add_scalar("loss", purge_step or 0, step)
            # torch's names from within one second sort by a counter, in which 10 comes before 9.
            for path in (tmp_path / "theirs").glob("events.out.tfevents.*"):
                path.rename(path.with_name(f"tfevents.{9 - (purge_step or 9)}"))
    assert board_scalars(tmp_path / "ours", loader) == board_scalars(tmp_path / "theirs", loader)


def test_the_common_methods_do_not_wait_for_a_device(run_dir, device):
    device.paused = True
    with SummaryWriter(run_dir) as writer:
        writer.add_scalar("loss", on_device(1.0))
        writer.add_scalars("both", {"a": on_device(1.0)})
        writer.add_images("grid", on_device(torch.ones(3, 3, 4, 4)))
        writer.add_video("clips", on_device(torch.ones(3, 2, 3, 4, 6)))
        writer.add_audio("sound", on_device(torch.ones(1, 8)))
        writer.add_histogram("spread", on_device(torch.ones(8)))
        writer.add_hparams({"lr": 1}, {"best": on_device(1.0)})
        device.resume()
    with board(run_dir) as shown, PIL.Image.open(io.BytesIO(shown.images()["clips"][0][1])) as gif:
        assert (shown.scalars(), gif.size) == ({"loss": [(0, 1)]}, (24, 4))


def test_writers_on_every_rank_share_a_folder(run_dir):
    source = """
        from busylog.integrations.summary_writer import SummaryWriter
        for name, writer in [(name, SummaryWriter(run_dir)) for name in "ab"]:
            writer.add_scalar(name + os.environ["RANK"], 1, 0)
    """
    first, second = (scripts.started(source, run_dir, env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01")
    with first as one, second as other:
        assert "busylog" not in scripts.finished(one).stderr + scripts.finished(other).stderr
    for loader in LOADERS:
        assert sorted(board_scalars(run_dir, loader)) == ["a0", "a1", "b0", "b1"]


def test_syncing_a_crashed_writer_keeps_the_earlier_ones_points(run_dir):
    source = """
        from busylog.integrations.summary_writer import SummaryWriter
        for steps in (range(5), range(5, 8)):
            writer = SummaryWriter(run_dir)  # The first is closed, and its journal goes on.
            wait_until(lambda: len(busylog.runtime.endings.sessions) == 1)
            for step in steps: writer.add_scalar("loss", step / 2, step)
        wait_until(lambda: len(read(writer.bus.run_dir).scalars("loss")) == 8)
        os._exit(0)
    """
    scripts.run(source, run_dir)
    scripts.command("sync", run_dir / ".busylog" / "writer", "--to", "tensorboard", "-o", f"dir={run_dir}")
    for loader in LOADERS:
        assert board_scalars(run_dir, loader) == {"loss": scripts.points(range(8))}
