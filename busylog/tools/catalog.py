"""Finds the runs that a command is given, and loads what their indexes say."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from busylog._base.files import located
from busylog.errors import BusylogError, JournalError
from busylog.health.findings import Finding
from busylog.health.verdict import main_finding
from busylog.journal import format
from busylog.reading import hparams
from busylog.reading.labels import Labels, labels_of
from busylog.reading.run import DROP_IN_FOLDER, Overview, RunReader, at_a_glance, check_is_a_run
from busylog.reading.runs import folders_under, label_of
from busylog.reading.things import Things
from busylog.tools import layout

if TYPE_CHECKING:
    from busylog.journal.summary import Series

MISSING: Any = object()
LABELS = ("tag", "note", "group")
SCORES = ("last", "min", "max", "final")


class Key(NamedTuple):
    """Something that runs are compared by."""

    name: str
    kind: str
    """One of `SCORES`, "hparam", or "own" for the run's label, status, age and `LABELS`."""

    def __str__(self) -> str:
        return f"{self.name}:{self.kind}"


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
    metrics: "dict[str, Series]" = field(default_factory=dict)

    def parent(self, others: Sequence["Entry"]) -> str | None:
        """The run that it goes on from and the step, as in "gpt@5,000"."""
        if self.found is None or (note := self.found.parent()) is None:
            return None
        labels = (each.label for each in others if each.found and each.found.outline.run_id == note.run_id)
        return f"{next(labels, Path(note.run_dir or note.run_id).name)}@{note.step:,}"

    @cached_property
    def trouble(self) -> Finding | None:
        """What has ended the job or holds it up, if anything is known to."""
        if self.found is None or self.status == "finished":
            return None
        finding = main_finding(self.folder, self.found.outline, self.status == "running")
        return finding if finding.brief else None

    @cached_property
    def labels(self) -> Labels:
        return labels_of(self.folder, self.found.outline.run_id) if self.found else Labels()

    @cached_property
    def things(self) -> Things:
        assert self.run
        return self.run._things()

    def has_logged(self, kind: str) -> bool:
        """Quick, as it doesn't ask what was rewound."""
        stretches = self.found.outline.stretches if self.found else []
        return any(thing[0] == kind for each in stretches for thing in each.things or ())

    def axes_of(self, name: str) -> list[str]:
        return [axis for other, axis in self.found.series if other == name] if self.found else []

    def value(self, key: Key) -> Any:
        """The run's value, or `MISSING`."""
        if key.kind in ("last", "min", "max"):
            return getattr(self.metrics.get(key.name), key.kind, MISSING)
        if key.kind == "own" and key.name in LABELS:  # Some scripts have an hparam of such a name.
            given = self.labels.tags if key.name == "tag" else [getattr(self.labels, key.name)]
            return tuple(each for each in (*given, self.hparams.get(key.name, "")) if each != "") or MISSING
        own = {"run": self.label, "status": self.status, "age": -self.changed_at}
        return {"own": own, "hparam": self.hparams, "final": self.results}[key.kind].get(key.name, MISSING)

    def hparam_text(self, name: str) -> str:
        return text_of(self.hparams.get(name, "-"))


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def folders(paths: Sequence[Path], *, nested: bool = False) -> dict[str, Path]:
    """The runs' folders under the paths, by label. Runs inside another run count only with `nested`."""
    found: dict[str, Path] = {}
    empty = []
    seen: set[tuple[int, int]] = set()
    for path in paths:
        root = located(path)
        if not root.exists():
            check_is_a_run(root)
        is_a_run = (root / format.FILE_NAME).is_file()
        if is_a_run and not nested and any(root.glob(f"*/{format.FILE_NAME}")):
            layout.note(f"The runs inside {path} are left out. To take them too, add {path}/*")
        inside = list(islice(folders_under(root, seen), 1 if is_a_run and not nested else None))
        if not inside and not next(folders_under(root, set()), None):
            empty.append(root)
        for folder in inside:
            label = label_of(folder, root)
            if folder == root or folder.parent == root / DROP_IN_FOLDER:
                label = str(path) + label.removeprefix(root.name)
            elif len(paths) > 1:
                label = str(path / label)
            while found.setdefault(label, folder) != folder:
                label += "'"
    if not found:
        check_is_a_run(empty[0])
    for root in empty:
        layout.note(f"{root} holds no run, and was left out")
    return found


def one_folder(path: Path) -> Path:
    folder, *others = folders([path]).values()
    if others:
        raise BusylogError(f"{path} holds {len(others) + 1:,} runs: name one, such as {folder}")
    return folder


def load(by_label: dict[str, Path], *, with_detail: bool, with_course: bool = False) -> list[Entry]:
    """Loads each run. One that can't be read gets only a `problem`, or raises if it is the only run."""
    entries = [Entry(label, folder) for label, folder in by_label.items()]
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
