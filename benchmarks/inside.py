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
SPARSE, RECORDER = "busylog, every=100", "busylog, every=100, recorder=50"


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

    def seconds_a_step(self, count: int, drains: bool = True) -> float:
        start = perf_counter()
        for _ in range(count):
            self.optimizer.zero_grad()
            self.model(self.inputs).square().mean().backward()
            self.optimizer.step()
            self.log()
            self.steps += 1
        if drains:  # So that no cost is hidden by putting it off.
            self.logger.drain()
        if self.inputs.is_cuda:
            torch.cuda.synchronize()
        return (perf_counter() - start) / count

    def log(self) -> None:
        pass

    def is_whole(self) -> bool:
        return True


class Idle(Training):
    """An open bus, which is flushed as the others are."""

    def __init__(self, folder: Path, *setting: object) -> None:
        super().__init__(folder, *setting)
        self.logger = loggers.Busylog(folder)


class Watched(Training):
    def __init__(self, folder: Path, *setting: object, every: int, recorder: int = 0) -> None:
        super().__init__(folder, *setting)
        self.logger, self.every = loggers.Busylog(folder), every
        self.watcher = self.logger.bus.watch(self.model, self.optimizer, every=every, recorder=recorder)

    def log(self) -> None:
        self.watcher.emit(self.steps)

    def is_whole(self) -> bool:
        points = busylog.read(self.logger.folder).scalars("output_rms/0.norm1")
        return [step for step, _ in points] == list(range(0, self.steps, self.every))


class WatchedByWandb(Training):
    def __init__(self, folder: Path, *setting: object) -> None:
        super().__init__(folder, *setting)
        self.logger = loggers.Wandb(folder, "finish_previous")  # Its hooks log to the global run.
        self.logger._run.watch(self.model, log="all", log_freq=1)

    def log(self) -> None:
        self.logger.log({"step": float(self.steps)}, self.steps)

    def is_whole(self) -> bool:
        return self.logger.is_whole(self.steps, 1)


class Floor(Training):
    """One norm of each leaf's output, each weight, and their gradients. Nothing is kept or logged."""

    def __init__(self, folder: Path, *setting: object) -> None:
        super().__init__(folder, *setting)
        for module in self.model.modules():
            if isinstance(module, nn.MultiheadAttention) or not [*module.children()]:
                module.register_forward_hook(self._read)

    def _read(self, module: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        if (output := output[0] if isinstance(output, tuple) else output) is not inputs[0]:
            torch.linalg.vector_norm(output.detach())
            output.register_hook(lambda gradient: [None, torch.linalg.vector_norm(gradient)][0])

    def log(self) -> None:
        weights = [each for group in self.optimizer.param_groups for each in group["params"]]
        nn.utils.get_total_norm([*weights, *(each.grad for each in weights)], foreach=True)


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


def _sparsely(trainings: dict[str, Training], scale: float) -> dict[str, np.ndarray]:
    """Rounds of 100 steps. Contenders take turns at each step, as this effect is smaller than the drift."""
    rounds, steps = max(int(10 * scale), 1), 100 if scale >= 0.1 else 1
    for each in trainings.values():
        each.seconds_a_step(1)

    def one_step(name: str) -> float:
        return trainings[name].seconds_a_step(1, drains=trainings[name].steps % 100 == 0)

    found = in_rounds([*trainings], rounds * steps, one_step)
    return {name: np.reshape(each, (rounds, steps)).mean(1) for name, each in found.items()}


def _densely(trainings: dict[str, Training], scale: float) -> dict[str, np.ndarray]:
    steps = 10 if scale >= 0.1 else 1
    found = in_rounds(
        [*trainings], max(int(40 * scale), 1) + 1, lambda name: trainings[name].seconds_a_step(steps)
    )
    return {name: np.array(each[1:]) for name, each in found.items()}


SPARSE_CONTENDERS: dict[str, Callable[..., Training]] = {
    "nothing, again": Training,
    "busylog, with no watcher": Idle,
    SPARSE: partial(Watched, every=100),
}
DENSE_CONTENDERS: dict[str, Callable[..., Training]] = {
    "One read of each tensor": Floor,
    RECORDER: partial(Watched, every=100, recorder=50),
    OURS: partial(Watched, every=1),
    "A loop of .item() calls, a measured step": ByHand,
    THEIRS: WatchedByWandb,
}


def time_added(sizes: tuple[int, ...], scale: float, device: str = "cpu") -> Table:
    added = {}
    for contenders, run in ((SPARSE_CONTENDERS, _sparsely), (DENSE_CONTENDERS, _densely)):
        with tempfile.TemporaryDirectory() as root:
            makers = enumerate(({"nothing": Training} | contenders).items())
            trainings = {
                name: make(Path(root, str(number)), sizes, device) for number, (name, make) in makers
            }
            seconds = run(trainings, scale)
            for name, training in trainings.items():
                training.logger.close()
                if not training.is_whole():
                    raise RuntimeError(f"{name} lost part of what it was given")
        added |= {name: 100 * (seconds[name] / seconds["nothing"] - 1) for name in contenders}
    title = (
        f"Statistics of each layer, on a transformer's step of {np.median(seconds['nothing']) * 1000:.1f} ms"
    )
    table = Table(title, ["", "% added", "÷ what wandb adds"])
    for name, each in added.items():
        shares = [Estimate.of(each / added[THEIRS])] if name in DENSE_CONTENDERS else []
        table.data[name] = percent, *_ = Estimate.of(each), *shares
        table.rows.append([name, percent.text("+.1f"), "".join(share.text(".2f") for share in shares)])
    return table


def compiled(sizes: tuple[int, ...], scale: float) -> Table:
    with tempfile.TemporaryDirectory() as root:
        trainings = {
            "nothing": Training(Path(root, "0"), sizes, "cpu"),
            RECORDER: Watched(Path(root, "1"), sizes, "cpu", every=100, recorder=50),
        }
        for each in trainings.values():
            # Else both would share a graph, as the compiler doesn't look for hooks once it has seen none.
            each.model = torch.compile(_in_a_frame_of_its_own(each.model), fullgraph=True)
            each.seconds_a_step(3)
        seconds = _densely(trainings, scale)
        for each in trainings.values():
            each.logger.close()
        if not trainings[RECORDER].is_whole():
            raise RuntimeError("the compiled model was not measured")
    table = Table(
        f"Compiled with inductor, {np.median(seconds['nothing']) * 1000:.1f} ms a step", ["", "% added"]
    )
    table.data[RECORDER] = percent = Estimate.of(100 * (seconds[RECORDER] / seconds["nothing"] - 1))
    table.rows.append([RECORDER, percent.text("+.1f")])
    return table


def _in_a_frame_of_its_own(model: nn.Module) -> Callable[..., torch.Tensor]:
    def call(inputs: torch.Tensor) -> torch.Tensor:
        return model(inputs)

    call.__code__ = call.__code__.replace()
    return call


def on_the_cpu(scale: float) -> list[Table]:
    """The second model is so narrow that its time goes in Python and in dispatch, as it may on a GPU."""
    torch.set_num_threads(1)
    models = [(128, 4, 8, 64), (16, 4, 2, 8)] if scale >= 0.1 else [(16, 1, 2, 8)]
    tables = [time_added(sizes, scale) for sizes in models]
    return [*tables, compiled(models[0], scale)] if scale >= 0.1 else tables
