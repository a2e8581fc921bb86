"""Logs to Weights & Biases through its own SDK, in a child process."""

import os
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec

from busylog.capture.plain import PlainCopier
from busylog.config.tree import plain, resolved
from busylog.errors import SubscriberError
from busylog.events import CHARTED, Alert, Event, File, Metrics, Rewind, Status
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.wandb import receipts
from busylog.subscribers.wandb.rows import UNNUMBERED, Rows, Sent, in_rows, last_intact
from busylog.subscribers.wandb.thinning import Thinner

_VARIABLES = {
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
    *(
        "project",
        "entity",
        "dir",
        "id",
        "name",
        "notes",
        "tags",
        "config",
        "config_exclude_keys",
        "config_include_keys",
    ),
    *(
        "allow_val_change",
        "group",
        "job_type",
        "mode",
        "force",
        "resume",
        "resume_from",
        "fork_from",
        "save_code",
        "settings",
    ),
)
"""Those of `wandb.init` that a config may give. They are listed so that checking them needs no import."""

_SUMMARIES = ("min", "max", "mean", "first", "last", "none")
_BRANCHING = ("resume", "resume_from", "fork_from")
_EXIT_CODES: dict[Status, int] = {"finished": 0, "failed": 1, "crashed": 1, "interrupted": 255}


