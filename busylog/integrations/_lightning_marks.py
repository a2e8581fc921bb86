"""Finds the point that a run goes back to when a Lightning checkpoint is resumed.

Lightning goes on logging a step after it has saved it, and logs none of that again on a resume. So the mark,
which is the bus's `state_dict`, is taken later, when the next step begins. The checkpoint holds only a name
for the mark, and a file in the run's folder holds the mark itself. If a name has no mark, no step has
followed the checkpoint, and nothing has to be dropped.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog import HParams, Metrics, read
from busylog.integrations._runs import FrameworkRun, flush_journal

_KEY, _KEY_OF_FIRST_RELEASE = "busylog_marks", "busylog"
_FILE_NAME = "lightning_marks.jsonl"


class Marks:
    def __init__(self, run: FrameworkRun) -> None:
        self._run, self._attempt, self._slot, self._count = run, "", 0, 0
        self._awaited: set[str] = set()
        """The names of checkpoints that no step has followed yet."""

    def begin(self, attempt: str, slot: int) -> None:
        """Sets the attempt's token, which all ranks share, and this logger's index among the Trainer's."""
        self._attempt, self._slot = attempt, slot

    def note_saving(self, checkpoint: dict[str, Any], due: dict[str, float], due_at: int) -> None:
        name = f"{self._attempt}-{self._count}"
        checkpoint.setdefault(_KEY, {})[self._slot] = {"name": name, "due": due, "due_at": due_at}
        if name not in self._awaited:
            self._awaited.add(name)
            self._store(name, None)
        flush_journal(self._run.bus)

    def note_going_on(self) -> None:
        if self._awaited:
            mark, self._count = self._run.bus.state_dict(), self._count + 1
            while self._awaited:
                self._store(self._awaited.pop(), mark)

    def go_back_to(self, checkpoint: dict[str, Any], path: str) -> None:
        saved = checkpoint.get(_KEY, {}).get(self._slot) or {"name": f"{checkpoint['global_step']} {path}"}
        if (name := saved["name"]) in self._awaited and name.startswith(self._attempt):
            return  # No step has followed the save, as when the Tuner saves and loads a checkpoint.
        marks = self._load()
        if mark := marks.get(name):
            self._awaited.clear()
            self._go_back(mark)
            return
        self._awaited = {name}
        if name in marks:  # The job may have died before it logged the step that it saved.
            self._log_if_missing(saved["due"], saved["due_at"])
        elif mark := checkpoint.get(_KEY_OF_FIRST_RELEASE):  # Such a mark precedes its step's values.
            values = self._values_at(step := mark["steps"].get("step", 0))
            self._go_back(mark)
            self._log_if_missing(values, step)

    def _go_back(self, mark: dict[str, Any]) -> None:
        """Rewinds the run to `mark`, but keeps the hparams, which may have been logged before `fit`."""
        flush_journal(bus := self._run.bus)
        hparams = read(self._path.parent).hparams if self._run.writes else {}
        bus.load_state_dict(mark)
        flush_journal(bus)
        if hparams and hparams != read(self._path.parent).hparams:
            bus.emit(HParams(hparams))

    def _log_if_missing(self, values: dict[str, float], step: int) -> None:
        logged = self._values_at(step) if values else {}
        self._run.bus.emit(Metrics({name: values[name] for name in values if name not in logged}, step))

    def _values_at(self, step: int) -> dict[str, float]:
        flush_journal(self._run.bus)
        values: dict[str, float] = {}
        for event in read(self._path.parent).events() if self._run.writes else ():
            if isinstance(event, Metrics) and (event.axis, event.step) == ("step", step):
                values |= event.values
        return values

    @property
    def _path(self) -> Path:
        return Path(self._run.bus.run_dir or "", _FILE_NAME)

    def _store(self, name: str, mark: dict[str, Any] | None) -> None:
        if self._run.writes:
            # If the mark can't be stored, a resume goes by the steps alone.
            with suppress(OSError), self._path.open("a") as file:
                print("\n" + json.dumps({name: mark}), end="", file=file, flush=True)
                os.fsync(file.fileno())

    def _load(self) -> dict[str, Any]:
        marks: dict[str, Any] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # A process that was killed may have left half a line.
                marks |= json.loads(line)
        return marks
