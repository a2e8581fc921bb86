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

import msgspec

from busylog import masking
from busylog.journal.provenance import Provenance, path_of
from busylog.processes import spawning
from busylog.text import utf8
from busylog.threads import BusThread

LONGEST_DIFF_BYTES = 1 << 20
_WAIT_SECONDS = 0.5
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID")
# The script's output stays open until it is done. It asks nvidia-smi, as asking torch would start CUDA.
_SCRIPT = """
session=$1 repository=$2 longest=$3
ask() { git --no-optional-locks -c core.fsmonitor=false -C "$repository" "$@"; }
say() { echo "$1" >> "$session.txt"; }
(
  nvidia-smi --query-gpu=name --format=csv,noheader > "$session.gpus.part" &&
    while read -r name; do say "gpu $name"; done < "$session.gpus.part"
  rm -f "$session.gpus.part"
) &
[ -n "$repository" ] && (
  commit=$(ask rev-parse --verify HEAD) || exit
  say "commit $commit"
  { ask diff --binary --no-color --no-ext-diff --no-textconv --src-prefix=a/ --dst-prefix=b/ HEAD ||
    : > "$session.failed.part"; } | head -c $((longest + 1)) > "$session.diff.part"
  if [ $(wc -c < "$session.diff.part") -gt "$longest" ]; then say "changes too large"
  elif [ -e "$session.failed.part" ]; then :
  elif [ -s "$session.diff.part" ]; then mv "$session.diff.part" "$session.diff" && say "changes saved"
  else say "changes none"; fi
  rm -f "$session.diff.part" "$session.failed.part"
) &
"""


class Surroundings:
    def __init__(self, run_dir: Path, session: str) -> None:
        self._path, self._deadline = path_of(run_dir, session, ".json"), time.monotonic() + _WAIT_SECONDS
        self._shells: list[subprocess.Popen[bytes]] = []
        working_folder = None
        with suppress(OSError):  # It may have been deleted.
            working_folder = os.getcwd()
        with suppress(OSError):  # The journal's own writes report what is wrong with the folder.
            self._path.parent.mkdir(exist_ok=True)
            if (repository := _repository(working_folder)) or shutil.which("nvidia-smi"):
                self._ask(str(repository or ""))
        self._thread = BusThread("attempt", self._store, working_folder)

    def _ask(self, repository: str) -> None:
        command = ["/bin/sh", "-c", _SCRIPT, "sh", self._path.stem, repository, str(LONGEST_DIFF_BYTES)]
        quiet, folder = subprocess.DEVNULL, self._path.parent
        with spawning:
            shell = subprocess.Popen(
                command, 0, None, quiet, subprocess.PIPE, quiet, cwd=folder, process_group=0
            )
        self._shells.append(shell)
        shell.wait()

    def _store(self, working_folder: str | None) -> None:
        with suppress(OSError):
            self._path.write_bytes(msgspec.json.encode(_of_this_process(working_folder)))

    def finish(self) -> None:
        """Waits until half a second after the start, then kills what still runs. Two threads may call it."""
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        with suppress(IndexError, OSError):
            shell, poller = self._shells.pop(), select.poll()
            assert shell.stdout
            with shell.stdout as output:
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
