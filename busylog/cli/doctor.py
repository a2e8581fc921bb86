"""`busylog doctor`"""

import configparser
import netrc
import os
import platform
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec

from busylog._base.files import located
from busylog._base.text import duration, printable
from busylog.cli.findings import Finding, attempt
from busylog.journal.lock import Lease, is_locked
from busylog.reduce.ranks import identity

_PACKAGES = ("busylog", "torch", "numpy", "msgspec", "anyio", "tensorboard", "wandb")


@click.command()
@click.argument("run_dir", default=".", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every figure.")
def doctor(run_dir: Path, as_json: bool) -> None:
    """Check that logging works on this machine, and on each of its GPUs.

    RUN_DIR is where runs will go, by default the working folder. Nothing is left there, and nothing is
    contacted. The exit code is 1 if a check fails; having no GPU is no failure.
    """
    os.environ.pop("BUSYLOG_DISABLED", None)  # The checks need a bus that works.
    folder = located(run_dir)
    checks: dict[str, Callable[[], Finding]] = {
        "versions": _versions,
        "ranks": _ranks,
        "lock": lambda: _lock(folder),
        "sync": lambda: _sync(folder),
        "wandb": _wandb_key,
        "gpus": _gpus,
    }
    findings = {name: attempt(check) for name, check in checks.items()}
    gpus = {}
    for index in range(len(findings["gpus"].figures.get("names", ()))):
        from busylog.cli.gpu_checks import check_gpu

        gpus[f"cuda:{index}"] = check_gpu(index)
    is_ok = all(finding.ok for group in (findings, *gpus.values()) for finding in group.values())
    if as_json:
        report = {"ok": is_ok, "folder": printable(str(folder)), "checks": findings, "gpus": gpus}
        click.echo(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        _print(findings, gpus, is_ok)
    if not is_ok:
        raise SystemExit(1)


def _print(findings: dict[str, Finding], gpus: dict[str, dict[str, Finding]], is_ok: bool) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(finding: Finding, text: str) -> Text:
        return Text(text, "" if finding.ok else "bold red")

    console = Console()
    machine = Table.grid(padding=(0, 2))
    for column in range(3):
        machine.add_column(overflow="fold", no_wrap=column < 2)
    for name, finding in findings.items():
        machine.add_row(name, cell(finding, "ok" if finding.ok else "FAILED"), Text(finding.text))
    console.print(machine)
    if gpus:
        table = Table("", *next(iter(gpus.values())), box=None, pad_edge=False)
        for gpu, found in gpus.items():
            table.add_row(gpu, *(cell(each, each.text if each.ok else "FAILED") for each in found.values()))
        console.print("", table)
    for gpu, found in gpus.items():
        for name, finding in found.items():
            if why := finding.advice if finding.ok else finding.text:
                console.print(cell(finding, f"{gpu} {name}: {why}"))
    console.print("\nEvery check passed." if is_ok else "\nSome checks failed.")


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
        config = located(os.environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"))
        settings.read([config / "settings", "wandb/settings"])
    url = os.environ.get("WANDB_BASE_URL") or settings.get("default", "base_url", fallback="//api.wandb.ai")
    host = urlsplit(url).netloc.rpartition("@")[2]
    source = next(filter(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")), None)
    path = os.environ.get("NETRC", "~/.netrc")
    with suppress(OSError, netrc.NetrcParseError):  # Its errors may quote the key.
        if source is None and netrc.netrc(os.path.expanduser(path)).hosts.get(host, ("", "", ""))[2]:
            source = path
    text = f"a key for {host} is in {source}" if source else f"no key for {host}, so W&B would log offline"
    if mode := os.environ.get("WANDB_MODE"):
        text += f"; WANDB_MODE is {mode}"
    return Finding(text, figures={"has_key": source is not None})


def _gpus() -> Finding:
    import torch

    if not torch.cuda.is_available():
        return Finding("none that torch can use", figures={"names": []})
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    kinds = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Finding(f"{kinds}, with {runtime}", figures={"names": names, "runtime": runtime})
