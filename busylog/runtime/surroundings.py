"""Finds out what an attempt runs and where, in the background."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import msgspec

from busylog._base import masking
from busylog._base.processes import spawning
from busylog._base.text import utf8
from busylog._base.threads import Pool
from busylog.journal.provenance import Provenance, path_of

LONGEST_DIFF_BYTES = 1 << 20
_WAIT_SECONDS = 0.5
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID")
_DIFF = "diff --binary --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ HEAD"


class Surroundings:
    def __init__(self, run_dir: Path, session: str, pool: Pool) -> None:
        self._path, self._deadline = path_of(run_dir, session, ".json"), time.monotonic() + _WAIT_SECONDS
        self._asked: subprocess.Popen[bytes] | None = None
        self._is_finished = False
        working_folder = None
        with suppress(OSError):  # It may have been deleted.
            working_folder = os.getcwd()
        self._work = pool.submit(self._find_out, working_folder)

    def _find_out(self, working_folder: str | None) -> None:
        """Stores what it has after each answer. The journal's own writes report trouble with the folder."""
        self._store(known := _of_this_process(working_folder))
        if repository := _repository(working_folder):
            git = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(repository)]
            if commit := self._ask(*git, "rev-parse", "--verify", "HEAD"):
                known.commit = commit.decode().strip()
                self._store(known)
                known.changes = self._keep_changes(self._ask(*git, *_DIFF.split()))
                self._store(known)
        if gpus := self._ask(
            "nvidia-smi", "--query-gpu=name", "--format=csv,noheader"
        ):  # torch would start CUDA.
            known.gpus = gpus.decode(errors="backslashreplace").splitlines()
            self._store(known)

    def _ask(self, *command: str) -> bytes | None:
        """Gives a program's output, up to just past the longest diff, or None if it fails."""
        if self._is_finished or not shutil.which(command[0]):
            return None
        with spawning:  # `subprocess.run` would hold up forks until the program ends, and take any length.
            self._asked = process = subprocess.Popen(
                command, stdin=DEVNULL, stdout=subprocess.PIPE, stderr=DEVNULL, process_group=0
            )
        with process:
            assert process.stdout
            output = process.stdout.read(LONGEST_DIFF_BYTES + 1)
        return output if process.returncode == 0 or len(output) > LONGEST_DIFF_BYTES else None

    def _keep_changes(self, diff: bytes | None) -> str | None:
        if diff is None or self._is_finished:
            return None
        if len(diff) > LONGEST_DIFF_BYTES:
            return "too large"
        if not diff:
            return "none"
        self._path.with_suffix(".diff").write_bytes(shown := masking.masked_diff(diff))
        return "saved" if shown == diff else "masked"

    def _store(self, known: Provenance) -> None:
        if not self._is_finished:  # Else the folder is no longer ours.
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(known))

    def finish(self) -> None:
        """Waits until half a second after the start, then kills what still runs. Two threads may call it."""
        wait([self._work], max(self._deadline - time.monotonic(), 0))
        self._is_finished = True
        if (process := self._asked) and process.returncode is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def _of_this_process(working_folder: str | None) -> Provenance:
    packages, build = _packages(), sys.modules.get("torch.version")
    job = next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)
    return Provenance(
        command=masking.masked([utf8(each) for each in sys.orig_argv]),
        folder=working_folder and utf8(working_folder),
        host=utf8(platform.node()),
        job=job and utf8(job),
        python=platform.python_version(),
        torch=getattr(build, "__version__", packages.get("torch")),
        cuda=getattr(build, "cuda", None),
        packages=packages,
    )


def _packages() -> dict[str, str]:
    """Installed versions, from folders' names. `importlib.metadata` would hold the GIL for 0.3 s."""
    found: dict[str, str] = {}
    for folder in list(sys.path):
        with suppress(OSError, TypeError):
            for entry in os.listdir(folder):
                stem, _, suffix = utf8(entry).rpartition(".")
                if suffix in ("dist-info", "egg-info") and "-" in stem:
                    name, version, *_ = stem.split("-")
                    found.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(found.items()))


def _repository(working_folder: str | None) -> Path | None:
    """The script's git repository, or else the working folder's, which tools such as Hydra change."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script and not {"site-packages", "dist-packages"} & {*Path(script).parts}
    for start in filter(None, (script if is_own else None, working_folder)):
        for folder in (place := Path(start).resolve(), *place.parents):
            if os.path.exists(folder / ".git"):
                return folder
    return None
