"""A run with the SDK's methods, each of which emits events."""

from __future__ import annotations

import datetime
import glob as globbing
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self

import busylog
from busylog import Alert, Bus, BusylogError, ConfigError, EventError, Metrics
from busylog.integrations.wandb import _files
from busylog.integrations.wandb._counter import COMMITTED, IS_SHARED, OPEN, ROWS, RowCounter, this_process
from busylog.integrations.wandb._files import Artifact
from busylog.integrations.wandb._mappings import SUMMARIES, Config, Summary
from busylog.integrations.wandb._uncovered import RestOfARun, not_covered
from busylog.integrations.wandb._values import NUMBERS, events_of
from busylog.integrations.wandb._watching import hook_parameters
from busylog.subscribers import WandBCall

_FINISH_SECONDS = 600
_LEVELS: dict[str, Any] = {"INFO": "info", "WARN": "warning", "ERROR": "error"}


def checked_description(name: str, value: Any) -> Any:
    """Checks a run's name, notes or tags now, as the SDK would refuse them in the background."""
    if name != "tags":
        if not isinstance(value, str | None):
            raise ConfigError(f"a run's {name} must be text, not {value!r:.60}")
        return value
    tags = tuple(filter(None, value.split(","))) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(tag, str) and 0 < len(tag) <= 64 for tag in tags):
        raise ConfigError(f"each tag must be 1 to 64 characters of text, unlike one of {tags!r:.200}")
    return tags


