"""Logs to Weights & Biases through its own SDK, in a child process."""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path
from secrets import token_hex
from typing import Any, ClassVar

import msgspec

from busylog._base.files import located
from busylog._base.masking import masked
from busylog.config.tree import plain
from busylog.errors import SubscriberError
from busylog.events import CHARTED, Alert, Event, File, Log, Metrics, Rewind, Status
from busylog.reading import read
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.wandb import options as init_options
from busylog.subscribers.wandb import receipts, starting
from busylog.subscribers.wandb.kind import WandBCall
from busylog.subscribers.wandb.options import INIT_OPTIONS as INIT_OPTIONS
from busylog.subscribers.wandb.options import chosen, destination, values_of
from busylog.subscribers.wandb.rows import UNNUMBERED, Rows, Sent, in_rows, is_in_a_row, last_intact
from busylog.subscribers.wandb.scripted import ScriptedRows, is_a_scripts_run
from busylog.subscribers.wandb.thinning import ThinnedRows

_SUMMARIES = ("min", "max", "mean", "first", "last", "none")
_WHILE_OPEN = ("_run", "_sent", "_uploads", "_rows")
_NO_KEY = ("No API key", "api_key not configured")
_EXIT_CODES: dict[Status, int] = {"finished": 0, "failed": 1, "crashed": 1, "interrupted": 255}


def _is_to_send_again(event: Event) -> bool:
    return isinstance(event, File) or (
        isinstance(event, WandBCall) and event.method in ("describe", "log_artifact")
    )


