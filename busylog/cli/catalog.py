"""Finds the runs that a command is given, and loads what their indexes say."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from busylog._base.files import located
from busylog.cli import layout
from busylog.errors import JournalError
from busylog.journal import format
from busylog.reading import Attempt, hparams
from busylog.reading.run import DROP_IN_FOLDER, Overview, RunReader, at_a_glance, check_is_a_run
from busylog.reading.runs import folders_under, label_of

if TYPE_CHECKING:
    from busylog.journal.summary import Series

MISSING: Any = object()

RUNS: dict[str, Any] = {
    "nargs": -1,
    "required": True,
    "type": click.Path(path_type=Path),
    "metavar": "RUN_OR_ROOT...",
}


@dataclass
class Entry:
    label: str
    folder: Path
    run: RunReader | None = None
    found: Overview | None = None
    status: str = "unreadable"
    problem: str | None = None
    changed_at: float = 0.0
    hparams: dict[str, Any] = field(default_factory=dict)
    """By their paths, such as optim/lr."""
    results: dict[str, float | str] = field(default_factory=dict)
    metrics: dict[str, Series] = field(default_factory=dict)

    def attempts(self) -> list[Attempt]:
        return self.run.attempts if self.run else []

    def parent(self, others: Sequence[Entry] = ()) -> str | None:
        """The run that it goes on from and the step, as in "gpt@5,000"."""
        if self.found is None or (note := self.found.parent()) is None:
            return None
        labels = (each.label for each in others if each.found and each.found.outline.run_id == note.run_id)
        return f"{next(labels, Path(note.run_dir or note.run_id).name)}@{note.step:,}"

    def axes_of(self, name: str) -> list[str]:
        return [axis for other, axis in self.found.series if other == name] if self.found else []

    def value(self, key: str) -> Any:
        """The run's value for a key from `lookup.resolved`, or `MISSING`."""
        kind, _, name = key.partition(" ")
        if kind in ("last", "min", "max"):
            return getattr(self.metrics[name], kind) if name in self.metrics else MISSING
        own = {"run": self.label, "status": self.status, "age": -self.changed_at}
        return {"own": own, "hparam": self.hparams, "final": self.results}[kind].get(name, MISSING)


def text_of(value: Any) -> str:
    if value is MISSING:
        return "-"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def folders(paths: Sequence[Path], *, nested: bool = False, is_quiet: bool = False) -> dict[str, Path]:
    """The runs' folders under the paths, by label. Runs inside another run count only with `nested`."""
    found: dict[str, Path] = {}
    empty = []
    for path in paths:
        root = located(path)
        inside = [root] if (root / format.FILE_NAME).is_file() and not nested else list(folders_under(root))
        if not root.exists():
            check_is_a_run(root)
        if inside == [root] and not (nested or is_quiet) and any(root.glob(f"*/{format.FILE_NAME}")):
            layout.note(f"The runs inside {path} are left out. To take them too, add {path}/*")
        empty += [root] * (not inside)
        for folder in inside:
            is_the_path = root in (folder, folder.parent.name == DROP_IN_FOLDER and folder.parent.parent)
            label = label_of(folder, root)
            if is_the_path:
                label = str(path) + label.removeprefix(root.name)
            elif len(paths) > 1:
                label = str(path / label)
            while found.setdefault(label, folder) != folder:
                label += "'"
    if not found:
        check_is_a_run(empty[0])
    for root in () if is_quiet else empty:
        layout.note(f"{root} holds no run, and was left out")
    return found


def load(
    paths: Sequence[Path], *, nested: bool = False, with_detail: bool = False, with_course: bool = False
) -> list[Entry]:
    """Loads each run. One that can't be read gets only a `problem`, or raises if it is the only run."""
    entries = [Entry(label, folder) for label, folder in folders(paths, nested=nested).items()]
    for entry in entries:
        try:
            entry.changed_at = (entry.folder / format.FILE_NAME).stat().st_mtime
            run, status, found = at_a_glance(entry.folder, with_detail=with_detail, with_course=with_course)
        except (JournalError, OSError) as error:
            if len(entries) == 1:
                raise
            entry.problem = str(error)
            continue
        entry.run, entry.status, entry.found, entry.results = run, status, found, found.results
        entry.hparams, entry.metrics = hparams.flattened(found.hparams), found.by_name()
        entry.problem = "its journal is damaged, so some events are missing" if run.damage else None
    return entries


def note_problems(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.problem:
            layout.note(f"{entry.label}: {entry.problem}")
