"""A run's tags, note and group. They lie beside the journal, so that changing them is no attempt of the run.

The file has a line for each change. Lines are only added, so that two writers can't undo each other.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from busylog._base.masking import masked_text
from busylog._base.text import utf8

FILE_NAME = "tags.jsonl"


class Change(msgspec.Struct, omit_defaults=True):
    run_id: str | None = None
    """The run that it is for, as another may later take the folder. None stands for any."""
    add: list[str] = []
    remove: list[str] = []
    note: str | None = None
    group: str | None = None


class Labels(msgspec.Struct):
    tags: tuple[str, ...] = ()
    note: str = ""
    group: str = ""


def labels_of(run_dir: Path, run_id: str | None) -> Labels:
    labels = Labels()
    for change in _changes(run_dir):
        if change.run_id in (None, run_id):
            tags = dict.fromkeys([*labels.tags, *change.add])
            labels.tags = tuple(each for each in tags if each not in change.remove)
            labels.note = labels.note if change.note is None else change.note
            labels.group = labels.group if change.group is None else change.group
    return labels


def _changes(run_dir: Path) -> Iterable[Change]:
    with suppress(OSError):
        for line in (run_dir / FILE_NAME).read_bytes().splitlines():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # A write was cut short.
                yield msgspec.json.decode(line, type=Change)


def store(run_dir: Path, change: Change) -> None:
    change.add, change.remove = list(map(utf8, change.add)), list(map(utf8, change.remove))
    change.note, change.group = (each and utf8(masked_text(each)) for each in (change.note, change.group))
    descriptor = os.open(run_dir / FILE_NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    with open(descriptor, "wb") as file:
        file.write(b"\n" + msgspec.json.encode(change))
