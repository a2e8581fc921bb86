"""Finds out what an attempt runs and where, in the background.

git is started by a shell that exits at once. As a child of the script's, it could be what `os.wait` returns.
"""

import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec

from busylog._base import masking
from busylog._base.processes import spawning
from busylog._base.text import utf8
from busylog._base.threads import BusThread
from busylog.journal.provenance import Provenance, path_of

LONGEST_DIFF_BYTES = 1 << 20
_WAIT_SECONDS = 0.5
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID")
# The script prints the diff, so that it reaches no file before it is masked, and then a dot if it is whole.
# Its stderr stays open until it is done. It asks nvidia-smi, as asking torch would start CUDA.
_SCRIPT = """
session=$1 repository=$2 longest=$3
exec 3>&2 2>/dev/null
ask() { git --no-optional-locks -c core.fsmonitor=false -C "$repository" "$@"; }
say() { echo "$1" >> "$session.txt"; }
(
  nvidia-smi --query-gpu=name --format=csv,noheader > "$session.gpus.part" &&
    while read -r name; do say "gpu $name"; done < "$session.gpus.part"
  rm -f "$session.gpus.part"
) >/dev/null &
[ -n "$repository" ] && (
  commit=$(ask rev-parse --verify HEAD) || exit
  say "commit $commit"
  { ask diff --binary --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ HEAD &&
    printf .; } | head -c $((longest + 2))
) &
"""


class Surroundings:
    def __init__(self, run_dir: Path, session: str) -> None:
        self._path, self._deadline = path_of(run_dir, session, ".json"), time.monotonic() + _WAIT_SECONDS
        self._shells: list[subprocess.Popen[bytes]] = []
        self._is_finished = False
        working_folder = diff = None
        with suppress(OSError):  # It may have been deleted.
            working_folder = os.getcwd()
        with suppress(OSError):  # The journal's own writes report what is wrong with the folder.
            self._path.parent.mkdir(exist_ok=True)
            if (repository := _repository(working_folder)) or shutil.which("nvidia-smi"):
                diff = self._ask(str(repository or ""))
        self._thread = BusThread("attempt", self._store, working_folder, diff)

    def _ask(self, repository: str) -> IO[bytes] | None:
        command = ["/bin/sh", "-c", _SCRIPT, "sh", self._path.stem, repository, str(LONGEST_DIFF_BYTES)]
        quiet, pipe, folder = subprocess.DEVNULL, subprocess.PIPE, self._path.parent
        with spawning:
            shell = subprocess.Popen(command, 0, None, quiet, pipe, pipe, cwd=folder, process_group=0)
        self._shells.append(shell)
        shell.wait()
        return shell.stdout

    def _store(self, working_folder: str | None, diff: IO[bytes] | None) -> None:
        with suppress(OSError):
            self._path.write_bytes(msgspec.json.encode(_of_this_process(working_folder)))
        if diff:
            with suppress(OSError), diff:
                self._store_changes(diff.read())

    def _store_changes(self, output: bytes) -> None:
        diff = output.removesuffix(b".")
        if len(diff) > LONGEST_DIFF_BYTES:
            changes = "too large"
        elif diff == output:  # git failed, or was ended.
            return
        else:
            shown = masking.masked_diff(diff)
            changes = "none" if not diff else "saved" if shown == diff else "masked"
        if self._is_finished:  # The folder is no longer ours.
            return
        if changes in ("saved", "masked"):
            self._path.with_suffix(".diff").write_bytes(shown)
        with self._path.with_suffix(".txt").open("a") as facts:
            facts.write(f"changes {changes}\n")

    def finish(self) -> None:
        """Waits until half a second after the start, then kills what still runs. Two threads may call it."""
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        self._is_finished = True
        with suppress(IndexError, OSError):
            shell, poller = self._shells.pop(), select.poll()
            assert shell.stderr
            with shell.stderr as output:
                poller.register(output)
                if not poller.poll(1000 * max(self._deadline - time.monotonic(), 0)):
                    os.killpg(shell.pid, signal.SIGKILL)
                    for path in self._path.parent.glob(f"{self._path.stem}.*.part"):
                        path.unlink()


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
