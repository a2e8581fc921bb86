"""Starts the SDK's run, and masks what it gathers by itself: the command, the git remote and the diff."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

from busylog._base.masking import masked, masked_diff
from busylog.subscribers.base import Run
from busylog.subscribers.wandb.options import destination, leave_the_sweep, not_overruled, values_of, variable
from busylog.subscribers.wandb.rows import Sent

_BRANCHING = ("resume", "resume_from", "fork_from")
_GIT_SECONDS = 10
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/]*@")


def identity(options: dict[str, Any], run: Run, sent: Sent, resume: str) -> dict[str, Any]:
    """The options that say which run to start or to resume. A rank's group and name are put in `options`."""
    if run.name.startswith("WandB-") or (run.group is not None and run.rank):
        leave_the_sweep()  # A trial has one writer: the first.
    known = destination(options)
    wanted = known.get("id")
    if run.group is not None:
        wanted = wanted and f"{wanted}-rank{run.rank}"
        options["group"] = known.get("group", run.group)
        options["name"] = known.get("name", f"{run.group}-rank{run.rank}")
    if sent.id and wanted in (None, sent.id, *sent.deleted):
        return {"id": sent.id, "resume": "allow"}
    if any(options.get(option) for option in _BRANCHING):
        return {"id": wanted, **{option: options.get(option) for option in _BRANCHING}}
    twin = "" if run.name == "WandB" else f"{crc32(run.name.encode()):08x}"
    return {"id": wanted or run.id + twin, "resume": resume}


def start(
    options: Mapping[str, Any], which: Mapping[str, Any], pid: int, script: str | None, *, owns_process: bool
) -> Any:
    """`which` is an `identity`. The run describes the training `script` and its `pid`, not this process."""
    import wandb

    options = {name: value for name, value in options.items() if name not in _BRANCHING}
    options["config"] = masked(values_of(options.get("config")))
    if options.get("dir"):
        options["dir"].mkdir(parents=True, exist_ok=True)  # Else an older SDK takes a temporary folder.
    settings = wandb.Settings(x_stats_pid=pid, console="off", quiet=True)
    if script and not variable("program"):
        settings.program = script
        if os.path.isfile(script):  # Else `save_code` would look for this process's own program.
            inside = os.path.relpath(script)
            settings.program_abspath = os.path.abspath(script)
            settings.program_relpath = os.path.basename(script) if inside.startswith("..") else inside
    if hasattr(settings, "stop_fn"):
        settings.stop_fn = partial(os.kill, pid, signal.SIGINT)
    given = options.pop("settings", None) or {}
    settings.update_from_settings(wandb.Settings(**given) if isinstance(given, dict) else given)
    if which.get("resume_from"):
        settings.resume = None
    if not owns_process:  # Beside the script's own run, if it has one.
        options["reinit"] = "create_new"
    if (command := masked(sys.argv)) != sys.argv:
        if owns_process:
            sys.argv = command
        else:  # The script may yet read its arguments.
            settings.x_disable_meta = True
    return _init_without_git(not_overruled({**options, **which}), settings)


def _init_without_git(options: Mapping[str, Any], settings: Any) -> Any:
    """The SDK has no way to mask a diff. So it is kept from git, and is told what it would have found."""
    import wandb

    found = wandb.Settings()
    found.update_from_env_vars(dict(os.environ))
    found.update_from_settings(settings)
    if found.disable_git or found.x_disable_machine_info:
        return wandb.init(**options, settings=settings)
    settings.disable_git = True
    folders = (found.git_root, options.get("dir") or found.root_dir, os.curdir)
    root = next((each for each in folders if each and _git(each, "rev-parse", "--git-dir")), None)
    if root:
        commit = found.git_commit or _line(root, "rev-parse", "--verify", "HEAD")
        remote = found.git_remote_url or _line(root, "config", f"remote.{found.git_remote}.url")
        settings.git_commit = commit or None
        settings.git_remote_url = _LOGIN_IN_URL.sub("", remote) or None
    run = wandb.init(**options, settings=settings)
    if root and not run.disabled and run.settings.save_code:  # The account's settings can turn this on.
        _save_diff(run, root)
    return run


def _save_diff(run: Any, root: str | Path) -> None:
    if diff := _git(root, "diff", "--no-color", "--no-ext-diff", "--no-textconv", "HEAD"):
        with suppress(OSError):  # The run has begun, and matters more.
            (path := Path(run.dir, "diff.patch")).write_bytes(masked_diff(diff))
            run.save(str(path), base_path=run.dir, policy="now")


def _line(folder: str | Path, *arguments: str) -> str:
    return _git(folder, *arguments).decode(errors="replace").strip()


def _git(folder: str | Path, *arguments: str) -> bytes:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS).stdout
    return b""


def is_not_the_projects(path: str, root: str) -> bool:
    """Whether a file is in a virtual environment, a hidden folder or W&B's own."""
    return any(
        folder.name.startswith(".")
        or folder.name in ("wandb", "site-packages", "node_modules")
        or any((root / folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
        for folder in Path(path).relative_to(root).parents[:-1]
    )


def learn_step(run: Any) -> None:
    """Until a first call, a resumed run's `step` is 0. An empty `log` would use up a row if no other came."""
    from wandb.proto import wandb_internal_pb2

    try:
        request = vars(wandb_internal_pb2)["PartialHistoryRequest"](action={"flush": False})
        run._interface._publish_partial_history(request)
    except (AttributeError, KeyError):
        run.log({}, step=-1, commit=False)  # The SDK ignores this one, but warns.
