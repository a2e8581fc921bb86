"""Chooses the subscribers that finish or replay a run, without trusting what its folder says."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from busylog.journal import cursors
from busylog.journal.records import Subscribed
from busylog.subscribers.registry import BUILT_IN, build, find
from busylog.subscribers.subscription import Subscription

REPLAYABLE = {name: kind.sync_options for name, kind in BUILT_IN.items() if kind.sync_options}
"""The backends that may be built from a journal's notes, with their options. Others need `--to`."""


def is_local(note: Subscribed) -> bool:
    """Whether the subscriber writes files."""
    return "dir" in REPLAYABLE.get(note.backend or "", ())


def sync_command(run_dir: Path | None, backend: str | None) -> str | None:
    to = [] if backend in REPLAYABLE else ["--to", backend]
    return shlex.join(["busylog", "sync", str(run_dir), *map(str, to)]) if run_dir and backend else None


def unfinished(
    run_dir: Path, known: dict[str, Subscribed], *, is_trusted: bool = False
) -> tuple[list[Subscription], dict[str, str]]:
    """Returns the subscribers that are safe to build from the notes, and why each other one is skipped.

    The notes of a job that this process has started are trusted, and may name any local folder.
    """
    found, skipped = [], {}
    for note in known.values():
        if note.backend not in REPLAYABLE:
            if note.backend:
                skipped[note.name] = f"its address is not stored. Ask for it with --to {note.backend}"
            continue
        options = _stored(note, note.backend)
        if "dir" in options:
            if "://" not in options["dir"]:
                options["dir"] = os.path.normpath(run_dir / options["dir"])
            if not Path(options["dir"]).is_relative_to("/" if is_trusted else run_dir):
                advice = f"--to {note.backend} -o dir={options['dir']}"
                skipped[note.name] = f"it writes outside the folder. Ask for it with {advice}"
                continue
        found.append(replace(_built(run_dir, note.backend, options), name=note.name))
    return found, skipped


def from_the_start(
    run_dir: Path, known: dict[str, Subscribed], backend: str, options: dict[str, Any]
) -> Subscription:
    """The subscription for `--to`. It continues the run's own for the same place, so nothing doubles."""
    new = replace(_built(run_dir, backend, options), first=0)
    derived = new.subscriber.options_for_sync(run_dir)
    wanted = {name: value for name, value in new.stored_options(run_dir).items() if name not in derived}
    if not new.subscriber.sync_options:  # Its options may be secret, so only a hash is kept.
        for note in known.values():
            if new.backend and note.backend == new.backend and wanted.items() <= note.options.items():
                return replace(_built(run_dir, backend, options | _stored(note, backend)), name=note.name)
        own = known.get(new.name)
        is_plain = not options and (own is None or (own.first, own.backend) == (0, None))
        return new if is_plain else replace(new, name=f"{new.name}-{_hash(options or wanted)}")
    for note in known.values():
        if note.backend != new.backend:
            continue
        if new.is_in_folder and all(wanted.get(key) == note.options.get(key) for key in ("dir", "filename")):
            path = cursors.path_of(run_dir, note.name)
            if note.first and (cursor := cursors.load(path)):  # It joined late, so have it rebuild.
                cursor.state |= {"files": None, "marks": None}
                cursors.store(path, cursor)
            return replace(
                _built(run_dir, backend, _stored(note, backend) | options), name=note.name, first=0
            )
        if not new.is_in_folder and note.first == 0 and wanted.items() <= note.options.items():
            return replace(_built(run_dir, backend, _stored(note, backend)), name=note.name)
    return replace(new, name=f"{new.name}-{_hash(wanted)}") if new.name in known or "dir" in wanted else new


def _built(run_dir: Path, backend: str, options: dict[str, Any]) -> Subscription:
    return Subscription.checked(
        build(backend, find(backend).options_for_sync(run_dir) | options), run_dir, []
    )


def _stored(note: Subscribed, backend: str) -> dict[str, Any]:
    allowed = {**find(backend).sync_options, "only": list}
    options = {name: value for name, value in note.options.items() if name in allowed}
    return options | {name: str(v) for name, v in options.items() if allowed[name] is str and v is not None}


def _hash(options: dict[str, Any]) -> str:
    return f"{crc32(msgspec.json.encode(options, order='sorted')):08x}"
