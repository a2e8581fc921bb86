"""Takes the events that are small, plain data: text, log lines, progress, tables, hparams and users' own."""

import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from busylog import masking
from busylog.capture import scalars
from busylog.capture.context import Context, checked_level, checked_step, encoded, full_name
from busylog.capture.pending import MediaJob, Message, Pending, Values
from busylog.capture.plain import PlainCopier, encode_users_event, with_device_values
from busylog.capture.scalars import EVENT_BYTES, OnDevices, checked_name
from busylog.config.saving import saver_for
from busylog.errors import EventError
from busylog.events import Alert, AlertLevel, Event, GenericEvent, HParams, Log, Progress, Rewind, Table, Text
from busylog.journal import kinds
from busylog.journal.records import Data
from busylog.journal.restore import register
from busylog.text import utf8

MAX_LOG_LENGTH = 100_000


def take_text(context: Context, event: Text, now: float) -> None:
    name = full_name(event)
    if not isinstance(event.data, str):
        raise EventError(f"the text {name!r} must be a string, not {type(event.data).__name__}")
    fields = encoded(kinds.TextFields(name, utf8(masking.masked_text(event.data)), bool(event.markdown)))
    context.inbox.refuse_if_too_large(f"the text {name!r}", len(fields))
    step = context.resolve_step(event.step, event.axis)
    context.inbox.put(Data(now, event.axis, step, "Text", fields), EVENT_BYTES + len(fields))


def _line(text: str) -> str:
    return utf8(masking.masked_text(text)[:MAX_LOG_LENGTH]) + "..." * (len(text) > MAX_LOG_LENGTH)


def _put_message(context: Context, kind: str, fields: kinds.Fields, now: float) -> None:
    context.before_line()
    record = Data(now, None, None, kind, encoded(fields), rank=context.ranks.rank)
    context.inbox.put_message(Message(record), EVENT_BYTES + len(record.fields))


def take_alert(context: Context, event: Alert, now: float) -> None:
    number = checked_level(event.level)
    level: AlertLevel = (
        "error" if number >= logging.ERROR else "warning" if number >= logging.WARNING else "info"
    )
    title = _line(checked_name(event.title, "an alert's title"))
    _put_message(context, "Alert", kinds.AlertFields(title, _line(str(event.text)), level), now)


def take_log(context: Context, event: Log, now: float) -> None:
    level = checked_level(event.level)
    if not isinstance(event.message, str):
        raise EventError(f"a Log's message must be a string, not {type(event.message).__name__}")
    if not context.ranks.writes and level < context.lowest_level_sent:
        return
    message = _line(event.message)
    shown = None if event.shown is None else bool(event.shown)
    logger, file, function, form = (
        utf8(str(text)) for text in (event.logger, event.file, event.function, event.format)
    )
    fields = kinds.LogFields(message, level, logger, file, checked_step(event.line), function, shown, form)
    _put_message(context, "Log", fields, now)


def _put_when_landed(
    context: Context, what: str, landed: Values, on_devices: OnDevices, size: int, build: Callable[[], Data]
) -> bool:
    size += scalars.size_of(landed, on_devices)
    context.inbox.refuse_if_too_large(what, size)
    if has_room := context.inbox.make_room(size):
        context.inbox.put_reserved(Pending(scalars.start_copies(on_devices, landed), lambda _: build()), size)
    return has_room


def take_hparams(context: Context, event: HParams, now: float) -> None:
    name = None if event.name is None else checked_name(event.name)
    metrics: Values = {}
    on_devices: OnDevices = {}
    values = masking.masked(PlainCopier(on_devices).mapping(event.values))
    if event.metrics is not None:
        scalars.gather(event.metrics, "", metrics, on_devices)

    def build() -> Data:
        fields = kinds.HParamsFields(with_device_values(values, metrics), name, metrics or None)
        return Data(now, None, None, "HParams", encoded(fields))

    size = len(msgspec.msgpack.encode(values))
    is_queued = _put_when_landed(context, "the hparams", metrics, on_devices, size, build)
    if is_queued and context.ranks.writes and (save := saver_for(event.values, name)):
        context.inbox.put_media(MediaJob(None, "the config's copy", size, lambda to: save(to.folder.parent)))


def take_progress(context: Context, event: Progress, now: float) -> None:
    phase, step = checked_name(event.phase, "a phase"), checked_step(event.step)
    total, epoch = (None if given is None else checked_step(given) for given in (event.total, event.epoch))
    values: Values = {}
    on_devices: OnDevices = {}
    scalars.gather(event.values or {}, "", values, on_devices, takes_text=True)

    def build() -> Data:
        fields = kinds.ProgressFields(phase, step, total, epoch, values, suffix, done)
        return Data(now, None, None, "Progress", encoded(fields))

    suffix, done = utf8(str(event.suffix)), bool(event.done)
    context.before_line()
    _put_when_landed(context, "the progress", values, on_devices, 0, build)


