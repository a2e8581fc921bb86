"""A trainer, and a separate job that scores its checkpoints in the same run.

Start them in either order, on any machines that share the folder:

    python examples/evaluator.py train runs/scored
    python examples/evaluator.py evaluate runs/scored
"""

import sys
import time
from pathlib import Path

import torch

import busylog
from busylog import Bus, Metrics

STEPS, SAVE_EVERY = 300, 100


def loss_of(model: torch.nn.Module, count: int) -> torch.Tensor:
    inputs = torch.randn(count, 8)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def checkpoints(run_dir: Path) -> list[Path]:
    return sorted(run_dir.glob("step-*.pt"))


def train(run_dir: Path) -> None:
    model, start = torch.nn.Linear(8, 1), 0
    with Bus(run_dir) as bus:
        if saved := checkpoints(run_dir):
            checkpoint = torch.load(saved[-1])
            model.load_state_dict(checkpoint["model"])
            bus.load_state_dict(checkpoint["bus"])  # The evaluator's scores up to this step stay.
            start = checkpoint["step"] + 1
        for step in range(start, STEPS):
            model.zero_grad()
            (loss := loss_of(model, 32)).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.005 * parameter.grad
            bus.emit(Metrics({"train/loss": loss}, step))
            if (step + 1) % SAVE_EVERY == 0:
                checkpoint = {"model": model.state_dict(), "step": step, "bus": bus.state_dict()}
                bus.flush(subscribers=False)
                torch.save(checkpoint, run_dir / "saving")
                (run_dir / "saving").rename(run_dir / f"step-{step:06}.pt")


def evaluate(run_dir: Path) -> None:
    while not checkpoints(run_dir):
        time.sleep(0.2)
    model, run = torch.nn.Linear(8, 1), busylog.read(run_dir)
    scored = {step for step, _ in run.scalars("eval/error")}  # So this job can be restarted too.
    with Bus.attach(run_dir, name="eval") as bus:
        while True:
            has_finished = run.status == "finished"
            for path in checkpoints(run_dir):
                if (step := int(path.stem.removeprefix("step-"))) not in scored:
                    model.load_state_dict(torch.load(path)["model"])
                    bus.emit(Metrics({"eval/error": loss_of(model, 1000)}, step))
                    scored.add(step)
            if has_finished:
                return
            time.sleep(0.2)


if __name__ == "__main__":
    {"train": train, "evaluate": evaluate}[sys.argv[1]](Path(sys.argv[2]))
