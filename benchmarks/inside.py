"""Time added to a small transformer's step by statistics of each layer."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import loggers
import numpy as np
import torch
from method import Estimate, Table, in_rounds
from torch import nn

import busylog

OURS, THEIRS = "busylog, a measured step", 'wandb.watch(log="all"), a measured step'
SPARSE = "busylog, every=100"


class Training:
    """Watches nothing."""

    def __init__(self, folder: Path, sizes: tuple[int, ...], device: str) -> None:
        width, depth, batch, length = sizes
        torch.manual_seed(0)
        layers = (
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(depth)
        )
        self.model, self.steps = nn.Sequential(*layers).to(device), 0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-6)
        self.inputs, self.logger = torch.randn(batch, length, width).to(device), loggers.Logger(folder)

    def seconds_a_step(self, count: int) -> float:
        """With the logger's drain, so that no cost is hidden by putting it off."""
        start = perf_counter()
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(self.inputs).square().mean().backward()
            self.optimizer.step()
            self.log()
            self.steps += 1
        self.logger.drain()
        if self.inputs.is_cuda:
            torch.cuda.synchronize()
        return (perf_counter() - start) / count

    def log(self) -> None:
        pass

    def is_whole(self) -> bool:
        return True


class Watched(Training):
    def __init__(self, folder: Path, *setting: object, every: int, recorder: int = 0) -> None:
        super().__init__(folder, *setting)
        self.logger, self.every = loggers.Busylog(folder), every
        self.watcher = self.logger.bus.watch(self.model, self.optimizer, every=every, recorder=recorder)

    def log(self) -> None:
        self.watcher.emit(self.steps)

    def is_whole(self) -> bool:
        points = busylog.read(self.logger.folder).scalars("output_grad_rms/0.norm1")
        return [step for step, _ in points] == list(range(0, self.steps, self.every))


class WatchedByWandb(Training):
    def __init__(self, folder: Path, *setting: object) -> None:
        super().__init__(folder, *setting)
        self.logger = loggers.Wandb(folder)
        self.logger._run.watch(self.model, log="all", log_freq=1)

    def log(self) -> None:
        self.logger.log({"step": float(self.steps)}, self.steps)

    def is_whole(self) -> bool:
        return self.logger.is_whole(self.steps, 1)


class ByHand(Training):
    """What people write themselves, into a `SummaryWriter`. It has no update ratios."""

    def __init__(self, folder: Path, *setting: object) -> None:
        super().__init__(folder, *setting)
        self.logger, self.values = loggers.Writer(folder), {}
        for path, module in self.model.named_modules():
            if isinstance(module, nn.MultiheadAttention) or not [*module.children()]:
                module.register_forward_hook(partial(self._note, path))

    def _note(self, path: str, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        output = output[0] if isinstance(output, tuple) else output
        output.register_hook(partial(self._note_rms, f"output_grad_rms/{path}"))
        self._note_rms(f"output_rms/{path}", output := output.detach())
        self.values[f"output_mean/{path}"] = output.mean().item()
        self.values[f"output_max/{path}"] = output.abs().max().item()

    def _note_rms(self, name: str, tensor: torch.Tensor) -> None:
        self.values[name] = tensor.square().mean().sqrt().item()

    def log(self) -> None:
        for name, parameter in self.model.named_parameters():
            self.values[f"weight_norm/{name}"] = parameter.detach().norm().item()
            self.values[f"grad_norm/{name}"] = parameter.grad.norm().item()
        self.logger.log(self.values, self.steps)

    def is_whole(self) -> bool:
        return self.logger.is_whole(self.steps, len(self.values))


CONTENDERS: dict[str, Callable[..., Training]] = {
    "nothing": Training,
    "nothing, again": Training,
    SPARSE: partial(Watched, every=100),
    "busylog, every=100, recorder=50": partial(Watched, every=100, recorder=50),
    OURS: partial(Watched, every=1),
    "A loop of .item() calls, a measured step": ByHand,
    THEIRS: WatchedByWandb,
}


def time_added(sizes: tuple[int, ...], scale: float, device: str = "cpu") -> Table:
    """A round is 100 steps of each. They take turns of ten steps, so that the machine's drift hits all alike."""
    rounds, turns, count = max(int(10 * scale), 1), *((10, 10) if scale >= 0.1 else (1, 1))
    with tempfile.TemporaryDirectory() as root:
        trainings = {
            name: make(Path(root, str(number)), sizes, device)
            for number, (name, make) in enumerate(CONTENDERS.items())
        }
        found = in_rounds(
            [*trainings], 1 + rounds * turns, lambda name: trainings[name].seconds_a_step(count)
        )
        for name, training in trainings.items():
            training.logger.close()
            if not training.is_whole():
                raise RuntimeError(f"{name} lost part of what it was given")
    seconds = {name: np.reshape(each[1:], (rounds, turns)).mean(1) for name, each in found.items()}
    baseline = seconds.pop("nothing")
    title = f"Statistics of each layer, on a transformer's step of {np.median(baseline) * 1000:.1f} ms"
    table = Table(title, ["", "% added", "÷ what wandb adds"])
    for name, each in seconds.items():
        share = Estimate.of((each - baseline) / (seconds[THEIRS] - baseline))
        table.data[name] = added, _ = Estimate.of(100 * (each / baseline - 1)), share
        table.rows.append([name, added.text("+.1f"), share.text(".2f")])
    return table


def on_the_cpu(scale: float) -> list[Table]:
    """The second model is so narrow that its time goes in Python and in dispatch, as it may on a GPU."""
    torch.set_num_threads(1)
    return [time_added(sizes, scale) for sizes in ((128, 4, 8, 64), (16, 4, 2, 8))]
