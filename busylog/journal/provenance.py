"""What an attempt ran, and where. It is kept beside the journal, as few readers need it and it is large."""

from pathlib import Path

import msgspec

FOLDER = "attempts"


class Provenance(msgspec.Struct, kw_only=True):
    """A field is None or empty if it couldn't be found."""

    command: list[str] = []
    """With its secrets masked."""
    folder: str | None = None
    """The working folder."""
    host: str | None = None
    job: str | None = None
    """The scheduler's id."""
    python: str | None = None
    torch: str | None = None
    cuda: str | None = None
    """The version that torch was built with."""
    gpus: list[str] = []
    packages: dict[str, str] = {}
    commit: str | None = None
    changes: str | None = None
    """Whether tracked files differed from the commit: "none", "saved" in a diff, or "too large" for one."""


def path_of(run_dir: Path, session: str, suffix: str) -> Path:
    return run_dir / FOLDER / (Path(session).name + suffix)  # A stranger's journal can't point elsewhere.
