"""Twelve small runs: two learning rates, two widths and three seeds. It then ranks and plots them.

The figure needs the `plot` extra.
"""

import itertools
import subprocess
import sys

import torch
from torch import nn

from busylog import Bus, HParams, Metrics


def batch(size):
    """Two spirals, to be told apart."""
    turn, labels = torch.rand(size) * 9, torch.randint(2, (size,))
    angle = turn + labels * torch.pi
    return torch.stack([angle.cos(), angle.sin()], 1) * turn[:, None] / 4 + torch.randn(size, 2) / 8, labels


def train(lr, width, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr)
    with Bus(f"runs/sweep/lr{lr}-w{width}-s{seed}", [], if_exists="new") as bus:
        bus.emit(HParams({"optim": {"name": "adam", "lr": lr}, "width": width, "seed": seed}))
        for step in range(401):
            with bus.timer("time/step", step):
                points, labels = batch(64)
                loss = nn.functional.cross_entropy(model(points), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            bus.emit(Metrics({"train/loss": loss}))
            if step % 20 == 0:
                with torch.no_grad():
                    logits = model(HELD_POINTS)
                accuracy = (logits.argmax(1) == HELD_LABELS).float().mean()
                held_loss = nn.functional.cross_entropy(logits, HELD_LABELS)
                bus.emit(Metrics({"loss": held_loss, "accuracy": accuracy}, prefix="val"))


torch.set_num_threads(1)
torch.manual_seed(1234)
HELD_POINTS, HELD_LABELS = batch(1000)
for settings in itertools.product([0.003, 0.03], [16, 64], range(3)):
    train(*settings)

for command in (
    "ls runs/sweep --sort val/loss:min",
    "ls runs/sweep --sort val/loss:min --group-over seed",
    "plot runs/sweep -m val/loss --group-over seed",
    "plot runs/sweep -m val/loss -m val/accuracy --group-over seed -o runs/sweep.pdf",
):
    print(f"\n$ busylog {command}", flush=True)
    subprocess.run([sys.executable, "-m", "busylog", *command.split()], check=True)
