"""Rows for a script that was written for `wandb.log`: each of its steps is the row of that number."""

import io
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog.events import Image, Metrics, Table, Text, WandBCall
from busylog.subscribers.base import Run
from busylog.subscribers.wandb import receipts
from busylog.subscribers.wandb.rows import RESERVED, UNNUMBERED, Rows, Sent, is_in_a_row, to_wandb

_MOST_WAITING = 10_000


class ScriptedRows(Rows):
    """W&B has one open row, and takes nothing for an earlier one.

    Events with steps of their own, such as an evaluator's, can't have rows to themselves, as those would use
    up the script's numbers. So they ride along in the script's rows, and are charted against their own axis.
    """

    def __init__(
        self,
        wandb_run: Any,
        sent: Sent,
        summary: Mapping[str, str],
        on_artifact: Callable[..., None] | None,
        run: Run,
        started_at: float,
    ) -> None:
        super().__init__(wandb_run, sent, summary, run.warn, on_artifact)
        self._folder, self._emit, self._started_at = run.dir, run.emit, started_at
        self._is_numbered = self._next_row != UNNUMBERED
        self._step = self._first_step = self._next_row if self._is_numbered else 0
        self._riders: dict[str, int] = {}
        """The keys that riders have filled in the open row, each with the rider's step."""
        self._done_before: set[tuple[type, float]] = set()
        """Events that came before an error in their batch. The batch comes again, and they are skipped."""
        self._saved: set[tuple[Path, int, int]] = set()
        for arguments in sent.definitions:
            wandb_run.define_metric(**arguments)
        times = set(sent.waiting)
        history = run.history() if times and not sent.folders else ()  # Online, they are sent again anyway.
        self._waiting: deque[Any] = deque(
            each for events in history for each in events if each.wall_time in times and _has_own_steps(each)
        )
        sent.waiting = [each.wall_time for each in self._waiting]

    def log(self, events: Sequence[Any], *, is_thinned: bool = False) -> None:
        done: list[tuple[type, float]] = []
        try:
            for event in events:
                if (key := (type(event), event.wall_time)) in self._done_before:
                    self._done_before.remove(key)
                else:
                    self._take(event)
                done.append(key)
                if is_in_a_row(event) and not is_thinned:
                    self._sent.events += 1
                    if not self._waiting:
                        self.add_landmark(event.wall_time)
        except Exception:
            self._done_before.update(done)
            raise

    def _take(self, event: Any) -> None:
        if is_in_a_row(event):
            self._place(event)
        elif isinstance(event, WandBCall):
            self._call(event)
        else:
            super().log([event])

    def finish(self) -> None:
        self._seat_riders()
        while self._waiting:
            self._move_to(self._step + 1)
        self._save_files()

    def _place(self, event: Any) -> None:
        if isinstance(event, WandBCall) and event.method == "options":
            self._sent.options.update(event.arguments)
        elif isinstance(event, WandBCall) and event.method != "log":
            if event.method == "commit" and event.guest is None and event.step is not None:
                self._move_to(event.step)
                if event.step == self._step:
                    self._run.log({}, step=self._step, commit=True)
                    self._step, self._riders = self._step + 1, {}
        elif isinstance(event, Image) and "table" in self._sent.options.get(event.name, ()):
            table = self._sent.options.setdefault(self._sent.options.pop(event.name)["table"], {})
            table |= {"files": [path.name for path in event.data], "captions": event.caption}
        elif _has_own_steps(event):
            self._wait_for_a_row(event)
        elif event.step >= self._step:
            self._move_to(event.step)
            self._add(self._cells_by_name(event), "script", event.wall_time)
        elif (
            event.wall_time >= self._started_at or event.step >= self._first_step
        ):  # Else W&B has it already.
            advice = (
                "That is expected after a resume from an older checkpoint"
                if event.step < self._first_step or self.was_rewound
                else "To chart a second counter, log it and name it in define_metric(step_metric=...)"
            )
            self._warn(f"W&B ignores steps below its highest one, but the journal has them. {advice}")

    def _move_to(self, step: int) -> None:
        """Riders also take the rows that the script skips."""
        self._seat_riders()
        while self._step < step:
            self._step, self._riders = self._step + 1 if self._waiting else step, {}
            self._seat_riders()

    def _wait_for_a_row(self, event: Any) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(event)
            self._sent.waiting.append(event.wall_time)
            self._seat_riders()
        else:
            self._warn(
                "events of guests, watchers or other axes come faster than the script's rows, which carry "
                "them, so some were left out. The journal has them all"
            )

    def _seat_riders(self) -> None:
        while self._waiting:
            event = self._waiting[0]
            axis_key = f"busylog/{getattr(event, 'axis', 'step')}"
            names = _names_of(event)
            keys = [self._label(name, axis_key) for name in names]
            if self._riders.get(axis_key, event.step) != event.step or not self._riders.keys().isdisjoint(
                keys
            ):
                return
            self._waiting.popleft()
            del self._sent.waiting[0]
            self._add(self._cells_by_name(event), axis_key, event.wall_time, {axis_key: event.step})
            self._riders |= dict.fromkeys([axis_key, *keys], event.step)

    def _label(self, name: str, owner: str) -> str:
        """The script's names stay as they are. A rider's gets a suffix if the name is taken."""
        if (name, owner) not in self._keys:
            suffix = owner.removeprefix("busylog/")
            self._keys[name, owner] = key = self._labels.of(name, suffix, RESERVED - {"_timestamp"})
            if owner != "script":
                self._run.define_metric(key.replace("*", "\u2217"), step_metric=owner, step_sync=False)
        return self._keys[name, owner]

    def _add(
        self, cells: Mapping[str, Any], owner: str, wall_time: float, axis: Mapping[str, int] | None = None
    ) -> None:
        row = {self._label(name, owner): value for name, value in cells.items()}
        self._run.log({"_timestamp": wall_time, **row, **(axis or {})}, step=self._step, commit=False)
        if self._is_numbered:
            self._next_row = self._step + 1

    def _cells_by_name(self, event: Any) -> Mapping[str, Any]:
        import wandb

        if isinstance(event, Metrics | WandBCall):
            return event.values if isinstance(event, Metrics) else event.arguments
        options = self._sent.options.pop(event.name, {})
        if isinstance(event, Table):
            self._put_pictures_in(event.data, options)
        if isinstance(event, Text) and "inject" in options:
            return {event.name: wandb.Html(io.StringIO(event.data), inject=bool(options["inject"]))}
        if isinstance(event, Text):
            return {event.name: event.data}
        cell = to_wandb(event, caption=options.get("caption"))
        is_a_list_of_one = isinstance(event, Image) and options.get("list") and len(event.data) == 1
        return {event.name: [cell] if is_a_list_of_one else cell}

    def _put_pictures_in(self, rows: list[list[Any]], options: Mapping[str, Any]) -> None:
        """They came just before the table, as one `Image`."""
        import wandb

        parts = (options.get(part) or () for part in ("cells", "files", "captions"))
        for (row, column), file, caption in zip(*parts, strict=False):
            if self._folder:  # The name is in the stored state, which must not lead out of the run.
                path = self._folder / "media" / Path(file).name
                rows[row][column] = wandb.Image(str(path), caption=caption or None)

    def _call(self, event: WandBCall) -> None:
        arguments = dict(event.arguments)
        if event.method == "init" and arguments.get("asks") and self._is_numbered:
            self._emit(WandBCall("found", {"step": self._step, "config": dict(self._run.config)}))
        elif event.method == "define_metric":
            self._run.define_metric(**arguments)
            if arguments not in self._sent.definitions:
                self._sent.definitions.append(arguments)
        elif event.method == "summary":
            self._run.summary.update(arguments)
            self._sent.results.update(arguments)
        elif event.method == "describe":
            for name in arguments.keys() & {"name", "notes", "tags"}:
                setattr(self._run, name, arguments[name])
        elif event.method == "save":
            self._save_files()
        elif event.method == "log_artifact":
            self._log_artifact(event.wall_time, **arguments)

    def _save_files(self) -> None:
        """Only what lies in the run's own folder is sent, as the journal may be a stranger's."""
        for path in (folder := self._folder / "files").rglob("*") if self._folder else ():
            with suppress(FileNotFoundError):
                status = path.stat()
                if (
                    path.is_file()
                    and (version := (path, status.st_ino, status.st_mtime_ns)) not in self._saved
                ):
                    receipts.save(self._run, path, folder, "live")
                    self._saved.add(version)

    def _log_artifact(self, wall_time: float, folder: str, aliases: Any, tags: Any, **described: Any) -> None:
        import wandb

        staged = self._folder and self._folder / "artifacts" / folder
        if not (staged and folder.isalnum() and staged.is_dir()):
            self._warn(f"the artifact {described.get('name')!r} was not sent, as its copy is gone")
            return
        artifact = wandb.Artifact(**described)
        artifact.add_dir(str(staged), skip_cache=True, policy="immutable")
        self._run.log_artifact(artifact, aliases=aliases, tags=tags)
        if self._on_artifact:
            self._on_artifact(wall_time, artifact, staged)


def _has_own_steps(event: Any) -> bool:
    """Timers, trackers and watchers count too, as their values arrive after the script has moved on."""
    is_late = isinstance(event, Metrics) and (event.detail or event.span or event.note is not None)
    return bool(is_late) or event.guest is not None or getattr(event, "axis", "step") != "step"


def _names_of(event: Any) -> list[str]:
    if isinstance(event, Metrics | WandBCall):
        return list(event.values if isinstance(event, Metrics) else event.arguments)
    return [event.name]