def _columns_and_rows(name: str, data: Any, columns: Any) -> tuple[list[Any], list[Sequence[Any]]]:
    def listed(value: Any) -> Sequence[Any]:
        if (
            isinstance(value, str | bytes | Mapping)
            or not hasattr(value, "__len__")
            or getattr(value, "ndim", 1) < 1
        ):
            raise EventError(f"the table {name!r} needs rows or columns that are lists, not {value!r:.60}")
        if len(value) > kinds.MAX_TABLE_CELLS:
            raise EventError(f"the table {name!r} may hold {kinds.MAX_TABLE_CELLS:,} cells, and has more")
        return list(value)

    columns = None if columns is None else listed(columns)
    if columns is not None and hasattr(data, "keys"):  # These have names of their own, so `columns` picks.
        if missing := [column for column in columns if column not in data]:
            raise EventError(f"the table {name!r} has no column {missing[0]!r}")
        data = {column: data[column] for column in columns}
    if hasattr(data, "itertuples"):  # A DataFrame
        found, rows = (
            list(data.columns),
            list(data[: kinds.MAX_TABLE_CELLS + 1].itertuples(index=False, name=None)),
        )
    elif isinstance(data, Mapping):
        found, lists = list(data), [listed(column) for column in data.values()]
        if len(set(map(len, lists))) > 1:
            raise EventError(f"the columns of the table {name!r} differ in length")
        rows = list(zip(*lists, strict=True))
    elif (rows := list(listed(data))) and all(isinstance(row, Mapping) for row in rows):
        found = list(columns or dict.fromkeys(key for row in rows for key in row))
        rows = [[row.get(key) for key in found] for row in rows]
    else:
        rows = [listed(row) for row in rows]
        found = list(range(len(rows[0]))) if rows else []
    found = found if columns is None else list(columns)
    if any(len(row) != len(found) for row in rows):
        raise EventError(f"the table {name!r} has {len(found)} columns, but a row of another length")
    return found, rows


def take_table(context: Context, event: Table, now: float) -> None:
    name = full_name(event)
    given_columns, given_rows = _columns_and_rows(name, event.data, event.columns)
    if len(given_columns) * len(given_rows) > kinds.MAX_TABLE_CELLS:
        raise EventError(f"the table {name!r} may hold {kinds.MAX_TABLE_CELLS:,} cells, and has more")
    columns = [utf8(str(column)) for column in given_columns]
    if len(set(columns)) < len(columns):
        raise EventError(f"the table {name!r} has two columns of one name")
    landed: Values = {}
    on_devices: OnDevices = {}
    rows = PlainCopier(on_devices, 4 * kinds.MAX_TABLE_CELLS).mapping(
        {name: [list(row) for row in given_rows]}
    )[name]
    axis, step = event.axis, context.resolve_step(event.step, event.axis)

    def build() -> Data:
        return Data(
            now,
            axis,
            step,
            "Table",
            encoded(kinds.TableFields(name, with_device_values(rows, landed), columns)),
        )

    size = len(msgspec.msgpack.encode(rows)) + scalars.VALUE_BYTES * len(rows) * len(columns)
    _put_when_landed(context, f"the table {name!r}", landed, on_devices, size, build)


def take_users_event(context: Context, event: Event, now: float) -> None:
    if isinstance(event, Rewind):
        raise EventError("a Rewind can't be emitted: call bus.rewind(step)")
    if isinstance(event, GenericEvent):
        raise EventError("a GenericEvent can't be emitted: emit an event of its own class")
    # With a `step` field it lies on an axis, like any other event, and so a rewind can drop it.
    step = axis = None
    if "step" in event.__struct_fields__ and isinstance(event.step, numbers.Integral | None):  # type: ignore[attr-defined]
        axis = getattr(event, "axis", None)
        axis = axis if isinstance(axis, str) else "step"
        context.check_axis(axis)
        given = event.step  # type: ignore[attr-defined]
        step = context.steps[axis] if given is None else checked_step(given)
        event = msgspec.structs.replace(event, step=step)
    fields = msgspec.Raw(encode_users_event(event))
    context.inbox.refuse_if_too_large(type(event).__name__, len(fields))
    if axis is not None:
        context.resolve_step(step, axis)
    context.inbox.put(Data(now, axis, step, register(type(event)), fields), EVENT_BYTES + len(fields))
