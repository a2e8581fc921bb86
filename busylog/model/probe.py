"""Holds all the hooks in one model, and gathers their measurements for the copy to the host."""

from collections.abc import Iterable
from functools import wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from busylog._base.warner import Warner
from busylog.capture.arrays import Array
from busylog.errors import EventError
from busylog.model import paths, torch_internals
from busylog.model.optimizers import optimizers_in
from busylog.model.outputs import Outputs
from busylog.model.parameters import Parameters, factors
from busylog.model.readings import Readings
from busylog.model.stages import marks_of_the_stage, mesh_of, replicas_of
from busylog.model.tensors import Switch, uncompiled

_captured: list[object] = []
"""Tensors that a CUDA graph may write to for as long as it lives, and that must never be freed."""
_resting_on_a_gpu: WeakSet["Probe"] = WeakSet()


class Probe:
    def __init__(
        self, model: Any, optimizer: Any, modules: str | Iterable[str] | None, warn: Warner, has_peers: bool
    ) -> None:
        torch_internals.check()
        if not isinstance(model, nn.Module):
            raise EventError(f"watch takes a torch.nn.Module, not {type(model).__name__}")
        optimizers, homes = optimizers_in(optimizer), paths.parameters_of(model)
        watched, self.layers = paths.layers_of(model, modules, warn)
        self.parameters = tuple(homes)
        self._switch = switch = Switch(_place_of([getattr(*home) for home in homes.values()]))
        switch.trusts_versions = modules is None  # Else a custom kernel may run unseen.
        self._outputs = Outputs(paths.unwrapped(model), watched, self.layers, switch, warn)
        self._parameters = Parameters([*homes.values()], optimizers, switch, self._outputs.note_mode, warn)
        self._has_optimizer, self._has_peers = bool(optimizers), has_peers
        self._replicas = replicas_of(model)
        self._factors: list[tuple[int, float]] = []
        try:
            self._outputs.hook()
            self._parameters.hook()
        except BaseException:
            self.remove()
            raise
        if watched:  # Code that was compiled with no hooks never looks for new ones.
            torch_internals.forget_compiled_code()

    @property
    def is_on(self) -> bool:
        return self._switch.is_on

    def refuse_if_capturing(self) -> None:
        if self._switch.is_capturing():
            raise EventError("a watcher's emit can't be captured in a CUDA graph: call it after each replay")

    @uncompiled
    def read(self, is_finished: bool) -> Readings:
        """Returns the step's readings. The caller must still queue the copy of their table to the host."""
        self.refuse_if_capturing()
        parameters, is_full = self._parameters, self._switch.is_full
        stepped = parameters.finish_step()
        forward, back = self._outputs.forward.read(), self._outputs.back.read()
        parts = [parameters.step, parameters.norms.view(-1), *forward[0], *back[0]]
        if is_full:
            self._factors = [factors(each) for each in parameters.all]
        mesh = None
        if is_full and self._has_peers:
            marks = [] if self._replicas else marks_of_the_stage(parameters.all)
            parts += [each.to(parameters.step) for each in marks]
            mesh = self._replicas or ([] if marks else mesh_of(parameters.all))
        table = Array("a watcher's table", torch.cat(parts))
        return Readings(table, (forward[1], back[1]), self._factors, mesh, stepped, is_full, is_finished)

    def begin_step(self, is_measured: bool, is_full: bool) -> None:
        switch = self._switch
        was_on, switch.is_on, switch.is_full = switch.is_on, is_measured, is_full
        if not self._has_optimizer:
            self._outputs.note_mode()
        if is_measured:
            self._prepare()
        elif was_on and not switch.may_have_folds:
            self._rest()

    def _rest(self) -> None:
        """torch calls a module more slowly if it has any hook."""
        self._outputs.unhook()
        if self._switch.may_capture:
            _hear_of_captures()
            _resting_on_a_gpu.add(self)

    def _wake(self) -> None:
        _resting_on_a_gpu.discard(self)
        if not self._outputs.is_hooked:
            self._outputs.hook()
            if self._switch.may_have_folds:  # It has been compiled meanwhile, with no hooks.
                torch_internals.forget_compiled_code()

    def wake_for_good(self) -> None:
        self._wake()
        self._switch.note_folds()

    @uncompiled
    def _prepare(self) -> None:
        switch, parameters = self._switch, self._parameters
        self._wake()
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
        _resting_on_a_gpu.discard(self)
        self._keep_if_captured()
        self._outputs.unhook()
        self._parameters.remove()

    def _keep_if_captured(self) -> None:
        """Keeps the tensors alive on a GPU, as we can't tell if a graph captured them. They are small."""
        if self._switch.may_capture:
            for folds in (self._outputs.forward, self._outputs.back):
                _captured.extend([folds.rows, folds.clock])
            _captured.extend(each for each in vars(self._parameters).values() if torch.is_tensor(each))


def _hear_of_captures() -> None:
    """A graph that was captured with no hooks would never be measured, and torch has no hook for this."""
    graph: Any = torch.cuda.CUDAGraph
    if hasattr(original := graph.capture_begin, "wakes_watchers"):
        return

    @wraps(original)
    def capture_begin(*arguments: Any, **options: Any) -> Any:
        for probe in list(_resting_on_a_gpu):
            probe.wake_for_good()
        return original(*arguments, **options)

    vars(capture_begin)["wakes_watchers"] = True
    graph.capture_begin = capture_begin


def _place_of(parameters: list[torch.Tensor]) -> torch.device:
    places = (each.device for each in parameters if not (each.is_cpu or each.is_meta))
    return next(places, torch.device("cpu"))
