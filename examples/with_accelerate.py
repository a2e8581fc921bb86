"""Accelerate, with a resume: `python examples/with_accelerate.py [CHECKPOINT]`."""

import sys

import torch
from accelerate import Accelerator

from busylog.integrations.accelerate import BusTracker

tracker = BusTracker("runs/accelerate")
accelerator = Accelerator(log_with=tracker)
accelerator.init_trackers("example", config={"lr": 0.1})
accelerator.register_for_checkpointing(tracker)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
if sys.argv[1:]:
    accelerator.load_state(sys.argv[1])

for step in range(5 if sys.argv[1:] else 0, 10):
    loss = model(torch.randn(8, 4, device=accelerator.device)).square().mean()
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    accelerator.log({"loss": loss}, step)  # A tensor, as it is.
    if step == 4:
        accelerator.save_state("runs/accelerate/checkpoint")
accelerator.end_training()
