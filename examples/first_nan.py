"""Trains a small GPT in float16 with too high a learning rate, until it overflows.

The alert names the layer and the batch.

Run `python examples/first_nan.py`, and then `tensorboard --logdir runs/first_nan`.
"""

import argparse
import inspect

import torch
from torch import nn

from busylog import Bus, Metrics
from busylog.subscribers import Console, TensorBoard

WIDTH, LENGTH, BATCH = 32, 32, 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.scores = nn.Identity()  # This gives a name to a value inside `forward`.
        self.norm2, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        scores = self.scores(query @ key.mT) / WIDTH**0.5
        is_future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        x = x + self.out(scores.masked_fill(is_future, -torch.inf).softmax(-1) @ value)
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(128, WIDTH), nn.Parameter(torch.randn(LENGTH, WIDTH) / 50)
        self.blocks = nn.Sequential(Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
text = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "ignore")), device=device)
passages = text.unfold(0, LENGTH + 1, 1)
model, scaler = Gpt().to(device), torch.GradScaler(device)
optimizer = torch.optim.Adam(model.parameters())

with Bus("runs/first_nan", [TensorBoard(), Console()], if_exists="new") as bus:
    watcher = bus.watch(model, optimizer, every=20, recorder=50)
    for step in range(1000):
        optimizer.param_groups[0]["lr"] = lr = 2e-3 * 1.03**step  # The mistake: a warm-up that never ends.
        starts = torch.randint(len(passages), (BATCH,), device=device)
        tokens = passages[starts]
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        bus.emit(Metrics({"loss": loss, "lr": lr}, step))
        watcher.emit(step, context={"starts": starts})
        if not (bus.latest("loss") or 0) < torch.inf:
            break
