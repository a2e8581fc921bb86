"""What `wandb.init` is given. The subscriber and the drop-in read and set `WANDB_*` variables only here."""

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

_SOURCES = {  # For each option, its field in the SDK's `Settings`, and its variable.
    "project": ("project", "WANDB_PROJECT"),
    "entity": ("entity", "WANDB_ENTITY"),
    "id": ("run_id", "WANDB_RUN_ID"),
    "name": ("run_name", "WANDB_NAME"),
    "group": ("run_group", "WANDB_RUN_GROUP"),
    "job_type": ("run_job_type", "WANDB_JOB_TYPE"),
    "mode": ("mode", "WANDB_MODE"),
    "dir": ("root_dir", "WANDB_DIR"),
    "notes": ("run_notes", "WANDB_NOTES"),
    "tags": ("run_tags", "WANDB_TAGS"),
    "resume": ("resume", "WANDB_RESUME"),
    "reinit": ("reinit", "WANDB_REINIT"),
    "program": ("program", "WANDB_PROGRAM"),
    "console": ("console", "WANDB_CONSOLE"),
    "sync_tensorboard": ("sync_tensorboard", "WANDB_SYNC_TENSORBOARD"),
    "sweep_id": ("sweep_id", "WANDB_SWEEP_ID"),
}

DESTINATION = ("project", "entity", "id", "name", "group", "job_type", "mode")
"""The options that say where a run goes and are no secret."""

INIT_OPTIONS = (
    *DESTINATION, "dir", "notes", "tags", "config", "config_exclude_keys", "config_include_keys",
    "allow_val_change", "force", "resume", "resume_from", "fork_from", "save_code", "settings",
)  # fmt: skip
"""Those of `wandb.init` that a config may give. They are listed so that checking them needs no import."""


def chosen(name: str, options: Mapping[str, Any]) -> Any:
    """An option's value. A sweep's agent comes first, then an argument, `settings`, and a variable."""
    if _is_the_agents(name):
        return variable(name)
    return options.get(name) or given_in(options.get("settings")).get(_SOURCES[name][0]) or variable(name)


def given_in(settings: Any) -> dict[str, Any]:
    """Takes the SDK's `Settings`, a dict of them, or None."""
    if isinstance(settings, Mapping):
        return dict(settings)
    return {field: getattr(settings, field) for field in getattr(settings, "model_fields_set", ())}


def variable(name: str) -> str | None:
    return os.environ.get(_SOURCES[name][1] if name in _SOURCES else f"WANDB_{name.upper()}") or None


def variable_with_a_key() -> str | None:
    return next(filter(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")), None)


def _is_the_agents(name: str) -> bool:
    return name in ("project", "entity", "id") and variable("sweep_id") is not None


def not_overruled(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the options that a sweep's agent sets, which the SDK would warn of."""
    return {name: value for name, value in options.items() if not _is_the_agents(name)}


def destination(options: Mapping[str, Any]) -> dict[str, str]:
    found = {name: chosen(name, options) for name in DESTINATION}
    return {name: value for name, value in found.items() if isinstance(value, str)}


def is_quiet() -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "true") for name in ("WANDB_SILENT", "WANDB_QUIET"))


def leave_the_sweep() -> None:
    if variable("sweep_id"):
        os.environ.pop("WANDB_SWEEP_ID")
        os.environ.pop("WANDB_RUN_ID", None)


def prepare_environment(run_dir: Path | None, *, owns_process: bool) -> None:
    """Keeps the SDK's files in the run's folder, and removes the variables that would mislead it."""
    if run_dir is not None:
        os.environ.setdefault("WANDB_DIR", str(run_dir))
        for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            os.environ.setdefault(name, str(run_dir / "wandb" / "cache"))
    if owns_process:
        os.environ.pop("WANDB_RESUME", None)  # The SDK would refuse to rewind beside it.
    os.environ.pop("WANDB_SERVICE", None)  # The script's service, from `wandb.login()`, may end too soon.
    os.environ.pop("WANDB_X_REQUIRE_LEGACY_SERVICE", None)  # An older `wandb agent` leaves it set.


def snapshot(given: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that means the same later, in another process and in another working folder."""
    options = {name: resolved(value) for name, value in given.items()}
    for name in ("dir", "config"):
        if options.get(name) and isinstance(options[name], str | os.PathLike):
            options[name] = located(options[name])
    if not isinstance(options.get("config"), Path | str | None):
        options["config"] = PlainCopier().mapping(options["config"])
    return options


def sweep_values() -> dict[str, Any]:
    return values_of(os.environ.get("WANDB_SWEEP_PARAM_PATH"))


def default_config_files() -> list[str]:
    """The files that the SDK reads by itself."""
    paths = ["config-defaults.yaml", *os.environ.get("WANDB_CONFIG_PATHS", "").split(",")]
    return list(filter(os.path.isfile, paths))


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
