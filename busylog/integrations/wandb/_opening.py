"""Finds a run's id and folder, opens its bus, and picks up where an earlier attempt stopped."""

import logging
import os
import re
import secrets
import shlex
import string
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import busylog
from busylog import Bus, ConfigError, JournalError, RunExistsError, RunLockedError, Subscriber, fork, read
from busylog.integrations.wandb._counter import OPEN, ROWS
from busylog.integrations.wandb._housekeeper import Housekeeper
from busylog.integrations.wandb._mappings import settings_in
from busylog.integrations.wandb._run import Run, checked_description
from busylog.integrations.wandb._uncovered import not_covered
from busylog.subscribers import Console, WandB, WandBCall
from busylog.subscribers.wandb.options import DESTINATION, chosen, default_config_files, is_quiet, variable
from busylog.subscribers.wandb.scripted import is_a_point, is_a_scripts_run, is_the_scripts

logger = logging.getLogger("busylog")
_MODES = {"dryrun": "offline", "run": "online"}


def open_run(
    options: dict[str, Any],
    config: dict[str, Any],
    others: Iterable[Subscriber],
    on_finish: Callable[[Run], None],
) -> Run:
    known, back_to = _in_effect(options), _moment(options, "resume_from")[1]
    root = Path(options.get("dir") or Path(variable("dir") or "", "runs")).expanduser().absolute()
    is_expected = known["id"] is not None and known["resume"] not in (None, "never")
    if known["id"] is None and known["resume"] == "auto":
        known["id"] = _last_unfinished(root)
    earlier = _earlier_folder(root, known) if known["id"] and known["mode"] != "disabled" else None
    known["id"] = known["id"] or _new_id()
    if back_to is not None and not earlier and known["mode"] != "disabled":
        raise not_covered("resume_from", "this ")
    folder = earlier or root / _folder_name(known["name"], known["id"])

    for_the_sdk = {name: each for name, each in options.items() if name != "resume_from"}
    parent_id, last_row = _moment(options, "fork_from")
    if parent_id and known["mode"] != "disabled" and (parent := _folder_of(root, parent_id)):
        del for_the_sdk["fork_from"]  # W&B is sent the fork's history, so it needs no preview feature.
        earlier = earlier or fork(parent, folder, step=last_row)
    for_the_sdk |= {"id": known["id"], "dir": folder, "mode": known["mode"], "tags": known["tags"]}
    for_the_sdk["resume"] = known["resume"] if known["resume"] in ("must", "never") and not earlier else None
    subscribers = [WandB(scripted=True, **for_the_sdk), keeper := Housekeeper(), *others]
    if not any(isinstance(each, Console) for each in subscribers):
        subscribers.append(console := Console())
        console.accepts = (busylog.Alert, busylog.Log, busylog.Progress)  # The script prints its metrics.
    try:
        bus = Bus(folder, subscribers, enabled=known["mode"] != "disabled", ranks="local")
    except RunLockedError:
        raise RunLockedError(
            f"another process is writing to {folder}. In a job of many ranks, call init on rank 0 alone, or "
            "give each rank an id of its own. Any other process can add to the run with busylog.Bus.attach"
        ) from None
    facts = known | {"name": known["name"] or known["id"], "resumed": bool(earlier)}
    facts |= {"offline": known["mode"] == "offline", "disabled": not bus.enabled}
    run = Run(bus, facts, on_finish)
    if session := bus._live:
        if earlier and known["resume"] == "auto":
            session.loop.order(session.loop.continuity.note_restart)
        # W&B may have more of the run than this folder, as when the job has moved to another machine.
        asks = not run.offline and bool(earlier or is_expected or parent_id)
        _announce(run, asks, must_exist=for_the_sdk["resume"] == "must")
        if earlier or asks:
            _pick_up(run, folder, back_to)
        if not is_quiet():
            upload = f". To upload it: wandb sync {shlex.quote(str(folder))}/wandb/offline-run-*"
            print(f"The run's folder is {folder}{upload if run.offline else ''}", file=sys.stderr)
        if chosen("console", options) != "off":
            bus.capture_output()
    keeper.commit, keeper.link_saved = run._commit, run._link_saved
    defaults = {key: value for path in default_config_files() for key, value in settings_in(path).items()}
    run.config.update(defaults | config)
    return run


def _announce(run: Run, asks: bool, must_exist: bool) -> None:
    """Tells the subscriber that a script numbers the rows. If it `asks`, it waits for the answer."""
    run.bus.emit(WandBCall("init", {"asks": asks, "counter": ROWS}))
    if described := {name: getattr(run, name) for name in ("notes", "tags") if getattr(run, name)}:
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
    known |= {name: checked_description(name, known[name]) for name in ("name", "notes", "tags")}
    if "resume_from" in options:
        known |= {"id": options["resume_from"].partition("?")[0], "resume": "must"}
    known["resume"] = resume = "auto" if known["resume"] is True else known["resume"]
    if resume not in (None, "allow", "must", "never", "auto") or (resume == "must" and known["id"] is None):
        raise ConfigError(f'resume must be "allow", "never", "auto", or "must" with an id, not {resume!r}')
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


def _with_rows(folder: Path) -> Iterator[tuple[Any, int | None]]:
    """Gives each of the run's events, with the number of the script's row that it is in, if any."""
    has_counter = False
    event: Any
    for event in read(folder).events(script_rows=True):
        if isinstance(event, WandBCall):
            has_counter |= event.method == "init" and "counter" in event.arguments
            is_in_a_row = event.method == "log"
        else:
            has_counter |= getattr(event, "axis", None) == ROWS
            is_in_a_row = is_a_point(event) and is_the_scripts(event, has_counter=has_counter)
        yield event, event.step if is_in_a_row else None


def _go_back(bus: Bus, folder: Path, last_row: int) -> None:
    """Drops the later rows. The bus's own steps go back to where they were when that row was logged."""
    highest = kept = last_row
    for event, row in _with_rows(folder):
        if row is not None and row > last_row:
            break
        if row is not None:
            kept = highest if getattr(event, "axis", ROWS) == ROWS else last_row
        elif is_a_point(event) and event.axis == "step" and event.guest is None:
            highest = max(highest, event.step or 0)
    if kept > last_row:
        bus.rewind(last_row + 1, ROWS)
    bus.rewind(kept + 1)
    bus.set_step(last_row + 1, ROWS)


def _pick_up(run: Run, folder: Path, back_to: int | None) -> None:
    if back_to is not None:
        _go_back(run.bus, folder, back_to)
    run.bus.flush(subscribers=False)
    earlier, step, found_step, config = read(folder), 0, 0, {}
    for event, row in _with_rows(folder):
        if isinstance(event, WandBCall) and event.method == "found":
            found_step, config = event.arguments["step"], event.arguments["config"]
        elif row is not None or not is_a_point(event):
            step = step if row is None else max(step, row + 1)
            run.summary._note(event)
    run._counter.cells[OPEN] = max(step, found_step) if back_to is None else back_to + 1
    run.resumed |= run.step > 0
    # A secret was stored masked, and the script must not take the mask for its value.
    run.config._items |= {key: each for key, each in (config | earlier.hparams).items() if each != "***"}
