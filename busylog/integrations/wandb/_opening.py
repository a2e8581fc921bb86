"""Finds a run's id and folder, opens its bus, and picks up where an earlier attempt stopped."""

import logging
import os
import re
import secrets
import shlex
import string
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from busylog import Bus, ConfigError, JournalError, RunExistsError, RunLockedError, Subscriber, read
from busylog._base import intercepting
from busylog._base.text import printable
from busylog.integrations import _jobs
from busylog.integrations.boards import _training
from busylog.integrations.wandb._counter import ROWS
from busylog.integrations.wandb._errors import NotCoveredError
from busylog.integrations.wandb._housekeeper import Housekeeper, Listener
from busylog.integrations.wandb._mappings import settings_in
from busylog.integrations.wandb._resuming import fork_at, pick_up
from busylog.integrations.wandb._run import Run, checked_description
from busylog.subscribers import TensorBoard, WandB, WandBCall
from busylog.subscribers.wandb.options import DESTINATION, chosen, default_config_files, is_quiet, variable
from busylog.subscribers.wandb.scripted import is_a_scripts_run

logger = logging.getLogger("busylog")
_MODES = {"dryrun": "offline", "run": "online"}
_RANK_0_SECONDS = 10.0


def open_run(
    options: dict[str, Any],
    config: dict[str, Any],
    others: Iterable[Subscriber],
    on_finish: Callable[[Run], None],
) -> Run:
    known = _in_effect(options)
    root = Path(options.get("dir") or Path(variable("dir") or "", "runs")).expanduser().absolute()
    is_enabled, is_named = known["mode"] != "disabled", known["id"] is not None
    facts = known | {"offline": known["mode"] in ("offline", "local"), "disabled": not is_enabled}
    facts |= {name: facts[name] or "" for name in ("group", "job_type")}
    rank = _jobs.rank() if is_named and is_enabled else None
    if rank is not None and (folder := _of_another_rank(root, known["id"], _RANK_0_SECONDS if rank else 0)):
        run = Run(Bus.attach(folder, name=f"rank{rank}"), facts | {"resumed": False}, on_finish, rank)
    else:
        run = _own_run(root, options, facts, list(others), on_finish)
    defaults = {key: value for path in default_config_files() for key, value in settings_in(path).items()}
    run.config.update(defaults | config)
    return run


def _of_another_rank(root: Path, run_id: str, seconds: float) -> Path | None:
    """Every rank may have the same id, or each its own. So the others give rank 0 some time to take it."""
    until = time.monotonic() + seconds
    while True:
        if folder := _folder_of(root, run_id):
            with suppress(JournalError):  # It is just being made.
                if read(folder).status == "running" and not _jobs.is_open_here(folder):
                    return folder
        if time.monotonic() >= until:
            return None
        time.sleep(0.1)


def _own_run(
    root: Path,
    options: dict[str, Any],
    facts: dict[str, Any],
    others: list[Subscriber],
    on_finish: Callable[[Run], None],
) -> Run:
    is_enabled, back_to = not facts["disabled"], _moment(options, "resume_from")[1]
    is_expected = facts["id"] is not None and facts["resume"] not in (None, "never")
    if facts["id"] is None and facts["resume"] == "auto":
        facts["id"] = _last_unfinished(root)
    earlier = _earlier_folder(root, facts) if facts["id"] and is_enabled else None
    facts["id"] = facts["id"] or _new_id()
    if back_to is not None and not earlier and is_enabled:
        raise NotCoveredError("resume_from needs the run's folder, in `runs` or the `dir` that you pass")
    folder = earlier or root / _folder_name(facts["name"], facts["id"])

    for_the_sdk = {name: each for name, each in options.items() if name != "resume_from"}
    parent_id, last_row = _moment(options, "fork_from")
    if parent_id and last_row is not None and is_enabled and (parent := _folder_of(root, parent_id)):
        del for_the_sdk["fork_from"]  # W&B is sent the fork's history, so it needs no preview feature.
        earlier = earlier or fork_at(parent, folder, last_row)
    if is_enabled:
        _training.make_way()
    for_the_sdk |= {"id": facts["id"], "dir": folder, "mode": facts["mode"], "tags": facts["tags"]}
    for_the_sdk["resume"] = facts["resume"] if facts["resume"] in ("must", "never") and not earlier else None
    if facts["mode"] != "local":
        others.insert(0, WandB(scripted=True, **for_the_sdk))
    elif not any(isinstance(each, TensorBoard) for each in others):
        others.insert(0, TensorBoard())
    bus = _bus_for(folder, [*others, keeper := Housekeeper()], is_enabled)
    run = Run(bus, facts | {"resumed": bool(earlier), "disabled": not bus.enabled}, on_finish)
    if session := bus._live:
        if earlier and facts["resume"] == "auto":
            session.loop.order(session.loop.continuity.note_restart)
        session.loop.add_feature(Listener(run._answers.update))
        # W&B may have more of the run than this folder, as when the job has moved to another machine.
        asks = not run.offline and bool(earlier or is_expected or parent_id)
        _announce(run, asks, must_exist=for_the_sdk["resume"] == "must")
        if given := {name: facts[name] for name in ("tags", "notes", "group") if facts[name]}:
            run._labels.store(given)
        run._catch_up()
        if earlier or asks:
            pick_up(run, folder, back_to)
        upload = f". To upload it: wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*"
        if not is_quiet():
            text = f"The run's folder is {folder}{upload if facts['mode'] == 'offline' else ''}"
            print(printable(text), file=sys.stderr)
        if chosen("console", options) != "off":
            bus.capture_output()
    keeper.commit, keeper.catch_up = run._commit, run._catch_up
    return run


