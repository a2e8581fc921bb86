"""Holds all the hooks in one model, and gathers their measurements for the copy to the host."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from busylog.capture.arrays import Array
from busylog.errors import EventError
from busylog.model import paths, torch_internals
from busylog.model.outputs import Outputs
from busylog.model.parameters import Parameters, factors
from busylog.model.readings import Readings
from busylog.model.tensors import Switch, uncompiled

_captured: list[object] = []
"""Tensors that a CUDA graph may write to for as long as it lives, and that must never be freed."""


class Probe:
    def __init__(
        self, model: Any, optimizer: Any, modules: str | Iterable[str] | None, warn: Callable[[str], None]
    ) -> None:
        torch_internals.check()
        if not isinstance(model, nn.Module):
            raise EventError(f"watch takes a torch.nn.Module, not {type(model).__name__}")
        optimizers, homes = _optimizers_in(optimizer), paths.parameters_of(model)
        watched = paths.modules_of(model, modules)
        self.modules, self.parameters = tuple(watched), tuple(homes)
        self._switch = Switch(_place_of([getattr(*home) for home in homes.values()]))
        self._outputs = Outputs(paths.unwrapped(model), [*watched.values()], self._switch)
        self._parameters = Parameters(
            [*homes.values()], optimizers, self._switch, self._outputs.note_mode, warn
        )
        self._has_optimizer = bool(optimizers)
        if watched:  # Code that was compiled with no hooks never looks for new ones.
            torch_internals.forget_compiled_code()

    @property
    def is_on(self) -> bool:
        return self._switch.is_on

    @uncompiled
    def refuse_if_capturing(self) -> None:
        if self._switch.is_capturing():
            raise EventError("a watcher's emit can't be captured in a CUDA graph: call it after each replay")

    @uncompiled
    def read(self, is_finished: bool) -> Readings:
        """Returns the step's readings. The caller must still queue the copy of their table to the host."""
        self.refuse_if_capturing()
        parameters = self._parameters
        has_stepped = parameters.finish_step()
        forward, back = self._outputs.forward.read(), self._outputs.back.read()
        parts = [parameters.step, parameters.norms.view(-1), *forward[0], *back[0]]
        return Readings(
            Array("a watcher's table", torch.cat(parts)),
            (forward[1], back[1]),
            [factors(each) for each in parameters.all],
            self._has_optimizer,
            has_stepped,
            is_finished,
        )

    @uncompiled
    def begin_step(self, is_measured: bool) -> None:
        switch, parameters = self._switch, self._parameters
        switch.is_on = is_measured
        if not self._has_optimizer:
            self._outputs.note_mode()
        if not is_measured:
            return
        if (place := _place_of(parameters.all)) != switch.place:  # The model has been moved.
            self._keep_if_captured()
            switch.move_to(place)
            self._outputs.allocate()
            parameters.allocate()
        self._outputs.forward.clear()
        self._outputs.back.clear()
        parameters.clear()

    def remove(self) -> None:
        self._switch.is_on = False
        self._keep_if_captured()
        self._outputs.remove()
        self._parameters.remove()

    def _keep_if_captured(self) -> None:
        """Keeps the tensors alive on a GPU, as we can't tell if a graph captured them. They are small."""
        if self._switch.may_capture:
            for folds in (self._outputs.forward, self._outputs.back):
                _captured.extend([folds.rows, folds.clock])
            _captured.extend(each for each in vars(self._parameters).values() if torch.is_tensor(each))


def _place_of(parameters: list[torch.Tensor]) -> torch.device:
    places = (each.device for each in parameters if not (each.is_cpu or each.is_meta))
    return next(places, torch.device("cpu"))


def _optimizers_in(given: Any) -> list[Optimizer]:
    if not isinstance(given, list | tuple):
        given = [] if given is None else [given]
    found = []
    for each in given:
        while isinstance(inner := getattr(each, "optimizer", None), Optimizer):  # Lightning's, Accelerate's.
            each = inner
        if not isinstance(each, Optimizer):
            raise EventError(f"watch takes a torch optimizer or a list of them, not {type(each).__name__}")
        found.append(each)
    return found
