"""Finds out what an attempt runs and where, on a thread that nothing waits for long."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from busylog import masking
from busylog.journal.provenance import Provenance, path_of
from busylog.processes import spawning
from busylog.text import utf8
from busylog.threads import BusThread

LONGEST_DIFF_BYTES = 1 << 20
_PROGRAM_SECONDS, _WAIT_SECONDS, _FRESH_SECONDS = 30.0, 0.5, 5.0
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID")
_PLAIN_DIFF = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv")
_PREFIXES = ("--src-prefix=a/", "--dst-prefix=b/")

_answers: dict[tuple[str, ...], tuple[float, bytes]] = {}
"""So that a loop of short trials doesn't start git for each."""


class Surroundings:
    """The file is written again as more is known, so a slow git costs only its own part."""

    def __init__(self, folder_now: Callable[[], Path | None], session: str) -> None:
        self._folder_now, self._session = folder_now, session
        self._began, self._is_stopped = time.monotonic(), False
        self._process: subprocess.Popen[bytes] | None = None
        self._working_folder = None
        with suppress(OSError):  # It may have been deleted.
            self._working_folder = os.getcwd()
        self._thread = BusThread("attempt", self._record)

    def finish(self) -> None:
        """Only an attempt that is over almost at once waits here."""
        self._thread.join(max(self._began + _WAIT_SECONDS - time.monotonic(), 0))
        self._is_stopped = True
        if process := self._process:
            _kill(process)

    def _record(self) -> None:
        with suppress(OSError):  # The journal's own writes report what is wrong with the folder.
            found = _of_this_process(self._working_folder)
            self._store(".json", msgspec.json.encode(found))
            if repository := _repository(self._working_folder):
                git = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", str(repository)]
                found.commit = _text(self._output(*git, "rev-parse", "--verify", "HEAD")).strip() or None
                self._store(".json", msgspec.json.encode(found))
                diff = self._output(*git, "diff", *_PLAIN_DIFF, *_PREFIXES, "HEAD") if found.commit else None
                if diff is not None:
                    is_too_large = len(diff) > LONGEST_DIFF_BYTES
                    found.changes = "too large" if is_too_large else "saved" if diff else "none"
                    if found.changes == "saved":
                        self._store(".diff", diff)
                    self._store(".json", msgspec.json.encode(found))
            # Asking torch would start CUDA.
            if gpus := self._output("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"):
                found.gpus = _text(gpus).splitlines()
                self._store(".json", msgspec.json.encode(found))

    def _store(self, suffix: str, data: bytes) -> None:
        if (folder := self._folder_now()) and not self._is_stopped:
            (path := path_of(folder, self._session, suffix)).parent.mkdir(exist_ok=True)
            (scratch := path.with_name(f".{path.name}.part")).write_bytes(data)
            scratch.replace(path)

    def _output(self, *command: str) -> bytes | None:
        """None if the program is missing, fails or is too slow. It is cut a byte past the longest diff."""
        asked_at, answer = _answers.get(command, (0, None))
        if answer is not None and time.monotonic() < asked_at + _FRESH_SECONDS:
            return answer
        if self._is_stopped or not shutil.which(command[0]):
            return None
        with tempfile.TemporaryFile() as output:  # A pipe would be held open by the trainer's forks.
            quiet, deadline = subprocess.DEVNULL, time.monotonic() + _PROGRAM_SECONDS
            with spawning:
                process = subprocess.Popen(command, stdin=quiet, stdout=output, stderr=quiet, process_group=0)
            self._process = process
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.1)
                is_too_long = os.fstat(output.fileno()).st_size > LONGEST_DIFF_BYTES
                if is_too_long or self._is_stopped or time.monotonic() > deadline:
                    _kill(process)
            if process.returncode and not is_too_long:
                return None
            answer = os.pread(output.fileno(), LONGEST_DIFF_BYTES + 1, 0)
        _answers[command] = time.monotonic(), answer
        return answer


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _text(output: bytes | None) -> str:
    return (output or b"").decode(errors="backslashreplace")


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
    """From folders' names. `importlib.metadata` would take a third of a second of the trainer's GIL."""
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
    """The script's, unless it is an installed one or in none. Hydra, for one, changes the working folder."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_own = script and not {"site-packages", "dist-packages"} & {*Path(script).parts}
    for start in filter(None, (script if is_own else None, working_folder)):
        for folder in (place := Path(start).resolve(), *place.parents):
            if os.path.exists(folder / ".git"):
                return folder
    return None
