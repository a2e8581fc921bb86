"""Masks what W&B's SDK gathers by itself: the command, the git remote and, when it saves code, the diff."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from busylog._base.masking import masked, masked_diff

_GIT_SECONDS = 10
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/]*@")


def init(options: Mapping[str, Any], *, owns_process: bool) -> Any:
    """Calls `wandb.init`. The SDK has no way to mask a diff, so it is kept from git, and told the rest."""
    import wandb

    settings = options["settings"].model_copy()
    if (command := masked(sys.argv)) != sys.argv:
        if owns_process:
            sys.argv = command
        else:  # The script may yet read its arguments.
            settings.x_disable_meta = True
    chosen = wandb.Settings()
    chosen.update_from_env_vars(dict(os.environ))
    chosen.update_from_settings(settings)
    if chosen.disable_git or chosen.x_disable_machine_info:
        return wandb.init(**{**options, "settings": settings})
    settings.disable_git = True
    folders = (chosen.git_root, options.get("dir") or chosen.root_dir, os.curdir)
    root = next((each for each in folders if each and _git(each, "rev-parse", "--git-dir")), None)
    if root:
        commit = chosen.git_commit or _line(root, "rev-parse", "--verify", "HEAD")
        remote = chosen.git_remote_url or _line(root, "config", f"remote.{chosen.git_remote}.url")
        settings.git_commit = commit or None
        settings.git_remote_url = _LOGIN_IN_URL.sub("", remote) or None
    run = wandb.init(**{**options, "settings": settings})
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
