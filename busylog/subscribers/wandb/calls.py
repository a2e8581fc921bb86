"""Carries out what a script asked of W&B alone: its media's options, its files, and its other calls."""

import io
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog.events import Image, Metrics, Table, Text
from busylog.subscribers.base import Run
from busylog.subscribers.wandb import receipts
from busylog.subscribers.wandb.kind import WandBCall
from busylog.subscribers.wandb.rows import Sent, to_wandb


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

        if isinstance(event, Metrics):
            return event.values
        if isinstance(event, WandBCall):
            if event.method == "options":
                self._options.update(event.arguments)
            return event.arguments if event.method == "log" else {}
        options = self._options.pop(event.name, {})
        if isinstance(event, Image) and "table" in options:
            table = self._options.setdefault(options["table"], {})
            table |= {"files": event.data, "captions": event.caption}
            return {}
        if isinstance(event, Table):  # Its pictures came just before it, as one `Image`.
            pictures = (options.get(part) or () for part in ("cells", "files", "captions"))
            for (row, column), path, caption in zip(*pictures, strict=False):
                file = self._in_media(path)
                event.data[row][column] = wandb.Image(file, caption=caption or None)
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
        elif event.method == "summary":
            self._run.summary.update(arguments)
            self._sent.results.update(arguments)
        elif event.method == "describe":
            for name in arguments.keys() & {"name", "notes", "tags"}:
                setattr(self._run, name, arguments[name])
        elif event.method == "save":
            self.save_files()
        elif event.method == "log_artifact":
            self._log_artifact(event.wall_time, **arguments)

    def save_files(self) -> None:
        """Only what lies in the run's own folder is sent, as the journal may be a stranger's."""
        if self._folder is None:
            return
        for path in (folder := self._folder / "files").rglob("*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                version = (path, status.st_ino, status.st_mtime_ns)
                if path.is_file() and version not in self._saved:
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
