"""Refuses a subscriber that can't work, at the call, and names one that can."""

import itertools
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from busylog.errors import SubscriberError
from busylog.events import Event
from busylog.subscribers.base import Subscriber
from busylog.subscribers.selection import FunctionSubscriber

_MAX_NAME_BYTES = 64


def checked_subscriber(subscriber: Any, run_dir: Path | None, only: Any = None) -> Subscriber:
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
    for option in ("flush_interval", "tick_interval", "cursor_delay"):
        if not (isinstance(seconds := getattr(subscriber, option), int | float) and seconds >= 0):
            raise SubscriberError(
                f"{kind}.{option} must be a number of seconds from 0 up, not {seconds!r:.80}"
            )
    subscriber._check_folder(run_dir)
    if subscriber.process:
        _check_picklable(subscriber)
    return subscriber


def unique_name(subscriber: Subscriber, others: Mapping[str, Subscriber]) -> str:
    for name, other in others.items():
        if other._output() == subscriber._output():
            raise SubscriberError(f"{name} is subscribed already, and writes to the same place")
    if subscriber.name in others:
        raise SubscriberError(f"two subscribers are named {subscriber.name!r}")
    base = subscriber.name or getattr(
        getattr(subscriber, "function", None), "__name__", type(subscriber).__name__
    )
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