def _bus_for(folder: Path, subscribers: list[Subscriber], is_enabled: bool) -> Bus:
    try:
        return _jobs.open_bus(folder, subscribers, enabled=is_enabled)
    except RunLockedError:
        raise RunLockedError(
            f"another process is writing to {folder}. It can add to the run with busylog.Bus.attach"
        ) from None


def _announce(run: Run, asks: bool, must_exist: bool) -> None:
    """Tells the subscriber that a script numbers the rows. If it `asks`, it waits for the answer."""
    run.bus.emit(WandBCall("init", {"asks": asks, "counter": ROWS}))
    if described := {name: vars(run)[name] for name in ("notes", "tags") if vars(run)[name]}:
        run.bus.emit(WandBCall("describe", described))  # For `busylog sync`, which doesn't get the options.
    if asks and (error := run.bus.flush().subscribers["WandB"].error) and must_exist:
        run.finish(1)
        raise JournalError(f"the run {run.id!r} has no folder here, and W&B can't resume it: {error}")


def _moment(options: dict[str, Any], name: str) -> tuple[str, int] | tuple[None, None]:
    """The run's id and the step in `resume_from` or `fork_from`."""
    if name not in options:
        return None, None
    if not (found := re.fullmatch(r"(.+)\?_step=(\d+)", options[name])):
        raise ConfigError(f'{name} must be like "ID?_step=200", not {options[name]!r}')
    return found[1], int(found[2])


def _in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """Checks the options now, as the SDK would refuse them only in the background."""
    known = {name: chosen(name, options) for name in (*DESTINATION, "notes", "tags", "resume", "sweep_id")}
    known["mode"] = _MODES.get(known["mode"], known["mode"])
    if (terms := intercepting.terms()) and terms.is_local and known["mode"] != "disabled":
        known["mode"] = "local"
    known |= {name: checked_description(name, known[name]) for name in ("name", "notes", "tags")}
    if "resume_from" in options:
        known |= {"id": options["resume_from"].partition("?")[0], "resume": "must"}
    known["resume"] = resume = "auto" if known["resume"] is True else known["resume"]
    if resume not in (None, "allow", "must", "never", "auto") or (resume == "must" and known["id"] is None):
        raise ConfigError(f'resume must be "allow", "never", "auto", or "must" with an id, not {resume!r}')
    if known["mode"] == "shared":
        raise NotCoveredError("the mode shared needs the real SDK. Other processes can use Bus.attach")
    if known["mode"] not in (None, "online", "offline", "local", "disabled"):
        raise ConfigError(f'mode must be "online", "offline", "local" or "disabled", not {known["mode"]!r}')
    for name, forbidden in (("id", r"[:;,#?/'\\]|^\s|\s$"), ("project", r"[/\\#?%:]")):
        if known[name] is not None and (found := re.search(forbidden, known[name])):
            raise ConfigError(f"W&B takes no {found[0]!r} in the {name} {known[name]!r}")
    return known


def _in_a_path(run_id: str) -> str:
    return re.sub(r"^\.", "%2E", quote(run_id, safe=""))


def _journals(root: Path) -> list[Path]:
    return list(root.glob("*/journal.busylog"))


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(8))


def _folder_name(name: str | None, run_id: str) -> str:
    label = re.sub(r"[^\w.=+-]+", "-", name or "").strip(".-").encode()[:100].decode(errors="ignore")
    return f"{label}@{_in_a_path(run_id)}" if label else _in_a_path(run_id)


def _folder_of(root: Path, run_id: str) -> Path | None:
    folders = (journal.parent for journal in _journals(root))
    return next((each for each in folders if each.name.rpartition("@")[2] == _in_a_path(run_id)), None)


def _earlier_folder(root: Path, known: dict[str, Any]) -> Path | None:
    found = _folder_of(root, known["id"])
    if found and known["resume"] == "never":
        raise RunExistsError(f'{found} holds the run {known["id"]!r}, and resume="never" was asked for')
    if found and known["resume"] is None:
        logger.warning('busylog: continuing %s, which has this id. Pass resume="allow" if you mean to', found)
    return found


def _last_unfinished(root: Path) -> str | None:
    """As for the SDK, only the newest run counts."""
    newest = max(_journals(root), key=os.path.getmtime, default=None)
    if newest is None or (run := read(newest.parent)).status in ("finished", "running"):
        return None
    is_ours = is_a_scripts_run(run)
    return unquote(newest.parent.name.rpartition("@")[2]) if is_ours else None
