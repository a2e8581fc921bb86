"""Keeps what a script prints.

It wraps the `write` of each standard stream, and leaves the streams themselves in place. So whatever else
is asked of them, such as `isatty`, `fileno` or pdb's check that `sys.stdout` is the real one, is as before.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from busylog._base.threads import BusThread
from busylog.capture.kinds.log import STREAMS, printed_record
from busylog.output.transcript import Transcript
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop
from busylog.runtime.session import Session


class _Printed(Feature):
    def __init__(self, session: Session) -> None:
        self.transcript = Transcript()
        self._reducer, self._ranks = session.loop.dispatcher.reducer, session.trainer.ranks

    def on_change(self) -> None:
        self._log(self.transcript.new_lines())

    def on_closing(self) -> None:
        self._log(self.transcript.new_lines(is_last=True))

    def _log(self, lines: list[tuple[str, str]]) -> None:
        if not self._ranks.writes:
            return
        for stream, group in groupby(lines, itemgetter(0)):
            text = "\n".join(line for _, line in group)
            self._reducer.add_line(printed_record(time.time(), stream, text, self._ranks.rank))


def _wrap(name: str, keep: Callable[[tuple[str, str]], None]) -> Callable[[], None]:
    """Returns the call that undoes it."""
    stream: Any = getattr(sys, name)
    # A proxy, such as tqdm's, would pass `setattr` on to the stream inside it.
    attributes = vars(stream)
    original, had_its_own, is_on = stream.write, "write" in attributes, True

    def write(text: str, /) -> Any:
        count = original(text)
        if is_on and isinstance(text, str) and not isinstance(threading.current_thread(), BusThread):
            keep((name, text))
        return count

    def undo() -> None:
        nonlocal is_on
        is_on = False
        if attributes.get("write") is not write:  # Another has wrapped this one since.
            return
        if had_its_own:
            attributes["write"] = original
        else:
            del attributes["write"]

    attributes["write"] = write
    return undo


def capture(session: Session) -> None:
    if any(isinstance(feature, _Printed) for feature in session.loop.features.copy()):
        return
    session.loop.add_feature(printed := _Printed(session))
    for name in STREAMS if sys.stdout is not sys.stderr else STREAMS[:1]:
        with suppress(AttributeError, TypeError):  # There is no such stream, or it takes no attribute.
            session.undo_at_close[name] = _wrap(name, partial(deque.append, printed.transcript.pieces))


def last_words(loop: Loop) -> tuple[str, ...]:
    """Any thread may ask."""
    return next(
        (each.transcript.last_words for each in loop.features.copy() if isinstance(each, _Printed)), ()
    )
