"""What an attempt ran, and where. It is kept beside the journal, as few readers need it and it is large."""

from pathlib import Path

import msgspec

FOLDER = "attempts"


class Provenance(msgspec.Struct, kw_only=True):
    """What an attempt ran, and where. A field is None or empty if it couldn't be found.

    Attributes:
        command: The command line, from the interpreter on, with its secrets masked.
        folder: The working folder.
        host: The machine's name.
        job: The job's id in Slurm, PBS, LSF or AWS Batch.
        python: Python's version.
        torch: PyTorch's version.
        cuda: The version of CUDA that PyTorch was built with.
        gpus: The name of each GPU that `nvidia-smi` lists.
        packages: The version of each installed package, by name.
        commit: The git commit of the script's repository, or else of the working folder's.
        changes: Whether tracked files differed from the commit: "none", "saved" in a diff, "masked" if
            that diff had secrets, or "too large" to save.
    """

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
