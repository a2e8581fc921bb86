"""Finds a run's id and folder, opens its bus, and picks up where an earlier attempt stopped."""

import logging
import os
import re
import secrets
import string
import sys
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from busylog import Bus, ConfigError, JournalError, RunExistsError, Subscriber, read
from busylog.integrations.wandb._mappings import default_settings
from busylog.integrations.wandb._run import Housekeeper, Run
from busylog.integrations.wandb._uncovered import not_covered
from busylog.subscribers import WandB, WandBCall

_VARIABLES = {
    "id": "WANDB_RUN_ID",
    "name": "WANDB_NAME",
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "group": "WANDB_RUN_GROUP",
    "job_type": "WANDB_JOB_TYPE",
    "notes": "WANDB_NOTES",
    "tags": "WANDB_TAGS",
    "mode": "WANDB_MODE",
    "resume": "WANDB_RESUME",
}
_IN_SETTINGS = {"id": "run_id", "name": "run_name", "group": "run_group"}
_MODES = {"dryrun": "offline", "run": "online"}


def open_run(
    options: dict[str, Any],
    config: dict[str, Any],
    others: Iterable[Subscriber],
    on_finish: Callable[[Run], None],
) -> Run:
    known = _in_effect(options)
    root = Path(options.get("dir") or Path(os.environ.get("WANDB_DIR", ""), "runs")).expanduser().absolute()
    is_named = known["id"] is not None
    resume, mode = "auto" if known["resume"] is True else known["resume"], known["mode"]
    if resume not in (None, "allow", "must", "never", "auto") or (resume == "must" and not is_named):
        raise ConfigError(f'resume must be "allow", "never", "auto", or "must" with an id, not {resume!r}')
    if not is_named and resume == "auto":
        known["id"] = _last_unfinished(root)
    known["id"] = run_id = known["id"] or "".join(
        secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8)
    )
    earlier = _folder_of(root, run_id) if mode != "disabled" else None
    if earlier and resume == "never":
        raise RunExistsError(f'{earlier} holds the run {run_id!r}, and resume="never" was asked for')
    if earlier and resume is None:
        logging.getLogger("busylog").warning(
            'busylog: continuing %s. Pass resume="allow" to mean it', earlier
        )
    label = re.sub(r"[^\w.=+-]+", "-", known["name"] or "").strip(".-").encode()[:100].decode(errors="ignore")
    folder = earlier or root / (f"{label}@" * bool(label) + _in_a_path(run_id))
    on_the_service = resume if resume in ("must", "never") and not earlier else None
    options = options | {"id": run_id, "dir": folder, "mode": mode, "resume": on_the_service}
    bus = Bus(
        folder,
        [WandB(**options), keeper := Housekeeper(), *others],
        enabled=mode != "disabled",
        ranks="local",
    )
    facts = known | {"name": known["name"] or run_id, "sweep_id": os.environ.get("WANDB_SWEEP_ID")}
    facts |= {"offline": mode == "offline", "disabled": not bus.enabled, "resumed": bool(earlier)}
    run = Run(bus, facts, on_finish)
    # W&B may have more of the run than this folder, as when the job has moved to another machine.
    asks = bus.enabled and mode != "offline" and bool(earlier or (is_named and resume not in (None, "never")))
    bus.emit(WandBCall("init", {"asks": asks}))
    if asks and (report := bus.flush()).subscribers["WandB"].error and resume == "must" and not earlier:
        run.finish(1)
        raise JournalError(
            f"the run {run_id!r} is neither in {root} nor to be had from W&B: {report.problems[0]}"
        )
    if bus.enabled and (earlier or asks):
        _pick_up(run, folder)
    if described := {name: known[name] for name in ("notes", "tags") if known[name]}:
        bus.emit(WandBCall("describe", described))  # For `busylog sync`, which doesn't get the options.
    keeper.commit = run._commit
    run.config.update(default_settings() | config)
    if bus.enabled and not any(
        os.environ.get(f"WANDB_{name}", "").lower() in ("1", "true") for name in ("SILENT", "QUIET")
    ):
        print(f"The run's folder is {folder}", file=sys.stderr)
    return run


def _in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """An argument comes before `settings`, and those before a variable. In a sweep, its agent comes first."""
    settings = options.get("settings") or {}
    if not isinstance(settings, dict):
        settings = {name: getattr(settings, name) for name in settings.model_fields_set}
    known: dict[str, Any] = {}
    for name, variable in _VARIABLES.items():
        is_the_agents = name in ("id", "project", "entity") and os.environ.get("WANDB_SWEEP_ID")
        given = None if is_the_agents else options.get(name) or settings.get(_IN_SETTINGS.get(name, name))
        known[name] = given or os.environ.get(variable) or None
    known["mode"] = _MODES.get(known["mode"], known["mode"])
    tags = known["tags"] or ()
    known["tags"] = tuple(filter(None, tags.split(",") if isinstance(tags, str) else tags))
    if known["mode"] == "shared":
        raise not_covered("shared", "the mode ")
    if known["mode"] not in (None, "online", "offline", "disabled"):
        raise ConfigError(f'mode must be "online", "offline" or "disabled", not {known["mode"]!r}')
    for name, forbidden in (("id", r"[:;,#?/'\\]|^\s|\s$"), ("project", r"[/\\#?%:]")):
        if known[name] is not None and (found := re.search(forbidden, known[name])):
            raise ConfigError(f"W&B takes no {found[0]!r} in the {name} {known[name]!r}")
    return known


def _in_a_path(run_id: str) -> str:
    return re.sub(r"^\.", "%2E", quote(run_id, safe=""))


def _journals(root: Path) -> list[Path]:
    return list(root.glob("*/journal.busylog"))


def _folder_of(root: Path, run_id: str) -> Path | None:
    folders = (journal.parent for journal in _journals(root))
    return next((each for each in folders if each.name.rpartition("@")[2] == _in_a_path(run_id)), None)


def _last_unfinished(root: Path) -> str | None:
    """As for the SDK, only the newest run counts."""
    newest = max(_journals(root), key=os.path.getmtime, default=None)
    if newest is None or (run := read(newest.parent)).status in ("finished", "running"):
        return None
    is_ours = any(isinstance(event, WandBCall) for event in islice(run.events(), 10))
    return unquote(newest.parent.name.rpartition("@")[2]) if is_ours else None


def _pick_up(run: Run, folder: Path) -> None:
    run.bus.flush(subscribers=False)
    earlier, step, config = read(folder), 0, {}
    for event in earlier.events():
        if isinstance(event, WandBCall) and event.method == "found":
            step, config = max(step, event.arguments["step"]), event.arguments["config"]
        elif event.guest is None and getattr(event, "axis", "step") == "step":
            step = max(step, -1 if (at := getattr(event, "step", None)) is None else at + 1)
    run._step = run._committed = step
    run.resumed |= step > 0
    run.config._items |= config | earlier.hparams
    run.summary._given |= earlier.results
