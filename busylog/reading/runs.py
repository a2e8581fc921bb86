"""All the runs under a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from busylog._base.files import located, walk
from busylog._base.text import counted
from busylog._base.warner import Warner
from busylog.errors import JournalError
from busylog.journal import format, provenance
from busylog.reading import hparams
from busylog.reading.run import DROP_IN_FOLDER, RunReader, drawn_for_a_notebook, overview, pandas_for

if TYPE_CHECKING:
    import pandas

_A_RUNS_OWN = {format.MEDIA_FOLDER, format.GUESTS_FOLDER, provenance.FOLDER, "cursors", "wandb"}


def folders_under(root: Path, seen: set[tuple[int, int]]) -> Iterator[Path]:
    """Gives each folder that holds a run, the root included, in the order that a person would sort them."""
    for folder, inside, names in walk(root, seen):
        if is_run := format.FILE_NAME in names:
            yield folder
        wanted = (name for name in inside if name == DROP_IN_FOLDER or not name.startswith("."))
        inside[:] = sorted(
            (name for name in wanted if not (is_run and name in _A_RUNS_OWN)), key=natural_order
        )


def natural_order(text: str) -> list[Any]:
    return [
        float(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+(?:\.[0-9]+)?)", text))
    ]


def label_of(folder: Path, root: Path) -> str:
    """Gives a run's path from the root. For a drop-in `SummaryWriter`, that is the folder that the script
    named.
    """
    number = ""
    if folder.parent.name == DROP_IN_FOLDER and folder.parent.parent.is_relative_to(root):
        folder, number = folder.parent.parent, folder.name.partition("-")[2]
    return (str(folder.relative_to(root)) if folder != root else root.name) + f" ({number})" * bool(number)


def read_all(root: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Runs:
    """Opens every run under a folder. One that can't be opened is left out, with a warning.

    Args:
        root: The folder, which is searched to any depth, or a list of folders.
    """
    roots = list(map(located, [root] if isinstance(root, str | os.PathLike) else root))
    for missing in (each for each in roots if not each.is_dir()):
        raise JournalError(f"there is no folder {missing}")
    found, warn = [], Warner()
    seen: set[tuple[int, int]] = set()
    for each in (folder for one in roots for folder in folders_under(one, seen)):
        try:
            found.append(RunReader(each))
        except (JournalError, OSError) as error:
            warn(f"{each} was left out: {error}")
    return Runs(Path(os.path.commonpath(roots or [Path()])), found)


class Runs(Sequence[RunReader]):
    """A sequence of `RunReader`, from `read_all`. Its tables need the `pandas` extra, and name each run by
    its path from the root.
    """

    def __init__(self, root: Path, runs: list[RunReader]) -> None:
        self._root, self._runs = root, runs

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'run')} under {self._root}>"

    def _repr_html_(self) -> str:
        return drawn_for_a_notebook(
            dict(zip(self._labels(), (run.run_dir for run in self._runs), strict=True))
        )

    def __len__(self) -> int:
        return len(self._runs)

    @overload
    def __getitem__(self, index: int) -> RunReader: ...
    @overload
    def __getitem__(self, index: slice) -> Runs: ...
    def __getitem__(self, index: int | slice) -> RunReader | Runs:
        return Runs(self._root, self._runs[index]) if isinstance(index, slice) else self._runs[index]

    def summary(self) -> pandas.DataFrame:
        """Gives a DataFrame with a row for each run.

        The columns are `status`, the hparams, `NAME:last`, `NAME:min` and `NAME:max` for each metric but a
        watcher's, and `NAME:final` for each result.
        """
        pandas, rows = pandas_for("summary"), []
        for run in self._runs:
            found = overview(run, with_detail=False)
            row = {f"{name}:final": value for name, value in found.results.items()}
            for name, series in found.by_name().items():
                row |= {f"{name}:{part}": getattr(series, part) for part in ("last", "min", "max")}
            settings = hparams.flattened(found.hparams).items()
            taken = {"status", "run", *row}
            named = {name + ":hparam" * (name in taken): value for name, value in settings}
            rows.append({"status": run.status} | named | row)
        return pandas.DataFrame(rows, pandas.Index(self._labels(), name="run"))

    def to_pandas(self) -> pandas.DataFrame:
        """Gives the rows of each run's `to_pandas`, after a column `run`."""
        pandas, tables = pandas_for("to_pandas"), [run.to_pandas() for run in self._runs]
        if not tables:
            return pandas.DataFrame(columns=["run", "name", "axis", "step", "value", "wall_time"])
        table = pandas.concat(tables, keys=self._labels(), names=["run"]).reset_index("run")
        repeated = [name for name in ("run", "name", "axis", "guest") if name in table]
        return table.reset_index(drop=True).astype(dict.fromkeys(repeated, "category"))

    def _labels(self) -> list[str]:
        return [label_of(run.run_dir, self._root) for run in self._runs]
