"""What `wandb.init` is given: by the script, by `WANDB_*` variables, and by a sweep's agent."""

import os
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from busylog._base.files import located
from busylog.capture.plain import PlainCopier
from busylog.config.tree import resolved
from busylog.errors import SubscriberError

VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "id": "WANDB_RUN_ID",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "job_type": "WANDB_JOB_TYPE",
    "mode": "WANDB_MODE",
}
"""The options that say where a run goes and are no secret, with their environment variables."""

INIT_OPTIONS = (
    *VARIABLES, "dir", "notes", "tags", "config", "config_exclude_keys", "config_include_keys",
    "allow_val_change", "force", "resume", "resume_from", "fork_from", "save_code", "settings",
)  # fmt: skip
"""Those of `wandb.init` that a config may give. They are listed so that checking them needs no import."""

_THE_AGENTS = ("project", "entity", "id")


def snapshot(given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that means the same later, in another process and in another working folder."""
    options = {name: resolved(value) for name, value in given.items()}
    for name in ("dir", "config"):
        if options.get(name) and isinstance(options[name], str | os.PathLike):
            options[name] = located(options[name])
    if not isinstance(options.get("config"), Path | str | None):
        options["config"] = PlainCopier().mapping(options["config"])
    return options


def is_trial() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def in_effect(options: Mapping[str, Any]) -> dict[str, Any]:
    """In a sweep, the agent's variables say where the run goes, whatever the script says."""
    overruled = _THE_AGENTS if is_trial() else ()
    return {name: value for name, value in options.items() if name not in overruled}


def destination(options: Mapping[str, Any]) -> dict[str, str]:
    found = {name: in_effect(options).get(name) or os.environ.get(key) for name, key in VARIABLES.items()}
    return {name: value for name, value in found.items() if isinstance(value, str)}


def values_of(config: Mapping[str, Any] | str | Path | None) -> dict[str, Any]:
    """A path is that of a file in W&B's own form, which is how an agent passes a trial's values."""
    if not config:
        return {}
    if isinstance(config, Mapping):
        return deepcopy(dict(config))
    try:
        entries = yaml.safe_load(Path(config).read_text()) or {}
        return {name: entry["value"] for name, entry in entries.items() if name != "wandb_version"}
    except (OSError, ValueError, yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
        raise SubscriberError(
            f"{config} can't be read as a config of W&B's, in which each name has a `value`: {error!r}"
        ) from None
