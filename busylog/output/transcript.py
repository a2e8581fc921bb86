"""Turns what a job prints into lines to keep: redraws are folded, secrets masked, and a flood is thinned."""

import re
import time
from collections import deque
from itertools import groupby
from operator import itemgetter

from busylog._base.masking import MASK, masked_text
from busylog._base.text import counted, utf8
from busylog.capture.kinds.log import STREAMS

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


class Transcript:
    def __init__(self) -> None:
        self.last_words: tuple[str, ...] = ()
        self.pieces: deque[tuple[str, str]] = deque(maxlen=_MOST_PIECES)
        """Any thread may add a stream's name and its next text."""
        self._screens = {stream: _Screen() for stream in STREAMS}
        self._recent: deque[str] = deque(maxlen=_LAST_WORDS)
        self._waiting: deque[tuple[str, str]] = deque()
        self._room, self._room_at = float(MOST_AT_ONCE), time.monotonic()
        self._skipped = 0
        self._in_a_key: set[str] = set()

    def new_lines(self, *, is_last: bool = False) -> list[tuple[str, str]]:
        """Each with the name of its stream."""
        if self.pieces:
            self._fold()
        if is_last:
            for stream, screen in self._screens.items():
                self._take(stream, list(filter(None, screen.lines)))
        return self._within_budget(is_last) if self._waiting else []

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

    def _within_budget(self, is_last: bool) -> list[tuple[str, str]]:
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
        return lines
