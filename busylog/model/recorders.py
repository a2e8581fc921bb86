"""The feature that gives each watcher's steps to its recorder, and lets the recorders add to alerts."""

import time

from busylog.capture.kinds.alert import Alert, add_to, subject_of
from busylog.journal.records import Data
from busylog.model.recorder import LONGEST_HOLD_SECONDS, Recorder
from busylog.reduce.parts import Result
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop

_IDLE_SECONDS = 600.0


class Recorders(Feature):
    def __init__(self, loop: Loop) -> None:
        self._loop, self._timeline, self._log = loop, loop.dispatcher.timeline, loop.dispatcher.log
        self._each: dict[str, Recorder] = {}
        self._held: list[tuple[Data, tuple[str, int], float]] = []
        """Alerts that wait for a watcher to end their step, and until when."""
        self._is_letting_go = False

    def of(self, watcher: str) -> Recorder:
        if watcher not in self._each:
            # Drop idle recorders, or a long series of trials would pile up rings.
            idle = time.monotonic() - _IDLE_SECONDS
            for old in [name for name, each in self._each.items() if each.used_at < idle]:
                self._each.pop(old).log_due()
            self._each[watcher] = Recorder(self._timeline, self._log, self._loop.ranks)
        return self._each[watcher]

    def on_result(self, result: Result) -> None:
        if not self._timeline.was_rewound(result):
            self.of(str(result.key).rpartition(" ")[0]).add(result)

    def _has_to_wait(self, subject: tuple[str, int]) -> bool:
        return any(each.is_about_to_reach(*subject) for each in self._each.values())

    def holds(self, record: Data) -> bool:
        subject = subject_of(record) if self._each and record.kind == Alert.__name__ else None
        if subject is None or self._is_letting_go or not self._has_to_wait(subject):
            return False
        self._held.append((record, subject, time.monotonic() + LONGEST_HOLD_SECONDS))
        return True

    def on_change(self) -> None:
        if self._held and self._is_over(*self._held[0][1:]):
            self._loop.order(self._let_go, False)

    def _is_over(self, subject: tuple[str, int], until: float) -> bool:
        return time.monotonic() > until or not self._has_to_wait(subject)

    def _let_go(self, is_urgent: bool) -> None:
        self._is_letting_go = True
        while self._held and (is_urgent or self._is_over(*self._held[0][1:])):
            self._loop.dispatcher.add_record(self._held.pop(0)[0])
        self._is_letting_go = False

    def on_record(self, record: Data) -> None:
        if record.kind == Alert.__name__ and (subject := subject_of(record)):
            add_to(record, "".join(each.log_up_to(*subject) for each in self._each.values()))

    def on_rewind(self) -> None:
        for recorder in self._each.values():
            recorder.forget_rewound()

    def log_what_is_held(self) -> None:
        self._let_go(is_urgent=True)
        for recorder in self._each.values():
            recorder.log_due()


Loop.feature_makers.append(Recorders)
