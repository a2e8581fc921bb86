from collections.abc import Mapping
from typing import Any

from busylog import masking
from busylog.capture import scalars
from busylog.capture.checks import checked_name
from busylog.capture.copies import Copies, Values
from busylog.capture.entries import Media
from busylog.capture.kinds.base import Event, Fields, declare, put
from busylog.capture.plain import PlainCopier
from busylog.capture.producer import Producer
from busylog.config.saving import saver_for


class _Options(Event, kw_only=True):
    name: str | None = None
    metrics: Mapping[str, Any] | None = None


class HParams(_Options):
    """A run's settings: a mapping, Namespace, dataclass or msgspec struct. Several merge.

    `name` nests them under one key, and `metrics` gives final results to show beside them.
    """

    values: Any


class _Stored(Fields):
    values: dict[str, Any]
    name: str | None = None
    metrics: dict[str, int | float] | None = None


@declare(HParams, _Stored)
def take(producer: Producer, event: HParams, now: float) -> None:
    name, copies = None if event.name is None else checked_name(event.name), Copies(optional=True)
    values = masking.masked(PlainCopier(copies).mapping(event.values))
    metrics: Values = {}
    scalars.gather({} if event.metrics is None else event.metrics, "", metrics, copies)
    is_queued = put(producer, event, now, _Stored(values, name, metrics or None), copies)
    if is_queued and producer.ranks.writes and (save := saver_for(event.values, name)):
        producer.put(Media(None, "the config's copy", lambda to: save(to.folder.parent)), scalars.EVENT_BYTES)
