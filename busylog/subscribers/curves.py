"""Renames events for a backend that has one curve for each name, so that different things never share one.

The first process to log a name keeps it, and another's becomes `name/GUEST`. A guest that starts beyond where
an earlier guest stopped continues that curve, as a series of evaluation jobs does. A partial value is
`name/partial`.
"""

from collections import defaultdict
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from busylog._base.memo import Memo
from busylog.capture.kinds.base import Named
from busylog.events import File
from busylog.journal.layouts import Layout, layout_of, shown_axis
from busylog.journal.records import Row, partial_name

_OWNER = ""
_origin_of = attrgetter("layout", "guest", "partial")


class _Axis(msgspec.Struct):
    holders: dict[str, str] = {}
    """Who logs to each curve."""
    earlier_holders: dict[str, list[str]] = {}
    reached: dict[str, int] = {}
    """Each guest's highest step."""
    stopped_at: dict[str, int] = {}
    """The highest step of each guest whose curve another has continued, at that time."""


class Curves:
    def __init__(self, state: dict[str, Any], skips_script_rows: bool) -> None:
        """`state` is what is stored with the subscriber's cursor."""
        try:
            stored = msgspec.convert(state.get("curves", {}), dict[str, _Axis])
        except msgspec.ValidationError:
            stored = {}
        state["curves"] = self._axes = defaultdict(_Axis, stored)
        self._skips_script_rows = skips_script_rows
        self._layouts: Memo[tuple[Layout, str | None, bool, bool], Layout] = Memo()
        self._to_come: set[str | None] = set()
        """The guests that have more in the present batch."""

    def apart(self, events: list[Any]) -> list[Any]:
        if set(map(type, events)) == {Row}:
            origins = set(map(_origin_of, events))
            if all(
                not guest and self._layouts.get((own, guest, part, False)) is own
                for own, guest, part in origins
            ):
                return events
        last_of = {event.guest: at for at, event in enumerate(events)}
        self._to_come, renamed = set(last_of), []
        for at, event in enumerate(events):
            renamed.append(self._renamed(event))
            if last_of[event.guest] == at:
                self._to_come.remove(event.guest)
        return renamed

    def _renamed(self, event: Any) -> Any:
        is_row = type(event) is Row
        if not (is_row or isinstance(event, Named)) or isinstance(event, File):
            return event
        counter = event.counter if is_row else event.axis
        if self._skips_script_rows and shown_axis(counter) != counter:
            return event
        axis, guest = self._axes[event.axis], event.guest
        if guest:
            axis.reached[guest] = max(event.step, axis.reached.get(guest, 0))
        if not is_row:
            event.name = self._name_for(event.name, axis, guest or _OWNER, event.step)
            return event
        key = (event.layout, guest, event.partial, event.step <= axis.stopped_at.get(guest, -1))
        layout = self._layouts.get(key) or self._layouts.keep(
            key, self._layout_for(event, axis), event.layout.names
        )
        return event if layout is event.layout else replace(event, layout=layout)

    def _layout_for(self, row: Row, axis: _Axis) -> Layout:
        names: dict[str, None] = {}
        for name in row.layout.names:
            name = self._name_for(
                partial_name(name) if row.partial else name, axis, row.guest or _OWNER, row.step
            )
            while name in names:
                name += "_"
            names[name] = None
        return layout_of(row.counter, tuple(names), row.layout.types)

    def _name_for(self, name: str, axis: _Axis, source: str, step: int) -> str:
        holder = axis.holders.setdefault(name, source)
        has_held = source in axis.earlier_holders.get(name, ())
        if holder == source or (has_held and step <= axis.stopped_at.get(source, -1)):
            return name
        own = f"{name}/{source or 'owner'}"
        is_new_guest = source != _OWNER and not has_held and own not in axis.holders
        has_stopped = holder != _OWNER and holder not in self._to_come
        if not (is_new_guest and has_stopped and step > axis.reached.get(holder, step)):
            return self._name_for(own, axis, source, step)
        axis.holders[name] = source
        axis.earlier_holders.setdefault(name, []).append(holder)
        axis.stopped_at[holder] = axis.reached[holder]
        self._layouts.clear()
        return name
