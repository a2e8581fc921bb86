"""In the manner of timm: argparse, a row of results for each epoch, and checkpoints."""

import argparse
import os
import wave
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import wandb

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--mean", type=float, nargs="+", default=[0.5, 0.5, 0.5])
parser.add_argument("--experiment", default="shapes")
parser.add_argument("--wandb-resume-id", default="")
args = parser.parse_args([])

torch.manual_seed(0)
pictures, labels = torch.randint(256, (8, 3, 6, 6), dtype=torch.uint8), torch.arange(8) % 2
shown = pictures.permute(0, 2, 3, 1).numpy()  # An older SDK needs torchvision for a tensor.
model = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 6), torch.nn.Flatten())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

wandb.init(
    project=args.experiment,
    config=args,
    resume="must" if args.wandb_resume_id else None,
    id=args.wandb_resume_id or None,
)
wandb.config.optimizer = {"name": "sgd", "momentum": 0.9}
wandb.config.update({"optimizer": {"name": "sgd"}, "epochs": 2}, allow_val_change=True)
wandb.config.setdefaults({"epochs": 99, "amp": False})
wandb.watch(model, log="all", log_freq=2)
wandb.define_metric("eval_loss", summary="min")

for epoch in range(wandb.config.epochs):
    for batch in (slice(0, 4), slice(4, 8)):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(pictures[batch] / 255), labels[batch])).backward()
        optimizer.step()
    row = OrderedDict(epoch=epoch, train_loss=loss.item(), eval_loss=1 / (epoch + 1))
    table = wandb.Table(columns=["name", "picture", "label"])
    for at in range(2):
        table.add_data(f"#{at}", wandb.Image(shown[at + epoch], caption=str(at)), labels[at].item())
    wandb.log(
        {
            "first": wandb.Image(shown[epoch], caption="as it is"),
            "some": [
                wandb.Image(each.permute(1, 2, 0).numpy(), caption=f"#{at}")
                for at, each in enumerate(pictures[:2])
            ],
            "only": [wandb.Image(pictures[0, 0].numpy())],
            "counts": wandb.Histogram(np_histogram=np.histogram([1, 2, 2, 9], bins=3)),
            "spread": wandb.Histogram([0.0, 1.5, 4.0], num_bins=4),
            "labels": table,
        },
        commit=False,
    )
    wandb.log(row)
    Path("last.txt").write_text(f"epoch {epoch}")
    wandb.log_artifact("last.txt", name="weights", type="model", aliases=[f"epoch-{epoch}"])

with wave.open("beep.wav", "wb") as sound:
    sound.setparams((1, 2, 8000, 0, "NONE", ""))
    sound.writeframes(bytes(160))
wandb.log({"beep": wandb.Audio("beep.wav", caption="silence")})

Path("output").mkdir()
Path("output/summary.csv").write_text("epoch\n")
wandb.save("output/*.csv")
Path("output/summary.csv").write_text("epoch\n0\n1\n")
Path(os.path.join(wandb.run.dir, "args.txt")).write_text(str(args.epochs))
bundle = wandb.Artifact("bundle", "dataset", description="all of it", metadata={"epochs": 2})
bundle.add_dir("output", name="tables")
bundle.add_file("last.txt", name="final.txt")
wandb.log_artifact(bundle)
wandb.finish(exit_code=1)
