"""In the manner of nanoGPT: settings in globals, a row at each evaluation, and no step."""

import math

import torch
import wandb

width, context, iterations, eval_every, peak_lr = 16, 8, 30, 10, 1e-2
settings = {name: globals()[name] for name in ("width", "context", "iterations", "eval_every", "peak_lr")}

torch.manual_seed(0)
text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 20))
model = torch.nn.Sequential(torch.nn.Embedding(128, width), torch.nn.Linear(width, 128))
optimizer = torch.optim.AdamW(model.parameters())


def loss_of_a_batch():
    at = torch.randint(len(text) - context - 1, (4, 1)) + torch.arange(context)
    return torch.nn.functional.cross_entropy(model(text[at]).flatten(0, 1), text[at + 1].flatten())


wandb.init(project="letters", name="tiny gpt", config=settings)
best = math.inf
for iteration in range(iterations + 1):
    optimizer.param_groups[0]["lr"] = lr = peak_lr * (1 + math.cos(math.pi * iteration / iterations)) / 2
    if iteration % eval_every == 0:
        with torch.no_grad():
            losses = {
                part: torch.stack([loss_of_a_batch() for _ in range(3)]).mean() for part in ("train", "val")
            }
        wandb.log({"iter": iteration, "train/loss": losses["train"], "val/loss": losses["val"], "lr": lr})
        if losses["val"] < best:
            wandb.run.summary["best_val_loss"] = best = losses["val"]
    optimizer.zero_grad()
    loss_of_a_batch().backward()
    optimizer.step()

sample = bytes(model(text[:context]).argmax(-1).tolist()).decode()
wandb.log({"sample": sample, "page": wandb.Html(f"<b>{len(sample)} letters</b>")})
wandb.summary.update({"verdict": "it learns", "sizes": [width, context], "converged": False})
wandb.finish()
