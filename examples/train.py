"""Trains and evaluates from a config: `python examples/train.py epochs=5 optimizer.lr=3e-3`."""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from busylog import Audio, Bus, File, Histogram, HParams, Image, Metrics, Progress, Table, load_config

log = logging.getLogger("train")


@dataclass
class Optimizer:
    lr: float = 1e-3
    weight_decay: float = 0.01


@dataclass
class Model:
    width: int = 64


@dataclass
class Settings:
    epochs: int = 10
    batch_size: int = 32
    optimizer: Optimizer = field(default_factory=Optimizer)
    model: Model = field(default_factory=Model)
    logging: dict = field(default_factory=dict)


path = Path(__file__).with_name("config.yaml")
config = load_config(path, defaults=Settings, overrides=sys.argv[1:], share={"common": ["model"]})
pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images = pixels.float() / 16
batches = list(zip(images[300:].split(config.batch_size), labels[300:].split(config.batch_size), strict=True))
activation = getattr(torch.nn, config.model.common.activation)()
model = torch.nn.Sequential(
    torch.nn.Linear(64, config.model.width), activation, torch.nn.Linear(config.model.width, 10)
)
optimizer = torch.optim.AdamW(model.parameters(), **config.optimizer)

with Bus.from_config(config.logging) as bus:
    bus.capture_logging()
    bus.emit(HParams(config))
    log.info("training on %d batches", len(batches))
    for epoch in range(config.epochs):
        train = bus.tracker("train")
        for count, (batch, targets) in enumerate(batches, 1):
            loss = torch.nn.functional.cross_entropy(model(batch), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            train.update({"loss": loss}, weight=len(batch))
            bus.emit(
                Progress(
                    "train",
                    count,
                    len(batches),
                    epoch=epoch,
                    values={"loss": loss, "lr": config.optimizer.lr},
                )
            )
        train.emit(epoch, axis="epoch", memory=True)

        with torch.no_grad():
            logits = model(images[:300])
        guesses, loss = logits.argmax(1), torch.nn.functional.cross_entropy(logits, labels[:300])
        results = {"loss": loss, "accuracy": (guesses == labels[:300]).float().mean()}
        bus.emit(Metrics({"eval": results}, epoch, axis="epoch"))
        bus.emit(Histogram("weights", model[0].weight, axis="epoch"))

    captions = [f"guessed {guess}" for guess in guesses[:4].tolist()]
    bus.emit(Image("digits", images[:64].view(-1, 1, 8, 8)))
    bus.emit(Image("guesses", images[:4].view(-1, 1, 8, 8), caption=captions))
    bus.emit(Table("first guesses", {"digit": labels[:8], "guess": guesses[:8]}))
    bus.emit(Audio("done", torch.sin(torch.arange(8000) * 2 * torch.pi * 440 / 16000), sample_rate=16000))
    torch.save(model.state_dict(), checkpoint := bus.run_dir / "model.pt")
    bus.emit(File("model", checkpoint, kind="model", aliases=["final"]))
    log.info("saved %s", checkpoint.name)
