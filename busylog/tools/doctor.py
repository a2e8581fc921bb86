"""`busylog doctor`'s checks of the machine."""

import configparser
import netrc
import os
import platform
import shutil
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from busylog._base.files import located
from busylog._base.text import duration, printable
from busylog.journal.lock import Lease, is_locked
from busylog.reduce.ranks import identity
from busylog.subscribers.wandb.options import variable, variable_with_a_key

_PACKAGES = ("busylog", "torch", "numpy", "msgspec", "anyio", "tensorboard", "wandb")
PATIENCE_SECONDS = 30.0
_NO_ANSWER = "there was no answer"


class Finding(msgspec.Struct):
    text: str
    ok: bool = True
    advice: str = ""
    """Given when a check passes, but something is slower than it could be."""
    figures: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.text, self.advice = printable(self.text), printable(self.advice)

    @property
    def has_hung(self) -> bool:
        return self.text.startswith(_NO_ANSWER)


def attempt(check: Callable[[], Finding]) -> Finding:
    """A check that raises or hangs, as on a dead mount or GPU, has failed."""
    found = [Finding(f"{_NO_ANSWER} in {PATIENCE_SECONDS:g} s", ok=False)]

    def run() -> None:
        try:
            found.append(check())
        except Exception as error:
            found.append(Finding(f"{type(error).__name__}: {error}".partition("\n")[0], ok=False))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return found[-1]


def check_machine(folder: Path) -> dict[str, Finding]:
    return {
        "versions": attempt(_versions),
        "ranks": attempt(_ranks),
        "lock": attempt(lambda: _lock(folder)),
        "sync": attempt(lambda: _sync(folder)),
        "wandb": attempt(_wandb_key),
        "gpus": attempt(_gpus),
    }


def _versions() -> Finding:
    found = {"Python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "(not installed)"
    listed = ", ".join(f"{name} {version}" for name, version in found.items())
    return Finding(f"{listed}, on {platform.platform()}", figures=found)


def _ranks() -> Finding:
    found = identity.find(None, 0, 30)
    role = "writes the run" if found.writes else "leaves the writing to rank 0"
    text = f"rank {found.rank} of {found.world}, which {role}" if found.world > 1 else "one process, alone"
    return Finding(text, figures={"rank": found.rank, "world": found.world})


def _scratch_file(folder: Path) -> Any:
    """Opens a temporary file in the folder or, if that doesn't exist yet, in the nearest one above it."""
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    try:
        return tempfile.NamedTemporaryFile(dir=nearest, prefix=".busylog-doctor-", buffering=0)
    except OSError as error:
        raise OSError(f"can't write in {nearest}: {error.strerror}") from None


def _lock(folder: Path) -> Finding:
    with _scratch_file(folder) as file:
        lease = Lease(place := Path(file.name).parent)
        try:
            is_sound = is_locked(lease.path)
        finally:
            lease.release(place)
    if is_sound:
        return Finding(f"{folder} can be locked")
    return Finding(f"{folder} has no locks that hold, so a lease alone keeps two jobs on one run apart")


def _sync(folder: Path) -> Finding:
    seconds = []
    with _scratch_file(folder) as file:
        for _ in range(5):
            start = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            seconds.append(time.perf_counter() - start)
        free = shutil.disk_usage(file.name).free
    median = statistics.median(seconds)
    return Finding(
        f"a write reaches the disk in {duration(median)}, and {free / 2**30:,.1f} GiB is free",
        figures={"seconds": median, "free_bytes": free},
    )


def _wandb_key() -> Finding:
    """Looks for a key in the places that W&B's SDK does, as importing the SDK would take seconds."""
    settings = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):
        config = located(variable("config_dir") or "~/.config/wandb")
        settings.read([config / "settings", "wandb/settings"])
    url = variable("base_url") or settings.get("default", "base_url", fallback="//api.wandb.ai")
    host = urlsplit(url).netloc.rpartition("@")[2]
    source = variable_with_a_key()
    path = os.environ.get("NETRC", "~/.netrc")
    with suppress(OSError, netrc.NetrcParseError):  # Its errors may quote the key.
        if source is None and netrc.netrc(os.path.expanduser(path)).hosts.get(host, ("", "", ""))[2]:
            source = path
    text = f"a key for {host} is in {source}" if source else f"no key for {host}, so W&B would log offline"
    if mode := variable("mode"):
        text += f"; WANDB_MODE is {mode}"
    return Finding(text, figures={"has_key": source is not None})


def _gpus() -> Finding:
    import torch

    if not torch.cuda.is_available():
        return Finding("none that torch can use", figures={"names": []})
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    kinds = ", ".join(f"{count} x {name}" for name, count in Counter(names).items())
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Finding(f"{kinds}, with {runtime}", figures={"names": names, "runtime": runtime})
