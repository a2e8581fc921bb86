"""Picks a run up where an earlier attempt stopped, or at one of its rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from busylog import Bus, fork, read
from busylog.integrations.wandb._counter import OPEN, ROWS
from busylog.integrations.wandb._run import Run
from busylog.journal.layouts import shown_axis, source_of
from busylog.subscribers import WandBCall
from busylog.subscribers.wandb.scripted import is_a_point, is_the_scripts, row_of


def _with_rows(folder: Path) -> Iterator[tuple[Any, int | None]]:
    """Gives each of the run's events, with the number of the script's row that it is in, if any."""
    has_counter = False
    event: Any
    for event in read(folder).events(script_rows=True):
        if isinstance(event, WandBCall):
            has_counter |= event.method == "init" and "counter" in event.arguments
            is_in_a_row = event.method in ("log", "json")
        else:
            has_counter |= getattr(event, "axis", None) == ROWS
            is_in_a_row = is_a_point(event) and is_the_scripts(event, has_counter=has_counter)
        yield event, row_of(event) if is_in_a_row else None


def _named_steps(folder: Path, last_row: int) -> dict[str, int]:
    """How far each `step_metric` and each writer had got by that row, or -1. The busiest comes first."""
    steps: dict[str, list[int]] = {}
    is_past = False
    for event, row in _with_rows(folder):
        is_past |= row is not None and row > last_row
        if source_of(getattr(event, "axis", "")):
            steps.setdefault(event.axis, [-1]).extend([] if is_past else [event.step])
    return {counter: max(steps[counter]) for counter in sorted(steps, key=lambda each: -len(steps[each]))}


def fork_at(parent: Path, folder: Path, last_row: int) -> Path:
    for counter, step in _named_steps(parent, last_row).items():
        if shown_axis(counter) != "step" and step >= 0:
            return fork(parent, folder, step=step, axis=shown_axis(counter))
    return fork(parent, folder, step=last_row)


def _go_back(bus: Bus, folder: Path, last_row: int) -> None:
    """Drops the later rows. The bus's own steps go back to where they were when that row was logged."""
    highest = kept = last_row
    for event, row in _with_rows(folder):
        if row is not None and row > last_row:
            break
        if row is not None:
            kept = highest if getattr(event, "axis", ROWS) != "step" else last_row
        elif is_a_point(event) and event.axis == "step" and event.guest is None:
            highest = max(highest, event.step or 0)
    for counter, step in _named_steps(folder, last_row).items():
        bus.rewind(step + 1, counter)
    if kept > last_row:
        bus.rewind(last_row + 1, ROWS)
    bus.rewind(kept + 1)
    bus.set_step(last_row + 1, ROWS)


def pick_up(run: Run, folder: Path, back_to: int | None) -> None:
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
        if getattr(event, "script_row", None) is not None:
            run._step_metrics.steps[event.axis] = event.step
    # Rows that share the last step that was kept are kept too.
    run._counter.cells[OPEN] = max(step, found_step if back_to is None else back_to + 1)
    run.resumed |= run.step > 0
    # A secret was stored masked, and the script must not take the mask for its value.
    run.config._items |= {key: each for key, each in (config | earlier.hparams).items() if each != "***"}
