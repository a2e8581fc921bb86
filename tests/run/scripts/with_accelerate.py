import numpy as np
import torch
import wandb
from accelerate import Accelerator

torch.manual_seed(0)
accelerator = Accelerator(log_with="wandb", cpu=True)
accelerator.init_trackers("fast", config={"lr": 0.1}, init_kwargs={"wandb": {"name": "diffusion"}})
model = torch.nn.Linear(3, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for step in range(0, 12, 2):
    accelerator.backward(loss := model(torch.randn(4, 3)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    accelerator.log({"loss": loss.item()}, step=step)
for tracker in accelerator.trackers:
    pictures = [np.full((4, 4, 3), level, np.uint8) for level in (10, 200)]
    tracker.log(
        {"validation": [wandb.Image(each, caption=f"{at}: a cat") for at, each in enumerate(pictures)]}
    )
    tracker.log_table("prompts", columns=["prompt", "score"], data=[["a cat", 0.5]])
accelerator.end_training()
