"""The demo's training script: a small convolutional network on scikit-learn's 8x8 digits.

The digits are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from busylog import Bus, HParams, Metrics, Table, Text, Video
from busylog.subscribers import Console, Csv, TensorBoard, WandB

_HELD_OUT = 360
_SHOWN_ROWS, _SHOWN_COLUMNS, _ZOOM = 6, 10, 4


@dataclass
class Config:
    epochs: int
    batch_size: int = 32
    lr: float = 3e-3
    channels: int = 32
    seed: int = 0


def train(run_dir: Path, epochs: int) -> tuple[Bus, str]:
    """Returns the closed bus, and a summary of the training and of what logging cost it."""
    config = Config(epochs)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(config.seed)
    torch.set_num_threads(1)  # The model is too small to share out.
    images, labels = _digits(device)
    held_images, held_labels = images[:_HELD_OUT], labels[:_HELD_OUT]
    starts = range(_HELD_OUT, len(labels), config.batch_size)
    batches = [(images[at : at + config.batch_size], labels[at : at + config.batch_size]) for at in starts]
    model = _model(config.channels).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, config.lr, total_steps=epochs * len(batches))

    subscribers = [TensorBoard(), WandB(project="busylog-demo", mode="offline"), Csv(), Console(every=1)]
    frames, step_times, logging_times, step = [], [], [], 0
    with Bus(run_dir, subscribers, if_exists="new") as bus:
        bus.emit(HParams(config))
        watcher = bus.watch(model, optimizer, every=20)
        began = perf_counter()
        for epoch in range(epochs):
            for batch, targets in bus.timed(batches, "time/data"):
                before = perf_counter()
                with bus.timer("time/step", step, rates={"train/images_per_s": len(batch)}):
                    step_began = perf_counter()
                    loss = nn.functional.cross_entropy(model(batch), targets)
                    optimizer.zero_grad()
                    torch.autograd.backward(loss)
                    optimizer.step()
                    schedule.step()
                    step_times.append(perf_counter() - step_began)
                bus.emit(Metrics({"loss": loss, "lr": schedule.get_last_lr()[0]}, step, prefix="train"))
                watcher.emit(step)
                logging_times.append(perf_counter() - before - step_times[-1])
                if step < 200 and step % 5 == 0:  # Most of the learning is over by then.
                    frames.append(_picture(model, held_images, held_labels))
                step += 1
            with torch.no_grad():
                logits = model(held_images)
            accuracy = (logits.argmax(1) == held_labels).float().mean()
            bus.emit(_mistakes(logits, held_labels, epoch))
            held_loss = nn.functional.cross_entropy(logits, held_labels)
            bus.emit(Metrics({"loss": held_loss, "accuracy": accuracy}, epoch, axis="epoch", prefix="val"))
        seconds = perf_counter() - began
        bus.emit(Video("learning", frames, fps=6))
        bus.emit(Text("confusion", _confusion(logits.argmax(1), held_labels)))
        bus.emit(HParams({"device": device}, name="system", metrics={"accuracy": accuracy}))
    return bus, (
        f"Trained for {step:,} steps on {device} in {seconds:.1f} s, "
        f"to {accuracy.item():.1%} on held-out digits.\n"
        f"Logging {bus.stats().emitted:,} events cost the loop {median(logging_times) * 1e6:.0f} µs a step, "
        f"beside {median(step_times) * 1e6:,.0f} µs of training (medians)."
    )


def _digits(device: torch.device) -> tuple[Tensor, Tensor]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    return images[order].to(device), torch.tensor(labels)[order].to(device)


def _model(channels: int) -> nn.Module:
    layers = {
        "conv1": nn.Conv2d(1, channels, 3, padding=1),
        "relu1": nn.ReLU(),
        "conv2": nn.Conv2d(channels, channels, 3, padding=1, stride=2),
        "relu2": nn.ReLU(),
        "flatten": nn.Flatten(),
        "head": nn.Linear(channels * 16, 10),
    }
    return nn.Sequential(OrderedDict(layers))


@torch.no_grad()
def _picture(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Held-out digits, from red to green as the model grows sure of the right answer."""
    images, labels = images[: _SHOWN_ROWS * _SHOWN_COLUMNS], labels[: _SHOWN_ROWS * _SHOWN_COLUMNS]
    sure = model(images).softmax(1).gather(1, labels[:, None])
    tint = torch.cat([1 - 0.8 * sure, 0.2 + 0.8 * sure, torch.full_like(sure, 0.25)], 1)
    tiles = nn.functional.pad(images * tint[:, :, None, None], (1, 1, 1, 1))
    grid = tiles.view(_SHOWN_ROWS, _SHOWN_COLUMNS, 3, 10, 10).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    enlarged: Tensor = nn.functional.interpolate(grid[None], scale_factor=_ZOOM)[0]
    return enlarged


def _mistakes(logits: Tensor, labels: Tensor, epoch: int) -> Table:
    """The held-out digits that the model gets most wrong."""
    sure, worst = logits.softmax(1).gather(1, labels[:, None])[:, 0].topk(5, largest=False)
    columns = {"sample": worst, "digit": labels[worst], "guess": logits.argmax(1)[worst], "p(digit)": sure}
    return Table("val/mistakes", columns, epoch, axis="epoch", append=True)


def _confusion(guesses: Tensor, labels: Tensor) -> str:
    counts = torch.bincount(labels * 10 + guesses, minlength=100).view(10, 10).tolist()
    rows = [
        f"{digit:>5}" + "".join(f"{count or '.':>4}" for count in row) for digit, row in enumerate(counts)
    ]
    heading = "digit" + "".join(f"{digit:>4}" for digit in range(10))
    return "\n".join(["Held-out digits, by the model's guess", heading, *rows])
