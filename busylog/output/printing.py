"""Keeps what a script prints.

It wraps the `write` of each standard stream, and leaves the streams themselves in place. So whatever else
is asked of them, such as `isatty`, `fileno` or pdb's check that `sys.stdout` is the real one, is as before.
"""

import re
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

from busylog._base.masking import MASK, masked_text
from busylog._base.text import counted, utf8
from busylog._base.threads import BusThread
from busylog.capture.kinds.log import STREAMS, printed_record
from busylog.runtime.feature import Feature
from busylog.runtime.loop import Loop
from busylog.runtime.session import Session

MOST_AT_ONCE, MORE_EACH_SECOND = 1 << 20, 256
"""The characters that may be kept. Past that, the newest lines wait for room, and older ones are skipped."""
_MOST_PIECES, _MOST_A_TICK, _LONGEST_LINE = 50_000, 1 << 16, 4000
_MOST_WAITING, _LAST_WORDS = 100, 8
_TOKEN = re.compile(r"(?P<up>\x1b\[\d{0,3}A)|\x1b\[[0-?]*[ -/]*[@-~]|(?P<text>[^\r\n\x1b]+)|(?P<move>[\r\n])")
_KEY_BEGINS, _KEYS_LINE = re.compile("-----BEGIN .*PRIVATE KEY"), re.compile(r"\s*[\w+/=*]*\s*")


class _Screen:
    """Folds a progress bar's redraws, as a terminal does."""

    def __init__(self) -> None:
        self.lines, self._row, self._is_redrawn = [""], 0, False

    def write(self, text: str) -> list[str]:
        """Returns the lines that the cursor has left behind."""
        lines = self.lines
        for token in _TOKEN.finditer(text):
            if token["text"]:
                lines[self._row] = (("" if self._is_redrawn else lines[self._row]) + token[0])[:_MOST_A_TICK]
                self._is_redrawn = False
            elif token["up"]:
                self._row, self._is_redrawn = max(self._row - int(token[0][2:-1] or 1), 0), True
            elif token["move"]:
                self._row += token[0] == "\n"
                self._is_redrawn = True
                if self._row == len(lines):
                    lines.append("")
        done, self.lines, self._row = lines[: self._row], lines[self._row :], 0
        return done


class _Printed(Feature):
    def __init__(self, session: Session) -> None:
        self.last_words: tuple[str, ...] = ()
        self.pieces: deque[tuple[str, str]] = deque(maxlen=_MOST_PIECES)
        self._reducer, self._ranks = session.loop.dispatcher.reducer, session.trainer.ranks
        self._screens = {stream: _Screen() for stream in STREAMS}
        self._recent: deque[str] = deque(maxlen=_LAST_WORDS)
        self._waiting: deque[tuple[str, str]] = deque()
        self._room, self._room_at = float(MOST_AT_ONCE), time.monotonic()
        self._skipped = 0
        self._in_a_key: set[str] = set()

    def on_change(self) -> None:
        if self.pieces:
            self._fold()
        if self._waiting:
            self._log(is_last=False)

    def on_closing(self) -> None:
        self._fold()
        for stream, screen in self._screens.items():
            self._take(stream, list(filter(None, screen.lines)))
        self._log(is_last=True)

    def _fold(self) -> None:
        pieces = [self.pieces.popleft() for _ in range(len(self.pieces))]
        self._skipped += len(pieces) == _MOST_PIECES
        left = sum(len(text) for _, text in pieces) - MOST_AT_ONCE
        for stream, group in groupby(pieces, itemgetter(0)):
            text = "".join(text for _, text in group)
            if left > 0:  # Masking a flood would hold the GIL for long. A line's end alone could leak.
                cut = text.find("\n", left) + 1 or len(text)
                self._skipped += text.count("\n", 0, cut)
                text, left = text[cut:], left - cut
            self._take(stream, self._screens[stream].write(text))
        screens = (screen for stream, screen in self._screens.items() if stream not in self._in_a_key)
        unfinished = [line for screen in screens for line in screen.lines if line.strip()]
        newest = [*self._recent, *(utf8(masked_text(line)) for line in unfinished)][-_LAST_WORDS:]
        self.last_words = tuple(line[:200] for line in newest)

    def _take(self, stream: str, lines: list[str]) -> None:
        for line in utf8(masked_text("\n".join(lines))).split("\n") if lines else ():
            # A key's lines may come at different ticks.
            is_of_a_key = stream in self._in_a_key and _KEYS_LINE.fullmatch(line)
            if _KEY_BEGINS.search(line):
                self._in_a_key.add(stream)
            elif not is_of_a_key:
                self._in_a_key.discard(stream)
            line = MASK if is_of_a_key else line
            self._waiting.append((stream, line[:_LONGEST_LINE]))
            if line.strip():
                self._recent.append(line)

    def _log(self, *, is_last: bool) -> None:
        now = time.monotonic()
        self._room = min(self._room + (now - self._room_at) * MORE_EACH_SECOND, MOST_AT_ONCE)
        self._room_at, lines = now, []
        while self._waiting:
            is_among_the_last = len(self._waiting) <= _MOST_WAITING
            size = len(self._waiting[0][1]) + 1
            if size <= self._room or (is_last and is_among_the_last):
                self._room -= size
                if self._skipped:
                    lines.append((self._waiting[0][0], f"({counted(self._skipped, 'line')} or more skipped)"))
                    self._room, self._skipped = self._room - len(lines[-1][1]), 0
                lines.append(self._waiting.popleft())
            elif is_among_the_last:
                break
            else:
                self._waiting.popleft()
                self._skipped += 1
        for stream, group in groupby(lines if self._ranks.writes else (), itemgetter(0)):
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
            session.undo_at_close[name] = _wrap(name, partial(deque.append, printed.pieces))


def last_words(loop: Loop) -> tuple[str, ...]:
    """Any thread may ask."""
    return next((each.last_words for each in loop.features.copy() if isinstance(each, _Printed)), ())
