"""What an attempt ran, and where. It is kept beside the journal, as few readers need it and it is large."""

from pathlib import Path

import msgspec

FOLDER = "attempts"


class Provenance(msgspec.Struct, kw_only=True):
    """`Attempt` describes the fields. One is None or empty if it couldn't be found."""

    command: list[str] = []
    folder: str | None = None
    host: str | None = None
    job: str | None = None
    python: str | None = None
    torch: str | None = None
    cuda: str | None = None
    gpus: list[str] = []
    packages: dict[str, str] = {}
    commit: str | None = None
    changes: str | None = None


def path_of(run_dir: Path, session: str, suffix: str) -> Path:
    # Keeping only the name stops a crafted journal from pointing outside the folder.
    return run_dir / FOLDER / (Path(session).name + suffix)
