"""Checks a subscriber when it is given to the bus, and keeps what the bus needs to know as plain data."""

import itertools
import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from busylog._base.text import utf8
from busylog.capture.plain import PlainCopier
from busylog.errors import SubscriberError
from busylog.events import Event
from busylog.subscribers.base import Subscriber
from busylog.subscribers.selection import FunctionSubscriber

_MAX_NAME_BYTES = 64


@dataclass(frozen=True)
class Subscription:
    subscriber: Subscriber
    name: str
    backend: str | None
    options: dict[str, Any]
    catches_up: bool
    wants_gifs: bool
    first: int | None = None
    """The position at which a replay starts, in place of the one that the journal has noted."""

    @classmethod
    def checked(
        cls, given: Any, run_dir: Path | None, others: Sequence["Subscription"], only: Any = None
    ) -> Self:
        subscriber = _checked(given, only)
        backend, options = subscriber.declare_output() or (None, {})
        options = options if not backend or subscriber.only is None else {**options, "only": subscriber.only}
        name = _unique_name(subscriber, [other.name for other in others])
        traits = (bool(subscriber.catches_up), bool(subscriber.wants_gifs))
        new = cls(subscriber, name, backend and utf8(str(backend)), PlainCopier().mapping(options), *traits)
        if new.is_in_folder and run_dir is None and ("://" in str(folder := options["dir"]) or not folder):
            kind = type(subscriber).__name__
            raise SubscriberError(f"{kind} needs a folder: give the bus a run_dir, or pass {kind}(dir=...)")
        for other in others:
            if other._output(run_dir) == new._output(run_dir):
                raise SubscriberError(f"{other.name} is subscribed already, and writes to the same place")
        if subscriber.name not in (None, name):
            raise SubscriberError(f"two subscribers are named {subscriber.name!r}")
        return new

    @property
    def is_in_folder(self) -> bool:
        return "dir" in self.options

    @property
    def needs_folder(self) -> bool:
        """One that keeps a cursor there is taken to write there too, unless it has declared an address."""
        return self.is_in_folder or (self.catches_up and not self.options.get("address"))

    def stored_options(self, run_dir: Path | None) -> dict[str, Any]:
        options = {name: value for name, value in self.options.items() if name != "dir"}
        folder = stored_folder(self.options.get("dir"), run_dir)
        return options | {"dir": folder} if folder else options

    def companion(self, run_dir: Path | None, others: Sequence["Subscription"]) -> Self | None:
        companion = self.subscriber.declare_companion() if run_dir else None
        if companion is None or any(isinstance(other.subscriber, type(companion)) for other in others):
            return None
        return self.checked(companion, run_dir, others)

    def replaces(self, companion: "Subscription") -> bool:
        return isinstance(self.subscriber, type(companion.subscriber)) or self.name == companion.name

    def _output(self, run_dir: Path | None) -> object:
        """Returns a key that is equal for two subscribers if they would write to the same files."""
        place = (self.backend, stored_folder(self.options.get("dir"), run_dir), self.options.get("filename"))
        return place if self.is_in_folder else id(self.subscriber)


def checked_subscriptions(given: object, run_dir: Path | None) -> list[Subscription]:
    if not isinstance(given, Iterable):
        raise SubscriberError(f"subscribers must be a list, such as [TensorBoard()], not {given!r}")
    found: list[Subscription] = []
    for subscriber in given:
        found.append(Subscription.checked(subscriber, run_dir, found))
    return found


def stored_folder(folder: object, run_dir: Path | None) -> str:
    """Returns a folder as the journal stores it.

    A folder inside the run's is relative, so that the run can be moved. The run's own folder is "".
    """
    if folder is not None and run_dir is not None and Path(str(folder)).is_relative_to(run_dir):
        folder = Path(str(folder)).relative_to(run_dir)
    return "" if folder in (None, Path()) else str(folder)


def _checked(subscriber: Any, only: Any) -> Subscriber:
    if isinstance(subscriber, type) and issubclass(subscriber, Subscriber):
        raise SubscriberError(f"pass an instance, {subscriber.__name__}(), and not the class")
    if callable(subscriber) and not isinstance(subscriber, Subscriber | type):
        subscriber = FunctionSubscriber(subscriber)
    if not isinstance(subscriber, Subscriber):
        raise SubscriberError(
            f"a subscriber must derive from Subscriber or be a function, unlike {subscriber!r:.80}"
        )
    kind = type(subscriber).__name__
    if getattr(subscriber.write, "__func__", None) is Subscriber.write:
        raise SubscriberError(f"{kind} needs a method write(self, events)")
    accepts: Any = subscriber.accepts
    types = tuple(accepts) if isinstance(accepts, tuple | list | set | frozenset) else (accepts,)
    if not all(isinstance(each, type) and issubclass(each, Event) for each in types):
        raise SubscriberError(f"{kind}.accepts must be a tuple of event classes, not {accepts!r:.80}")
    if types != accepts:
        subscriber.accepts = types
    if (only := subscriber.only if only is None else only) is not None:
        patterns = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise SubscriberError(f"only must be patterns for names, such as 'val/*', not {only!r:.80}")
        subscriber.only = patterns
    name = subscriber.name
    if name is not None and not (
        isinstance(name, str) and name.isprintable() and 0 < len(name.encode()) <= _MAX_NAME_BYTES
    ):
        raise SubscriberError(f"{kind}.name must be 1 to {_MAX_NAME_BYTES} bytes of text, not {name!r:.80}")
    for option in ("flush_interval", "write_interval", "tick_interval", "cursor_delay"):
        if not (isinstance(seconds := getattr(subscriber, option), int | float) and seconds >= 0):
            raise SubscriberError(
                f"{kind}.{option} must be a number of seconds from 0 up, not {seconds!r:.80}"
            )
    if subscriber.process:
        _check_picklable(subscriber)
    return subscriber


def _unique_name(subscriber: Subscriber, others: list[str]) -> str:
    function = getattr(subscriber, "function", None)
    base = subscriber.name or utf8(str(getattr(function, "__name__", type(subscriber).__name__)))
    names = itertools.chain([base], (f"{base}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in others)


class _ScriptRefusingPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if hasattr(thing, "__qualname__") and getattr(thing, "__module__", "") in ("__main__", "__mp_main__"):
            raise pickle.PicklingError(
                f"{thing.__qualname__} is defined in __main__, which the child doesn't import: "
                "move it to a module"
            )
        return NotImplemented


def _check_picklable(subscriber: Subscriber) -> None:
    try:
        with open(os.devnull, "wb") as nowhere:
            _ScriptRefusingPickler(nowhere).dump(subscriber)
    except Exception as error:
        raise SubscriberError(f"{type(subscriber).__name__} can't run in a child process: {error}") from None
