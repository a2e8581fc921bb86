"""Makes runs of TensorBoard's logs."""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from busylog import Bus, read
from busylog._base import files
from busylog._base.files import walk
from busylog._base.text import counted
from busylog.errors import BusylogError, RunExistsError
from busylog.journal import format, index
from busylog.reading.run import has_guests

IMPORT_MARK = "imported.json"
"""A file that maps the id of each run imported into its folder to the names and sizes of its source files."""


def event_files(source: Path) -> dict[Path, list[Path]]:
    """The event files in each folder, sorted by name, which puts the oldest first."""
    if source.is_file():
        return {Path(): [source]} if "tfevents" in source.name else {}
    found = {}
    for folder, inside, names in walk(source, set()):
        inside.sort()
        names = sorted(each for each in names if "tfevents" in each and not each.endswith(".profile-empty"))
        if names:
            found[Path(folder).relative_to(source)] = [Path(folder, name) for name in names]
    return found


def import_run(paths: list[Path], target: Path) -> list[str]:
    """Returns a line that says what was taken, and then any notes."""
    from busylog.tools.event_files import Importer

    sizes, marks = {path.name: path.stat().st_size for path in paths}, {}
    with suppress(OSError, ValueError, TypeError):
        marks = dict(json.loads((target / IMPORT_MARK).read_bytes()))
    if (target / format.FILE_NAME).exists():
        if (known := marks.get((old := read(target)).id)) == sizes:
            return ["up to date"]
        if known is None or not known.keys() <= sizes.keys() or len(old.attempts) > 1 or has_guests(old):
            raise RunExistsError(
                "it holds a run with other events than these files have. Choose another folder"
            )
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".import-", dir=target) as scratch:
        with Bus(built := Path(scratch, "run"), [], ranks="local", provenance=False) as bus:
            if not bus.enabled:
                raise BusylogError("BUSYLOG_DISABLED is set")
            importer = Importer(bus, Path(scratch))
            for path in paths:
                importer.add_file(path)
            problems = bus.close(None).problems
        if bus.stats().journal_errors or bus.stats().shed:
            raise BusylogError("; ".join(problems))
        if importer.taken:
            with files.replacing(target / IMPORT_MARK) as mark:
                mark.write_text(json.dumps(marks | {read(built).id: sizes}))
            _move_in(built, target)
    taken = ", ".join(counted(count, noun) for noun, count in importer.taken.items()) or "nothing to import"
    lines = [taken]
    if left_out := ", ".join(f"{kind} ({count:,})" for kind, count in importer.left_out.items()):
        lines.append(f"left out: {left_out}")
    return [*lines, *importer.notes, *problems]


def _move_in(built: Path, target: Path) -> None:
    """The journal goes last, so a run is there whole or not at all."""
    if (media := built / format.MEDIA_FOLDER).is_dir():
        shutil.copytree(media, target / media.name, dirs_exist_ok=True, copy_function=os.replace)
    (target / index.FILE_NAME).unlink(missing_ok=True)
    (built / format.FILE_NAME).replace(target / format.FILE_NAME)
    with suppress(FileNotFoundError):
        (built / index.FILE_NAME).replace(target / index.FILE_NAME)
