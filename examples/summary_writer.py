"""A script written for torch's SummaryWriter, with one import changed and W&B added."""

import torch

from busylog.integrations.summary_writer import SummaryWriter
from busylog.subscribers import WandB

with SummaryWriter("runs/writer", subscribers=[WandB(mode="offline")]) as writer:
    weights = torch.randn(100)
    for step in range(20):
        weights *= 0.9
        writer.add_scalar("loss", weights.square().mean(), step)
        writer.add_histogram("weights", weights, step)