class WandB(Subscriber):
    """Logs metrics, media, hparams, files and alerts to Weights & Biases, through its SDK in a child process.

    Args:
        run: A live run from `wandb.init()`. It is logged to from a thread, and finishing it is left to you.
        summary: What W&B's summary keeps of a name or pattern, as in `{"val/loss": "min"}`. It may be "min",
            "max", "mean", "first", "last" or "none".
        log_code: True uploads the Python files under the working folder, and a path those under that folder.
            Virtual environments and hidden folders are left out.
        thin: A number of seconds. Of each such stretch, only a metric's lowest, highest and last value, and
            its first NaN or infinity, are sent. The journal keeps everything.
        scripted: Makes W&B's rows those of the drop-in's `wandb.log`, which sets this.
        **options: Passed to `wandb.init`, such as `project` and `mode`. The `WANDB_*` variables work too.
    """

    accepts: tuple[type[Event], ...] = (*CHARTED, File, Alert)
    separates_curves = True
    sync_options: ClassVar = {**dict.fromkeys(init_options.DESTINATION, str), "scripted": bool}
    write_interval = 1.0
    cursor_delay = 10.0  # Offline, `log` returns well before the SDK has written the row to its file.

    def __init__(
        self,
        *,
        run: Any = None,
        summary: Mapping[str, str] | None = None,
        log_code: bool | str | os.PathLike[str] = False,
        thin: float | None = None,
        scripted: bool = False,
        **options: Any,
    ) -> None:
        self._summary: dict[str, str] = plain(summary or {})
        for name, how in self._summary.items():
            if not set(str(how).split(",")) <= set(_SUMMARIES):
                raise SubscriberError(
                    f"the summary of {name!r} must be one of {', '.join(_SUMMARIES)}, not {how!r}"
                )
        if thin is not None and not (isinstance(thin, int | float) and thin > 0):
            raise SubscriberError(f"thin must be a number of seconds above 0, or None, not {thin!r}")
        if scripted and thin:
            raise SubscriberError("a script's own rows can't be thinned")
        self._is_scripted = self.takes_script_rows = bool(scripted)
        if scripted:
            self.accepts, self.tick_interval = (*self.accepts, WandBCall, Log), 1.0
        self._thin = thin
        self._code = log_code and located("." if log_code is True else log_code)
        if run is not None and options:
            raise SubscriberError(
                f"WandB takes a live run or options for a new one, not both: {sorted(options)}"
            )
        self.process = self._is_ours = run is None
        self._wandb_run = run
        self._is_given = run is not None
        self._options = init_options.snapshot(options)
        self._resume = chosen("resume", self._options) or "allow"  # The child process removes the variable.
        self._rows_found = 0
        self._built_at = time.time()
        self._pid = os.getpid()
        self._script = getattr(sys.modules.get("__main__"), "__file__", None)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what `open` made, as an earlier trial of a sweep may have opened this on a thread."""
        return {name: value for name, value in vars(self).items() if name not in _WHILE_OPEN}

    @property
    def config(self) -> dict[str, Any]:
        """A new dict of the `config` option with a sweep's values over it, in place of `wandb.config`."""
        live = self._wandb_run if self._is_given else self._namesake()
        over = init_options.sweep_values() if live is None else dict(live.config)
        return values_of(self._options.get("config")) | over

    @classmethod
    def options_for_sync(cls, run_dir: Path) -> dict[str, Any]:
        return {"dir": run_dir, "scripted": is_a_scripts_run(read(run_dir))}

    def declare_output(self) -> tuple[str, dict[str, Any]] | None:
        # A bus asks this as it takes the subscriber, which may have been built before the trial began.
        live = self._namesake()
        if not self._is_given and (live is not None or not self._is_ours):
            self._wandb_run, self.process, self._is_ours = live, live is None, live is None
        self.starts_anew = self.process and not any(map(self._options.get, ("resume_from", "fork_from")))
        # A job may be killed before any event shows that its rows are a script's.
        how = {"scripted": True} if self._is_scripted else {}
        return ("wandb", {**destination(self._options), **how}) if self._is_ours else None

    def _namesake(self) -> Any:
        """Gives the script's own `wandb.run` if it has our id, as two writers to one run would lose rows."""
        live = getattr(sys.modules.get("wandb"), "run", None)
        return live if live is not None and live.id == chosen("id", self._options) else None

    def open(self, run: Run) -> None:
        self._run = run
        try:
            sent = msgspec.convert(run.state.get("sent", {}), Sent)
        except msgspec.ValidationError:
            sent = Sent()
        if self._wandb_run is None:
            sent = self._start_or_replace(sent)
        elif not self._is_ours:
            self._wandb_run.config.setdefaults(masked(values_of(self._options.get("config"))))
            if unused := sorted(init_options.not_overruled(self._options).keys() - {"config", "id"}):
                run.warn(f"the script's own wandb.init() started this run, so pass {', '.join(unused)} there")
        if sent.id != self._wandb_run.id:
            # What came before is another run's, and must never be sent again to this one.
            before = self._count_events() if sent.id else 0
            sent = Sent(self._wandb_run.id, events=before, first=before, is_scripted=self._is_scripted)
        elif sent.is_scripted != self._is_scripted:  # The two ways count different events.
            count = self._count_events()
            sent = Sent(sent.id, sent.labels, sent.config, count, first=count, is_scripted=self._is_scripted)
        run.state["sent"] = self._sent = sent
        self._uploads = receipts.Uploads(sent, run.dir) if self._is_confirmable else None
        self._rows = self._new_rows()
        if self._code:
            self._wandb_run.log_code(str(self._code), exclude_fn=starting.is_not_the_projects)
        run.url = self._wandb_run.url if self._is_online else None
        earlier, whole = sent.folders, sent.pending.number if sent.pending else sent.events
        if self._is_confirmable:
            self.cursor_delay = 0  # On a resume, the service says how many rows it has.
            sent.folders = [*earlier, self._wandb_run.dir]
            sent.confirmed = receipts.events_on_service(sent, self._rows_found) if earlier else whole
            run.save_state()
        if self._is_confirmable and earlier:
            self._make_up_for(earlier)
        elif sent.pending:
            self._take_pending_again(whole)

    def _count_events(self) -> int:
        return sum(len(in_rows(events)) for events in self._run.history())

    def tick(self) -> None:
        self._rows.tick()

    def write(self, events: Sequence[Event]) -> None:
        if events and isinstance(events[0], Rewind):
            self.flush()
            self._rewind()
            return
        if self._uploads:
            events = list(map(self._uploads.kept, events))
        sent, count = self._sent, self._sent.events
        try:
            self._rows.log(events)
        except Exception:  # The batch will come again, and must not be counted twice.
            sent.events = count
            sent.landmarks[:] = [each for each in sent.landmarks if each.events <= count]
            raise

    def flush(self) -> None:
        self._rows.flush()
        if self._uploads is not None:
            self._uploads.note_arrivals()

    def close(self, status: Status) -> None:
        self._rows.finish(status)
        is_whole = not self._is_ours or self._finish(_EXIT_CODES[status])
        if self._uploads is not None:
            if not is_whole or self._sent.files:
                log = self._wandb_run.settings.log_internal
                raise ConnectionError(f"W&B did not take all of the run: see {log}")
            self._sent.folders.clear()

    def _new_rows(self) -> Rows:
        on_artifact = self._uploads.add if self._uploads else None
        if self._is_scripted:
            return ScriptedRows(self._wandb_run, self._sent, self._run, on_artifact, self._built_at)
        arguments = (self._wandb_run, self._sent, self._summary, self._run.warn, on_artifact)
        return ThinnedRows(*arguments, seconds=self._thin) if self._thin else Rows(*arguments)

    def _finish(self, exit_code: int = 0) -> bool:
        """Returns whether the SDK has delivered every row."""
        self._wandb_run.finish(exit_code=exit_code)
        if self._uploads is None:
            return True
        self._uploads.note_arrivals(10)  # Each answer is in by now, but the machine may be busy.
        return not receipts.gave_up(self._wandb_run)

    def _make_up_for(self, folders: list[str]) -> None:
        """Sends again whatever earlier attempts, which W&B never confirmed, may have failed to deliver."""
        files, self._sent.files = self._sent.files, []
        for events in self._run.history() if files else ():
            self.write([each for each in events if each.wall_time in files and not is_in_a_row(each)])
        receipts.upload_media_again(self._wandb_run, folders, self._run.dir)
        self._wandb_run.summary.update(self._sent.results)
        self._log_again_after(self._sent.confirmed)

    def _take_pending_again(self, skip: int) -> None:
        self._rows.seated_before = self._sent.seated.copy()
        self._log_again_after(skip)
        self._rows.seated_before = {}

    def _log_again_after(self, skip: int) -> None:
        self._sent.events = skip
        for events in map(in_rows, self._run.history()):
            # Metrics go in batches, and each other event alone.
            for _, batch in groupby(events[skip:], lambda event: type(event) is Metrics or id(event)):
                try:
                    self.write(list(batch))
                except Exception as error:  # One bad event must not block the rest.
                    self._run.warn(f"an event could not be sent again ({type(error).__name__})")
            skip = max(skip - len(events), 0)
        self.flush()

    @property
    def _is_confirmable(self) -> bool:
        return self._is_ours and self._is_online and self._wandb_run.settings.mode != "shared"

    @property
    def _is_online(self) -> bool:
        return not self._wandb_run.offline and not self._wandb_run.disabled

    def _start_or_replace(self, sent: Sent) -> Sent:
        """W&B never takes a deleted run's id again. So a new run starts, and is given everything."""
        identity = starting.identity(self._options, self._run, sent, self._resume)
        try:
            self._start(**identity)
            return sent
        except Exception as error:
            folder = chosen("dir", self._options) or ""
            if not receipts.was_deleted(error, folder, gone := identity["id"] or ""):
                raise
        self._start(id=f"{gone[:40]}-{token_hex(3)}")
        self._run.warn(f"the run {gone} was deleted in W&B, so all of it goes to {self._wandb_run.id}")
        others = (each for events in self._run.history() for each in events if not is_in_a_row(each))
        return msgspec.structs.replace(
            sent,
            id=self._wandb_run.id,
            deleted=[*sent.deleted, gone],
            is_scripted=self._is_scripted,
            confirmed=sent.first,
            landmarks=[],
            lent_from=UNNUMBERED,
            folders=[self._wandb_run.dir],
            files=[each.wall_time for each in others if _is_to_send_again(each)],
        )

    def _start(self, **identity: Any) -> None:
        init_options.prepare_environment(self._run.dir, owns_process=self.process)
        import wandb

        try:
            self._wandb_run = starting.start(
                self._options, identity, self._pid, self._script, owns_process=self.process
            )
            has_rows = self._wandb_run.resumed or identity.get("resume_from") or identity.get("fork_from")
            if self._is_confirmable and has_rows:
                starting.learn_step(self._wandb_run)
            self._rows_found = self._wandb_run.step if self._is_confirmable else 0
        except Exception as error:
            wandb.teardown()  # Else the SDK holds on to the run's id, and every later try fails.
            if not (isinstance(error, wandb.errors.UsageError) and any(no in str(error) for no in _NO_KEY)):
                raise
            self._run.warn(
                "there is no API key, so this run is logged offline. Run `wandb login` for the next one, "
                "and `wandb sync` to upload this one"
            )
            self._options["mode"] = "offline"
            self._start(**identity)

    def _rewind(self) -> None:
        """W&B can only cut off its last rows. So cut back to a row before anything dropped, and log again."""
        sent = self._sent
        intact = last_intact(sent.landmarks, self._run.history())
        kept, _, row, _ = sent.landmarks[intact - 1] if intact else (sent.first, 0, UNNUMBERED, 0)
        sent.confirmed = min(sent.confirmed, kept)
        self._rows.forget_pending()
        if intact < len(sent.landmarks):
            self._run.save_state()
            is_cut = row < UNNUMBERED and self._is_confirmable and not self._thin and self._cut_after(row)
            del sent.landmarks[intact:]
            if is_cut:
                held = receipts.events_on_service(sent, self._rows_found)
                self._run.save_state()  # The numbers of the later rows are about to mean other events.
                self._log_again_after(held)
                return
            self._rows.was_rewound = True
            self._run.warn(
                "the rewound points stay in W&B, though they are gone from the run's folder. W&B can drop "
                "points only online, on an account with rewind enabled, and not with run= or thin=, or back "
                "to the start"
            )
        self._go_on_without_a_cut(kept)

    def _go_on_without_a_cut(self, kept: int) -> None:
        """Counts the events that the rewind has left, and takes those again that had no row yet."""
        sent, newest = self._sent, None
        start, since = (
            (min(sent.pending.number, kept), sent.pending.wall_time) if sent.pending else (0, math.inf)
        )
        sent.events = 0
        for event in chain.from_iterable(map(in_rows, self._run.history())):
            if sent.events >= start and event.wall_time >= since:
                break
            sent.events, newest = sent.events + 1, event
        if newest and sent.events > kept:
            self._rows.add_landmark(newest.wall_time)
        if sent.pending:
            self._take_pending_again(sent.events)

    def _cut_after(self, row: int) -> bool:
        """Returns whether the service now has no later rows."""
        import wandb

        if not self._finish():  # Then the service may not even have that row.
            self._restart(resume="allow")
            return self._rows_found <= row + 1 or self._cut_after(row)
        try:
            self._restart(resume_from=f"{self._sent.id}?_step={row}")
        except wandb.Error:
            self._restart(resume="allow")
            return False
        return True

    def _restart(self, **how: str) -> None:
        self._start(id=self._sent.id, **how)
        self._rows = self._new_rows()
        self._sent.folders.append(self._wandb_run.dir)