class _Described:
    """An attribute whose changes go to W&B."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: Run | None, owner: type) -> Any:
        return self if run is None else vars(run)[self._name]

    def __set__(self, run: Run, value: Any) -> None:
        vars(run)[self._name] = value = checked_description(self._name, value)
        run.bus.emit(WandBCall("describe", {self._name: value}))


class Run(RestOfARun):
    """What `init` returns. As a context manager, it finishes at the end of the block.

    Attributes:
        bus: The `Bus` behind it, for timers, trackers, checkpoints and `watch`.
        id: Its id, in W&B and in its folder's name.
        name: As given, or else the id. This, `notes` and `tags` can be set.
        notes: As given.
        tags: As given.
        project: As given, or None. So are `entity`, `group`, `job_type` and `sweep_id`.
        resumed: Whether it continues an earlier run.
        offline: Whether the mode is "offline".
        disabled: Whether the mode is "disabled".
        start_time: When `init` was called, in seconds since the epoch.
    """

    id: str
    name, notes, tags = _Described(), _Described(), _Described()
    project: str | None
    entity: str | None
    resumed: bool
    offline: bool
    disabled: bool

    def __init__(self, bus: Bus, facts: Mapping[str, Any], on_finish: Callable[[Run], None]) -> None:
        vars(self).update(facts, start_time=time.time())
        self.bus, self._config, self._summary = bus, Config(bus), Summary(bus)
        self._counter, self._committed = RowCounter(), 0
        if session := bus._live:
            session.patience = _FINISH_SECONDS
            session.undo_at_close[self] = self.config._log_changes_in_place
        self._is_finished, self._pid, self._on_finish = False, os.getpid(), on_finish
        self._folder = bus.run_dir if bus.enabled else None
        self._saved: list[tuple[str, Path]] = []
        self._hooks: dict[Any, list[Any]] = {}
        self._alerted: dict[str, float] = {}
        self._files = self._folder and self._folder / "files"
        if self._folder:
            _files.staging.append(self._folder)

    @property
    def config(self) -> Config:
        """The run's settings."""
        return self._config

    @property
    def summary(self) -> Summary:
        """The run's results."""
        return self._summary

    @property
    def step(self) -> int:
        """The step that the next `log` adds to."""
        return self._counter.cells[OPEN]

    @property
    def dir(self) -> str:
        """A folder whose files go to W&B, at each `save` and at the end."""
        self._files = self._files or _files.temporary_folder(self)
        self._files.mkdir(exist_ok=True)
        return str(self._files)

    @property
    def url(self) -> str | None:
        """Its page in W&B, or None if it isn't online. The first call may wait for W&B to answer."""
        if self.offline or self.disabled or not (now := self.bus.stats().subscribers.get("WandB")):
            return None
        return now.url or self.bus.flush().subscribers["WandB"].url

    @property
    def path(self) -> str:
        """Its entity, project and id, as `wandb.Api().run` takes them."""
        return "/".join(filter(None, [self.entity, self.project or "uncategorized", self.id]))

    def get_url(self) -> str | None:
        """The same as `url`."""
        return self.url

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """Logs values without waiting for a device, a disk or W&B.

        Args:
            data: By name: numbers, tensors on any device, text, lists, nested dicts and media.
            step: By default the current one. W&B takes no lower one, but the journal keeps it.
            commit: Whether the step is complete, so that the next call goes to the one after. By default it
                is if no `step` is given.
        """
        if self._is_finished:
            raise BusylogError("can't log: the run has finished")
        cells, is_parent = self._counter.cells, self._pid == this_process.pid
        with this_process.lock if is_parent and not cells[IS_SHARED] else self._counter:
            if step is None:
                step, commit = cells[OPEN], commit is None or commit
            elif type(step) is not int:
                step = _whole(step)
            # W&B would ignore a child's earlier row, so that is a guest's point at a step of its own.
            axis = ROWS if is_parent or step >= cells[OPEN] else "step"
            steps = self.bus._producer().steps
            is_following = steps["step"] == steps.get(ROWS, 0)
            try:  # The usual call has only numbers, and needs no sorting.
                if is_logged := self._folder is not None and NUMBERS.issuperset(map(type, data.values())):
                    self.bus.emit(Metrics(data, step, axis=axis))
                    self._summary._curves.update(data)
            except (EventError, AttributeError):  # Such as for a tensor of many values.
                is_logged = False
            if not is_logged:
                self._log_mixed(data, step, axis)
            if is_following and self._folder is not None:  # A script that gives the bus no steps uses these.
                steps["step"] = steps.get(ROWS, 0)
            if step >= cells[OPEN]:
                cells[OPEN] = step + 1 if commit else step
            if commit:
                cells[COMMITTED] = step + 1

    def _log_mixed(self, data: Mapping[str, Any], step: int, axis: str) -> None:
        if self._folder is None:
            self._summary._remember(dict(data))
            return
        event: Any
        for event in events_of(data, step):
            if not isinstance(event, WandBCall):
                event.axis = axis
            self.bus.emit(event)
            self._summary._note(event)

    def _commit(self) -> None:
        if (committed := self._counter.cells[COMMITTED]) != self._committed:
            self._committed = committed
            self.bus.emit(WandBCall("commit", {}, committed - 1))

    def _call_between_rows(self, call: WandBCall) -> None:
        if self._counter.cells[IS_SHARED]:
            self.bus.emit(WandBCall("shared"))
        self.bus.emit(call)

    def define_metric(
        self,
        name: str,
        step_metric: Any = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> SimpleNamespace:
        """Says how W&B charts a metric and sums it up. The other backends keep it on the step axis.

        Args:
            name: A metric's name, which may end in `*`.
            step_metric: The metric to use as its x axis.
            step_sync: Whether a row that lacks `step_metric` gets its last value.
            hidden: Leaves it out of the automatic charts.
            summary: "min", "max", "mean", "first", "last" or "none", or several with commas.
            goal: Has no effect, as in today's SDK.
            overwrite: Replaces an earlier definition, where it would add to it.

        Returns:
            An object that can be another metric's `step_metric`.
        """
        kept = summary.lower().split(",") if summary else []
        if not isinstance(name, str) or not name or "*" in name[:-1]:
            raise EventError(f"define_metric takes a name with at most a * at its end, not {name!r}")
        if not SUMMARIES.issuperset(kept):
            raise EventError(f"a metric's summary must be among {sorted(SUMMARIES)}, not {summary!r}")
        given = {"name": name, "step_metric": getattr(step_metric, "name", step_metric), "summary": summary}
        given |= {"step_sync": step_sync, "hidden": hidden, "overwrite": overwrite}
        self._call_between_rows(
            WandBCall("define_metric", {key: each for key, each in given.items() if each is not None})
        )
        if kept:
            self.summary._reductions[name] = kept
        return SimpleNamespace(**given)

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Logs W&B's histograms of each trained parameter, binned on its device.

        For norms, activations and the place of the first NaN, call `run.bus.watch` instead.

        Args:
            models: A module, or a list of them.
            criterion: Has no effect.
            log: "gradients", "parameters", "all" or None.
            log_freq: They are logged at every so many backward passes.
            idx: The first model's number. From 1 up it goes into the names, as `graph_1`.
            log_graph: True raises `NotCoveredError`.
        """
        if log_graph:
            raise not_covered("log_graph")
        if log not in ("gradients", "parameters", "all", None) or not log_freq >= 1:
            raise EventError(
                'watch takes log="gradients", "parameters", "all" or None, and a log_freq from 1'
            )
        for number, model in enumerate(_listed(models), len(self._hooks) if idx is None else idx):
            self.unwatch(model)
            prefix = f"graph_{number}" if number else ""
            self._hooks[model] = hook_parameters(model, prefix, log, log_freq, self._histogram) if log else []

    def _histogram(self, name: str, values: Any) -> None:
        steps = self.bus._producer().steps
        last_row = steps.get(ROWS, 0)
        # After `load_state_dict`, the script may be about to log rows below the open one again.
        row = min(self.step, last_row + 1) if last_row and not self._counter.cells[IS_SHARED] else self.step
        self.bus.emit(busylog.Histogram(name, values, row, axis=ROWS))
        steps[ROWS] = last_row  # Or the bus's step would stop following `log`.

    def unwatch(self, models: Any = None) -> None:
        """Ends `watch`.

        Args:
            models: A module or a list of them, by default all.
        """
        for model in list(self._hooks) if models is None else _listed(models):
            for hook in self._hooks.pop(model, ()):
                hook.remove()

    def alert(
        self,
        title: str,
        text: str,
        level: Any = None,
        wait_duration: float | datetime.timedelta | None = None,
    ) -> None:
        """Emits an `Alert`, which is also printed, and reaches any `Webhook`.

        Args:
            title: Its headline.
            text: The rest.
            level: "INFO", "WARN" or "ERROR", or the SDK's `AlertLevel`. By default "INFO".
            wait_duration: For this many seconds, by default 60, another with the same title is skipped.
        """
        if (given := getattr(level, "value", level) or "INFO") not in _LEVELS:
            raise EventError(f'an alert\'s level must be "INFO", "WARN" or "ERROR", not {level!r}')
        if isinstance(wait_duration, datetime.timedelta):
            wait_duration = wait_duration.total_seconds()
        if time.monotonic() >= self._alerted.get(title, 0):
            self.bus.emit(Alert(title, text, level=_LEVELS[given]))
            self._alerted[title] = time.monotonic() + (wait_duration or 60)

    def save(
        self,
        glob_str: str | os.PathLike[str],
        base_path: str | os.PathLike[str] | None = None,
        policy: str = "live",
        glob: bool = True,
    ) -> list[str]:
        """Sends files to W&B. Each gets a hard link in `dir`, or a copy if it is on another file system.

        Args:
            glob_str: A file, a folder or a pattern.
            base_path: The files' names in W&B are their paths from here.
            policy: "now" sends the files as they are. "live" and "end" also send later versions and matches.
            glob: If False, `glob_str` is no pattern.

        Returns:
            The paths in `dir`.
        """
        if policy not in ("live", "end", "now"):
            raise EventError(f'policy must be "live", "end" or "now", not {policy!r}')
        pattern, base = _files.checked_pattern(glob_str, base_path)
        pattern = pattern if glob else globbing.escape(pattern)
        if self._folder is None:
            return []
        if policy != "now" and (pattern, base) not in self._saved:
            self._saved.append((pattern, base))
        linked = _files.link_matches(pattern, base, Path(self.dir), is_snapshot=policy == "now")
        if policy != "end":
            self.bus.emit(WandBCall("save"))
        return linked

    def _link_saved(self) -> None:
        for pattern, base in list(self._saved):
            _files.link_matches(pattern, base, Path(self.dir))

    def log_artifact(
        self,
        artifact_or_path: Artifact | str | os.PathLike[str],
        name: str | None = None,
        type: str | None = None,
        aliases: Iterable[str] | None = None,
        tags: Iterable[str] | None = None,
    ) -> Artifact:
        """Sends files to W&B as an artifact. The run's folder keeps a copy until W&B has confirmed it.

        Args:
            artifact_or_path: An `Artifact`, a file or a folder.
            name: For a path, the artifact's name.
            type: For a path, the artifact's type.
            aliases: Names for this version, beside "latest".
            tags: Tags for this version.

        Returns:
            The artifact.
        """
        if isinstance(artifact := artifact_or_path, str | os.PathLike):
            if "://" in os.fspath(path := artifact):
                raise not_covered("an artifact of a URL")
            artifact = Artifact(name or f"run-{self.id}-{Path(path).name}", type or "unspecified")
            artifact.add_dir(path) if os.path.isdir(path) else artifact.add_file(path)
        elif not isinstance(artifact, Artifact):
            raise not_covered("the real SDK's Artifact")
        self._commit()
        self._call_between_rows(artifact._hand_over(self._folder, aliases, tags))
        return artifact

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """Ends the run, and waits up to ten minutes for W&B to take all of it.

        Args:
            exit_code: Any but 0 makes the run "failed".
            quiet: Has no effect.
        """
        if self._end():
            if exit_code:
                self.bus.set_status("failed")
            self.bus.close(_FINISH_SECONDS)

    def _end(self) -> bool:
        """Returns whether the bus is still to be closed."""
        if self._is_finished:
            return False
        self.unwatch()
        if self._folder in _files.staging:
            _files.staging.remove(self._folder)
        self._is_finished = True
        self._on_finish(self)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.finish()
        elif self._end():
            self.bus.__exit__(kind, error, traceback)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": {}}


def _whole(step: Any) -> int:
    if int(step) != step:
        raise EventError(f"a step must be a whole number, not {step!r}")
    return int(step)


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]