def _is_not_the_projects(path: str, root: str) -> bool:
    """Whether a file is in a virtual environment, a hidden folder or W&B's own."""
    return any(
        folder.name.startswith(".")
        or folder.name in ("wandb", "site-packages", "node_modules")
        or any((root / folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
        for folder in Path(path).relative_to(root).parents[:-1]
    )


class WandB(Subscriber):
    """Options pass through to `wandb.init`, and `WANDB_*` variables work as they do there.

    `summary` says what to keep of a name or pattern, as in {"val/loss": "min"}. `log_code` uploads the
    Python files under the working folder, or under the one given. `thin` is a number of seconds, of each of
    which only a metric's extremes, first NaN and last value are sent.

    Given a live `run`, it logs to that one from a thread instead, and leaves finishing it to its owner.
    """

    accepts = (*CHARTED, File, Alert)
    sync_options = dict.fromkeys(_VARIABLES, str)
    write_interval = 1.0
    cursor_delay = 10.0  # Offline, `log` returns well before the SDK has written the row to its file.

    def __init__(
        self,
        *,
        run: Any = None,
        summary: Mapping[str, str] | None = None,
        log_code: bool | str | os.PathLike[str] = False,
        thin: float | None = None,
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
        self._thinner = Thinner(thin) if thin else None
        self._code = log_code and Path("." if log_code is True else log_code).absolute()
        options = {name: resolved(value) for name, value in options.items()}
        if run is not None and options:
            raise SubscriberError(
                f"WandB takes a live run or options for a new one, not both: {sorted(options)}"
            )
        if not isinstance(options.get("config"), str | None):
            options["config"] = PlainCopier().mapping(options["config"])
        self.process = run is None
        self._wandb_run, self._options = run, options
        self._is_ours, self._rows_found = run is None, 0
        self._newest: Event | None = None
        self._script = (os.getpid(), getattr(sys.modules.get("__main__"), "__file__", None))

    def open(self, run: Run) -> None:
        self._run = run
        try:
            sent = msgspec.convert(run.state.get("sent", {}), Sent)
        except msgspec.ValidationError:
            sent = Sent()
        if self._wandb_run is None:
            wanted = self._options.get("id") or os.environ.get("WANDB_RUN_ID")
            if run.group is not None:
                wanted = wanted and f"{wanted}-rank{run.rank}"
                self._options.setdefault("group", os.environ.get("WANDB_RUN_GROUP", run.group))
                self._options.setdefault("name", os.environ.get("WANDB_NAME", f"{run.group}-rank{run.rank}"))
            branches = any(self._options.get(option) for option in _BRANCHING)
            if sent.id and wanted in (None, sent.id):
                self._start(id=sent.id, resume="allow")
            elif branches:
                self._start(id=wanted, **{option: self._options.get(option) for option in _BRANCHING})
            else:
                twin = "" if run.name == "WandB" else f"{crc32(run.name.encode()):08x}"
                self._start(id=wanted or run.id + twin, resume=os.environ.get("WANDB_RESUME", "allow"))
        if sent.id != self._wandb_run.id:
            sent = Sent(self._wandb_run.id)
        run.state["sent"] = self._sent = sent
        self._uploads = receipts.Uploads(sent) if self._is_confirmable else None
        self._rows = self._new_rows()
        if self._code:
            self._wandb_run.log_code(str(self._code), exclude_fn=_is_not_the_projects)
        run.url = self._wandb_run.url if self._is_online else None
        if self._is_confirmable:
            self.cursor_delay = 0  # The service itself says what has to come again.
            earlier, sent.folders = sent.folders, [*sent.folders, self._wandb_run.dir]
            sent.confirmed = receipts.events_on_service(sent, self._rows_found) if earlier else sent.events
            run.save_state()
            if earlier:
                self._make_up_for(earlier)

    def write(self, events: Sequence[Event]) -> None:
        if events and isinstance(events[0], Rewind):
            self.flush()
            self._rewind()
            return
        sent, count = self._sent, self._sent.events
        try:
            kept = self._thinner.add(events) if self._thinner else events
            self._rows.log(kept, is_thinned=bool(self._thinner))
        except Exception:  # The batch will come again, and must not be counted twice.
            sent.events, sent.landmarks[:] = count, [each for each in sent.landmarks if each.events <= count]
            raise
        if self._thinner and (counted := in_rows(events)):
            sent.events, self._newest = count + len(counted), counted[-1]

    def flush(self) -> None:
        if self._uploads is not None:
            self._uploads.note_arrivals()
        if (thinner := self._thinner) is None:
            return
        self._rows.log(thinner.release(), is_thinned=True)
        if self._newest:
            self._rows.add_landmark(self._newest.wall_time)
            self._newest = None
        if thinner.dropped:
            self._sent.thinned, thinner.dropped = self._sent.thinned + thinner.dropped, 0
            self._wandb_run.summary["busylog/thinned"] = self._sent.thinned
            self._run.warn("metrics come fast enough to be thinned, as asked. The journal has them all")

    def close(self, status: Status) -> None:
        is_whole = not self._is_ours or self._finish(_EXIT_CODES[status])
        if self._uploads is not None:
            if not is_whole or self._sent.files:
                log = self._wandb_run.settings.log_internal
                raise ConnectionError(f"W&B did not take all of the run: see {log}")
            self._sent.folders.clear()

    def _new_rows(self) -> Rows:
        on_artifact = self._uploads.add if self._uploads else None
        return Rows(self._wandb_run, self._sent, self._summary, self._run.warn, on_artifact)

    def _finish(self, exit_code: int = 0) -> bool:
        """Returns whether the SDK has delivered every row."""
        self._wandb_run.finish(exit_code=exit_code)
        if self._uploads is None:
            return True
        self._uploads.note_arrivals(10)  # Each answer is in by now, but the machine may be busy.
        return not receipts.gave_up(self._wandb_run)

    def _make_up_for(self, folders: list[str]) -> None:
        """Sends again what attempts that ended with no confirmation may not have delivered."""
        files, self._sent.files = self._sent.files, []
        for events in self._run.history() if files else ():
            self._rows.log(
                [event for event in events if isinstance(event, File) and event.wall_time in files]
            )
        receipts.upload_media_again(self._wandb_run, folders, self._run.dir)
        self._wandb_run.summary.update(self._sent.results)
        self._log_again_after(self._sent.confirmed)

    def _log_again_after(self, skip: int) -> None:
        self._sent.events = skip
        for events in map(in_rows, self._run.history()):
            # Metrics go in batches, and each other event alone.
            for _, batch in groupby(events[skip:], lambda event: type(event) is Metrics or id(event)):
                try:
                    self.write(list(batch))
                except Exception as error:  # Such as one that was set aside. It must not bar the rest.
                    self._run.warn(f"an event could not be sent again ({type(error).__name__})")
            skip = max(skip - len(events), 0)
        self.flush()

    @property
    def _is_confirmable(self) -> bool:
        return self._is_ours and self._is_online and self._wandb_run.settings.mode != "shared"

    @property
    def _is_online(self) -> bool:
        return not self._wandb_run.offline and not self._wandb_run.disabled

    def _start(self, **identity: Any) -> None:
        options = {name: value for name, value in self._options.items() if name not in _BRANCHING}
        if self._run.dir is not None:  # This is a process of our own, so its environment is ours to set.
            os.environ.setdefault("WANDB_DIR", str(self._run.dir))
            for variable in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
                os.environ.setdefault(variable, str(self._run.dir / "wandb" / "cache"))
        os.environ.pop("WANDB_SERVICE", None)  # The script's own, after `wandb.login()`, may end before ours.
        import wandb

        # The run should describe the training script, and not this process.
        pid, script = self._script
        settings = wandb.Settings(x_stats_pid=pid, console="off", quiet=True)
        if script and "WANDB_PROGRAM" not in os.environ:
            settings.program = script
        given = options.pop("settings", None) or {}
        settings.update_from_settings(wandb.Settings(**given) if isinstance(given, dict) else given)
        if (options.get("mode") or os.environ.get("WANDB_MODE") or settings.mode) == "offline":
            identity.pop("resume", None)  # It would only draw a warning.
        options |= {"reinit": "create_new", "settings": settings, **identity}
        try:
            self._wandb_run = wandb.init(**options)
            if self._is_confirmable:
                self._wandb_run.log({}, commit=False)  # Until a first call, a resumed run's `step` is 0.
                self._rows_found = self._wandb_run.step
        except Exception as error:
            wandb.teardown()  # Else the SDK holds on to the run's id, and every later try fails.
            if not isinstance(error, wandb.errors.UsageError) or "No API key" not in str(error):
                raise
            self._run.warn(
                "there is no API key, so this run is logged offline. Run `wandb login` for the next one, "
                "and `wandb sync` to upload this one"
            )
            self._options["mode"] = "offline"
            self._start(**identity)

    def _rewind(self) -> None:
        """W&B can only cut off its last rows. So go back to a row from before any loss, and log again."""
        sent = self._sent
        intact = last_intact(sent.landmarks, self._run.history())
        if intact == len(sent.landmarks):
            return
        kept, _, row = sent.landmarks[intact - 1] if intact else (0, 0, UNNUMBERED)
        sent.confirmed = min(sent.confirmed, kept)
        self._run.save_state()
        is_cut = row < UNNUMBERED and self._is_confirmable and not self._thinner and self._cut_after(row)
        del sent.landmarks[intact:]
        if is_cut:
            held = receipts.events_on_service(sent, self._rows_found)
            self._run.save_state()  # The numbers of the later rows are about to mean other events.
            self._log_again_after(held)
            return
        self._run.warn(
            "the rewound points stay in W&B, which can drop rows only from an online run that busylog "
            "started and didn't thin, with rewind enabled for the account, and never the first row"
        )
        sent.events, newest = 0, None
        for events in filter(None, map(in_rows, self._run.history())):
            sent.events, newest = sent.events + len(events), events[-1]
        if newest and sent.events > kept:
            self._rows.add_landmark(newest.wall_time)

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

    def declare_output(self) -> tuple[str, dict[str, Any]] | None:
        if not self._is_ours:
            return None
        found = {name: self._options.get(name) or os.environ.get(key) for name, key in _VARIABLES.items()}
        return "wandb", {name: value for name, value in found.items() if isinstance(value, str)}
