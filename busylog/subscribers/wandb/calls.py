"""Carries out what a script asked of W&B alone: its media's options, its files, and its other calls."""

import io
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog.events import Image, Metrics, Table, Text
from busylog.journal.format import ARTIFACTS_FOLDER, FILES_FOLDER, MEDIA_FOLDER
from busylog.subscribers.base import Run
from busylog.subscribers.tensorboard import board
from busylog.subscribers.wandb import artifacts, receipts, synced
from busylog.subscribers.wandb.growing import sdks_table
from busylog.subscribers.wandb.kind import WandBCall
from busylog.subscribers.wandb.rows import Sent, to_wandb

PASSED_ON = (
    "_add_singleton",
    "_config_callback",
    "_label",
    "mark_preempting",
    "pin_config_keys",
    "write_logs",
)
"""The methods of the SDK's run that a journal may ask for by name."""


class Calls:
    def __init__(self, wandb_run: Any, sent: Sent, run: Run, on_artifact: Callable[..., None] | None) -> None:
        self._run, self._sent, self._on_artifact = wandb_run, sent, on_artifact
        self._folder, self._warn = run.dir, run.warn
        self._options: dict[str, dict[str, Any]] = {}
        """For the media that come next, by name."""
        self._saved: set[tuple[Path, int, int]] = set()
        for arguments in sent.definitions:
            wandb_run.define_metric(**arguments)

    def cells_of(self, event: Any) -> Mapping[str, Any]:
        """What an event adds to its row, as the SDK takes it."""
        import wandb

        if getattr(event, "axis", "").startswith(board.SOURCE) and event.script_row is not None:
            return synced.synced_cells(event) | {synced.STEP: event.step}
        if isinstance(event, Metrics):
            return event.values
        if isinstance(event, WandBCall):
            if event.method == "options":
                self._options.update(event.arguments)
            if event.method == "json":
                return dict(json.loads(event.arguments["text"]))
            return event.arguments if event.method == "log" else {}
        options = self._options.pop(event.name, {})
        if isinstance(event, Image) and "table" in options:
            table = self._options.setdefault(options["table"], {})
            table |= {"files": event.data, "captions": event.caption}
            return {}
        if isinstance(event, Table) and not event.append:  # Its pictures came just before it, as one `Image`.
            pictures = (options.get(part) or () for part in ("cells", "files", "captions"))
            for (row, column), path, caption in zip(*pictures, strict=False):
                file = self._in_media(path)
                event.data[row][column] = wandb.Image(file, caption=caption or None)
            mode = {"log_mode": options["log_mode"]} if "log_mode" in options else {}
            return {event.name: sdks_table(event.columns, event.data, **mode)}
        if isinstance(event, Text) and "inject" in options:
            return {event.name: wandb.Html(io.StringIO(event.data), inject=bool(options["inject"]))}
        if isinstance(event, Text):
            return {event.name: event.data}
        cell = to_wandb(event, caption=options.get("caption"))
        is_a_list_of_one = isinstance(event, Image) and options.get("list") and len(event.data) == 1
        return {event.name: [cell] if is_a_list_of_one else cell}

    def _in_media(self, path: str | Path) -> str:
        """The journal may be a stranger's, so its options must not lead out of the run."""
        return str(Path(self._folder or "", "media", Path(path).name))

    def make(self, event: WandBCall) -> None:
        arguments = dict(event.arguments)
        if event.method == "define_metric":
            self._run.define_metric(**arguments)
            if arguments not in self._sent.definitions:
                self._sent.definitions.append(arguments)
        elif event.method == "sdk" and arguments["name"] in PASSED_ON:
            self._pass_on(arguments["name"], json.loads(arguments["text"]))
        elif event.method == "forget":
            self._sent.results.pop(arguments["name"], None)
            with suppress(KeyError):
                del self._run.summary[arguments["name"]]
        elif event.method == "summary":
            self._run.summary.update(arguments)
            self._sent.results.update(arguments)
        elif event.method == "describe":
            for name in arguments.keys() & {"name", "notes", "tags"}:
                setattr(self._run, name, arguments[name])
        elif event.method == "save":
            self.save_files(arguments.get("paths"))
        elif event.method == "log_artifact":
            self._log_artifact(event.wall_time, **arguments)

    def _pass_on(self, name: str, given: list[Any]) -> None:
        if name == "_config_callback":
            given[0] = tuple(given[0])
        getattr(self._run, name)(*given)

    def save_files(self, paths: list[str] | None = None) -> None:
        """Only what lies in the run's own folder is sent, as the journal may be a stranger's."""
        if self._folder is None:
            return
        folder = self._folder / FILES_FOLDER
        named = (Path(os.path.normpath(folder / path)) for path in paths or ())
        for path in named if paths else folder.rglob("*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                version = (path, status.st_ino, status.st_mtime_ns)
                if path.is_relative_to(folder) and path.is_file() and version not in self._saved:
                    never_changes = path.is_relative_to(folder / MEDIA_FOLDER)
                    receipts.save(self._run, path, folder, "now" if never_changes else "live")
                    self._saved.add(version)

    def _log_artifact(self, wall_time: float, folder: str, aliases: Any, tags: Any, **described: Any) -> None:
        staged = self._folder and self._folder / ARTIFACTS_FOLDER / folder
        if not (staged and folder.isalnum() and staged.is_dir()):
            self._warn(f"the artifact {described.get('name')!r} was not sent, as its copy is gone")
            return
        with receipts.quietly():
            artifact = artifacts.log_again(self._run, staged, described, aliases, tags)
        if self._on_artifact:
            self._on_artifact(wall_time, artifact, staged)
