"""A W&B sweep, with a busylog run for each trial. Run `wandb login` first.

Run as it is, this makes a sweep and is its agent. Run by `wandb agent`, it is one trial.
"""

import os

from busylog import Bus, HParams, Metrics
from busylog.subscribers import Console, WandB

SWEEP = {
    "method": "random",
    "metric": {"name": "loss", "goal": "minimize"},
    "parameters": {"lr": {"min": 0.01, "max": 0.5}},
}


def train() -> None:
    logger = WandB(config={"lr": 0.1, "steps": 10})
    config = logger.config  # Those defaults, with this trial's values laid over them.
    with Bus(f"runs/sweep/{os.environ['WANDB_RUN_ID']}", [logger, Console()]) as bus:
        bus.emit(HParams(config))
        weight = 1.0
        for step in range(config["steps"]):
            weight -= config["lr"] * 2 * weight
            bus.emit(Metrics({"loss": weight**2}, step))


if __name__ == "__main__":
    if "WANDB_SWEEP_ID" in os.environ:
        train()
    else:
        import wandb

        wandb.agent(wandb.sweep(SWEEP, project="busylog-example"), function=train, count=2)
