from collections.abc import Mapping
from typing import Any

from busylog._base import masking
from busylog.capture import scalars
from busylog.capture.checks import checked_name
from busylog.capture.entries import Media
from busylog.capture.kinds.base import Capture, Event, Fields, declare
from busylog.capture.plain import MAX_HPARAMS, PlainCopier
from busylog.config.saving import saver_for
from busylog.config.tree import Config, for_yaml, resolved_where_possible


class _Options(Event, kw_only=True):
    name: str | None = None
    metrics: Mapping[str, Any] | None = None


class HParams(_Options):
    """A run's settings, and its results. Several merge, at every depth.

    Args:
        values: A mapping, or any object that holds settings, such as a dataclass or a Namespace.
        name: A key to nest them under.
        metrics: The run's results, by name: numbers, tensors on any device, or text.

    Read back:
        values: A nested dict of plain data, with secrets masked.
        name: As given.
        metrics: A flat dict of numbers and strings, or None.
    """

    values: Any


class _Stored(Fields):
    values: dict[str, Any]
    name: str | None = None
    metrics: dict[str, int | float | str] | None = None


@declare(HParams, _Stored, is_setting=True)
def take(event: HParams, capture: Capture) -> None:
    name, capture.copies.optional = None if event.name is None else checked_name(event.name), True
    given, copier = resolved_where_possible(event.values), PlainCopier(capture.copies)
    values = masking.masked(copier.mapping(given), name)
    metrics: dict[str, Any] = {}
    scalars.gather({} if event.metrics is None else event.metrics, metrics, capture.copies)
    metrics |= {key: masking.masked({key: text})[key] for key, text in metrics.items() if type(text) is str}
    for path in copier.past_limits[:1]:
        capture.producer.queue.warn(
            f"the hparam {'/'.join(path)!r:.200} is past the limit of {MAX_HPARAMS:,} values "
            f"or {scalars.MAX_DEPTH} levels, so only its size was logged"
        )
    is_the_runs = capture.put(_Stored(values, name, metrics or None)) and not capture.producer.is_guest
    if is_the_runs and (given is not event.values or isinstance(given, Config)):
        save = saver_for(masking.masked(for_yaml(given, PlainCopier().copy), name), name)
        capture.producer.put(Media(None, "the config's copy", lambda to: save(to.folder.parent)), 1)
