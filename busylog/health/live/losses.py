"""The alerts that a bus gives by itself, for a loss that spikes or is not finite."""

import time

from busylog._base.memo import Memo
from busylog.capture.kinds.alert import alert_record
from busylog.journal.layouts import Layout
from busylog.journal.records import Record, Row
from busylog.reduce.parts import Result
from busylog.runtime.feature import Feature
from busylog.runtime.session import Session
from busylog.subscribers import Console, Watch, Webhook
from busylog.subscribers.spikes import Problem, Repeats, Spikes, is_a_loss, not_finite


class Losses(Feature):
    """A subscriber would cost a thread, and a copy of each row."""

    def __init__(self, session: Session) -> None:
        self._session, self._repeats = session, Repeats()
        self._losses: Memo[int, list[tuple[int, str]]] = Memo()
        """By a layout's id, the places and names of its losses."""
        self._spikes: Memo[tuple[str, str], Spikes] = Memo()
        self._has_a_watcher = False

    def on_result(self, result: Result) -> None:
        self._has_a_watcher = True

    def on_frame(self, records: list[Record]) -> None:
        rows = [each for each in records if type(each) is Row and not (each.detail or each.partial)]
        for row in rows:
            if not (losses := self._losses_in(row.layout)) or row.span:
                continue
            values = row.layout.unpack(row.data)
            found = {name: each for at, name in losses if (each := self._problem(row, name, values[at]))}
            if found and self._is_wanted():
                self._alert(row, found)

    def _losses_in(self, layout: Layout) -> list[tuple[int, str]]:
        if (found := self._losses.get(layout.id)) is None:
            found = [(at, name) for at, name in enumerate(layout.names) if is_a_loss(name)]
            self._losses.keep(layout.id, found, [name for _, name in found])
        return found

    def _problem(self, row: Row, name: str, value: float) -> Problem | None:
        spikes = self._spikes.get(key := (row.counter, name)) or self._spikes.keep(key, Spikes(), key)
        return not_finite(value) or spikes.problem(value)

    def _is_wanted(self) -> bool:
        """Someone must be there to hear of it, and a `Watch` has rules of its own."""
        subscribers = [each.subscriber for each in self._session.subscriptions]
        is_heard = self._has_a_watcher or any(isinstance(each, Console | Webhook) for each in subscribers)
        return is_heard and not any(isinstance(each, Watch) for each in subscribers)

    def _alert(self, row: Row, found: dict[str, Problem]) -> None:
        for each in self._repeats.alerts(found, time.monotonic(), row.axis, row.step):
            alert = alert_record(row.time, each.title, each.text, row.axis, row.step, each.level)
            alert.rank = row.rank
            self._session.loop.dispatcher.add_record(alert)

    def on_rewind(self) -> None:
        self._spikes.clear()
        self._repeats = Repeats()
