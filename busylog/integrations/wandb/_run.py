"""A run with the SDK's methods, each of which emits events."""

from __future__ import annotations

import datetime
import glob as globbing
import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self

import busylog
from busylog import Alert, Bus, BusylogError, ConfigError, EventError, Metrics
from busylog._base.warner import logger
from busylog.integrations.wandb import _files
from busylog.integrations.wandb._copies import copied
from busylog.integrations.wandb._counter import COMMITTED, IS_SHARED, OPEN, ROWS, RowCounter, this_process
from busylog.integrations.wandb._errors import also_the_sdks, as_the_sdks
from busylog.integrations.wandb._labels import SharedLabels
from busylog.integrations.wandb._mappings import SUMMARIES, Config, Summary
from busylog.integrations.wandb._passing import PassesForTheSdks
from busylog.integrations.wandb._rows import Row
from busylog.integrations.wandb._step_metrics import StepMetrics, counter_of
from busylog.integrations.wandb._values import NUMBERS
from busylog.integrations.wandb._watching import Histograms
from busylog.journal.format import FILES_FOLDER
from busylog.subscribers import WandBCall

_FINISH_SECONDS = 600
_SAME_ROW_SECONDS = 2.0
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


class _Fact:
    """What the script has given, or else what W&B has chosen."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: Run | None, owner: type) -> Any:
        if run is None:
            return self
        if (given := vars(run).get(self._name)) is not None or self._name == "notes":
            return given
        return run._answer(self._name) or (run.id if self._name == "name" else None)

    def __set__(self, run: Run, value: Any) -> None:
        if self._name not in ("name", "notes", "tags"):
            raise AttributeError(f"a run's {self._name} can't be changed")
        vars(run)[self._name] = value = checked_description(self._name, value)
        run.bus.emit(WandBCall("describe", {self._name: value}))
        if self._name != "name":
            run._labels.store({self._name: value})


class Run(PassesForTheSdks):
    """What `init` returns. As a context manager, it finishes at the end of the block.

    Its other members, such as `log_artifact`, `use_artifact` and `log_code`, are the SDK's own.

    Attributes:
        bus: The `Bus` behind it, for timers, trackers, checkpoints and `watch`.
        id: Its id, in W&B and in its folder's name.
        name: As given, or as W&B has named it, or else the id. This, `notes` and `tags` can be set.
        notes: As given.
        tags: As given.
        project: As given, or as W&B has chosen it, or else None. So is `entity`.
        url: Its page in W&B, or None if it isn't online. The first use of one of W&B's choices waits for W&B.
        group: As given, or "". So is `job_type`.
        sweep_id: As given, or None.
        resumed: Whether it continues an earlier run.
        offline: Whether the mode is "offline" or "local".
        disabled: Whether the mode is "disabled".
        start_time: When `init` was called, in seconds since the epoch.
    """

    id: str
    name, notes, tags, project, entity, url = (_Fact() for _ in range(6))
    resumed: bool
    offline: bool
    disabled: bool

    _sdks_class = "sdk.wandb_run.Run"

    def __init__(
        self, bus: Bus, facts: Mapping[str, Any], on_finish: Callable[[Run], None], rank: int = 0
    ) -> None:
        """A `rank` above 0 only adds to rank 0's run. Its names have a prefix, and its config is left out."""
        vars(self).update(facts, start_time=time.time())
        self.bus, self._prefix = bus, f"rank{rank}/" if rank else ""
        self._config, self._summary = Config(Bus(None, enabled=False) if rank else bus), Summary(self)
        self._counter, self._committed = RowCounter(), 0
        if session := bus._live:
            session.patience = _FINISH_SECONDS
            session.undo_at_close[self] = self._log_what_is_held
        self._is_finished, self._pid, self._on_finish = False, os.getpid(), on_finish
        self._folder = bus.run_dir if bus.enabled else None
        self._labels = SharedLabels(bus, None if rank else self._folder)
        self._is_online = not (self.offline or self.disabled)
        self._takes_numbers_as_they_are = self._folder is not None and not rank
        self._step_metrics = StepMetrics()
        self._awaiting_a_step: dict[str, Any] = {}
        self._answers: dict[str, Any] = {}
        """What W&B has said of the run. The bus's thread fills it in."""
        self._has_asked = self._syncs_boards = False
        self._boards_root: Path | None = None
        self._boards_row: tuple[object, int, float] = (None, 0, 0.0)
        self._saved: list[tuple[str, Path]] = []
        self._hooks: dict[Any, Histograms] = {}
        self._alerted: dict[str, float] = {}
        self._files = self._folder and self._folder / FILES_FOLDER

    def _answer(self, name: str) -> Any:
        if self._is_online and not (self._answers or self._has_asked) and (session := self.bus._live):
            self._has_asked = True
            session.flush(only="WandB")
        return self._answers.get(name)

    @cached_property
    def _stand_in(self) -> Any:
        from busylog.integrations.wandb._stand_in import StandIn

        return StandIn(self, os.path.basename(getattr(sys.modules["__main__"], "__file__", "script")))

    @property
    def _attach_id(self) -> bytes:
        """Lightning hands this to the processes that it spawns, which give it to `wandb._attach`."""
        return pickle.dumps(self)

    def _check_is_open(self) -> None:
        if self._is_finished:
            raise also_the_sdks(BusylogError)("can't log: the run has finished")

    @property
    def config(self) -> Config:
        """The run's settings."""
        return self._config

    @property
    def config_static(self) -> SimpleNamespace:
        """A copy of those, as attributes."""
        return SimpleNamespace(**self._config)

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
    def path(self) -> str:
        """Its entity, project and id, as `wandb.Api().run` takes them."""
        return "/".join(filter(None, [self.entity, self.project or "uncategorized", self.id]))

    def get_url(self) -> str | None:
        """The same as `url`."""
        return self.url  # type: ignore[no-any-return]

    @property
    def project_url(self) -> str | None:
        """Its project's page in W&B, or None."""
        return self.url.rpartition("/runs/")[0] if self.url else None

    def log(self, data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        """Logs values without waiting for a device, a disk or W&B.

        Args:
            data: By name: numbers, tensors on any device, text, lists, nested dicts and media.
            step: By default the current one. W&B takes no lower one, but the journal keeps it.
            commit: Whether the step is complete, so that the next call goes to the one after. By default it
                is if no `step` is given.
        """
        if self._is_finished:
            self._check_is_open()
        cells, is_parent = self._counter.cells, self._pid == this_process.pid
        with this_process.lock if is_parent and not cells[IS_SHARED] else self._counter:
            if step is None:
                step, commit = cells[OPEN], commit is None or commit
            elif type(step) is not int or step < cells[OPEN]:
                step = self._checked(step)
            # W&B would ignore a child's earlier row, so that is a guest's point at a step of its own.
            axis = ROWS if is_parent or step >= cells[OPEN] else "step"
            steps = self.bus._producer().steps
            is_following = steps["step"] == steps.get(ROWS, 0)
            try:  # The usual call has only numbers, and needs no sorting.
                is_logged = self._takes_numbers_as_they_are and NUMBERS.issuperset(map(type, data.values()))
                if is_logged:
                    self.bus.emit(Metrics(data, step, axis=axis))
                    self._summary._curves.update(data)
                    self._summary._read = None
            except (EventError, AttributeError):  # Such as for a tensor of many values.
                is_logged = False
            if not is_logged:
                self._log_mixed(data, step, axis, commit)
            if is_following and self._folder is not None:  # A script that gives the bus no steps uses these.
                steps["step"] = steps.get(ROWS, 0)
            if step >= cells[OPEN]:
                cells[OPEN] = step + 1 if commit else step
            if commit:
                cells[COMMITTED] = step + 1

    def _checked(self, step: Any) -> int:
        if int(step) != step:
            raise EventError(f"a step must be a whole number, not {step!r}")
        # A synced writer has taken rows too. Some scripts log a first evaluation at -1.
        return max(int(step), self.step if self._syncs_boards else 0)

    def _log_mixed(self, data: Mapping[str, Any], row: int, axis: str, commit: bool | None) -> None:
        if self._folder is None:
            self._summary._remember(dict(data))
            return
        if row != self.step:
            self._log_awaiting()
        if self._awaiting_a_step:
            data, self._awaiting_a_step = {**self._awaiting_a_step, **data}, {}
        if commit is False and row == self.step and self._step_metrics.lacks_its_step(data):
            self._awaiting_a_step = copied(dict(data))  # The call that completes the row may bring it.
            return
        axis = "step" if self._prefix else axis
        Row(self, row, axis).log(data, self._prefix)
        self.bus.set_step(row, axis)

    def _log_awaiting(self) -> None:
        if data := self._awaiting_a_step:
            self._awaiting_a_step = {}
            Row(self, self.step, "step" if self._prefix else ROWS).log(data, self._prefix)

    def _log_what_is_held(self) -> None:
        if self._pid == os.getpid():
            self._log_awaiting()
            self.config.persist()

    def _row_for(self, counter: str, step: int) -> int:
        """For a TensorBoard writer that is synced. As in the SDK, each of its steps is a row."""
        cells, now = self._counter.cells, time.monotonic()
        with self._counter if cells[IS_SHARED] else this_process.lock:
            place, row, since = self._boards_row
            if place != (counter, step) or row != cells[OPEN] - 1 or now - since > _SAME_ROW_SECONDS:
                row = cells[OPEN]
                cells[OPEN] = cells[COMMITTED] = row + 1
                self._step_metrics.steps[counter_of("global_step")] = step
            self._boards_row = ((counter, step), row, now)
            return row

    def _tensorboard_callback(self, logdir: str, save: bool = True, root_logdir: str = "") -> None:
        """The SDK's patch calls this for each writer, whether or not busylog has that one."""
        self._syncs_boards = True
        self._boards_root = Path(os.path.abspath(root_logdir)) if root_logdir else None

    def _commit(self) -> None:
        if (committed := self._counter.cells[COMMITTED]) != self._committed:
            self._committed = committed
            self.bus.emit(WandBCall("commit", {}, committed - 1))

    def _call_between_rows(self, call: WandBCall) -> None:
        if self._counter.cells[IS_SHARED]:
            self.bus.emit(WandBCall("shared"))
        self.bus.emit(call)

    @as_the_sdks()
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
        """Says how a metric is charted and summed up.

        Args:
            name: A metric's name, which may end in `*`.
            step_metric: The metric to use as its x axis, in W&B and in busylog.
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
        self.summary._define(name, kept, overwrite=bool(overwrite))
        if given["step_metric"] and not self._prefix:
            self._step_metrics.define(name, str(given["step_metric"]))
            self._takes_numbers_as_they_are = False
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
            log_graph: Whether W&B also gets the model's layers, after its next forward pass.
        """
        if log not in ("gradients", "parameters", "all", None) or not log_freq >= 1:
            raise EventError(
                'watch takes log="gradients", "parameters", "all" or None, and a log_freq from 1'
            )
        for number, model in enumerate(_listed(models), len(self._hooks) if idx is None else idx):
            self.unwatch(model)
            prefix = f"graph_{number}" if number else ""
            self._hooks[model] = Histograms(model, prefix, log, log_freq, self._histogram)
            if log_graph and self._stand_in and sys.modules["wandb"].run is self:
                self._stand_in._torch.hook_torch(model, criterion, graph_idx=number)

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
            if histograms := self._hooks.pop(model, None):
                histograms.remove()
            for name in vars(model).pop("_wandb_hook_names", ()):  # Those of `log_graph`.
                self._stand_in._torch.unhook(name)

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
        if "://" in (glob_str := os.fsdecode(glob_str)):
            logger.warning("busylog: %s is in cloud storage, so W&B can't save it", glob_str)
            return []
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

    def _catch_up(self) -> None:
        if changed := self._labels.changed():
            vars(self).update(changed)
            self.bus.emit(WandBCall("describe", changed))
        for pattern, base in list(self._saved):
            _files.link_matches(pattern, base, Path(self.dir))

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
        return {name: each for name, each in vars(self).items() if name != "_stand_in"} | {"_hooks": {}}


def _of_the_stand_in(name: str) -> property:
    return property(lambda run: getattr(run._stand_in, name), doc="The SDK's own.")


# A `__getattr__` would cover any name, but slows `log` by a tenth.
for _name in (
    "_add_singleton", "_config_callback", "_label", "_log_artifact", "_public_api", "_settings",
    "_telemetry_callback", "_torch", "display", "finish_artifact", "link_artifact", "link_model",
    "log_artifact", "log_code", "log_model", "mark_preempting", "pin_config_keys", "restore", "settings",
    "status", "sweep_url", "sync_dir", "to_html", "upsert_artifact", "use_artifact", "use_model",
    "write_logs",
):  # fmt: skip
    setattr(Run, _name, _of_the_stand_in(_name))


def _listed(models: Any) -> list[Any]:
    return list(models) if isinstance(models, list | tuple) else [models]
