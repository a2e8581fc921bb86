"""Puts lines and a live bar on a terminal, or plain lines on anything else."""

import math
import os
import shutil
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size

from busylog._base.threads import BusThread
from busylog._base.warner import terminating
from busylog.subscribers.console.outlet import Outlet
from busylog.subscribers.console.wording import Line

_BAR_CELLS = 20
_STYLES = ("\x1b[1m", "\x1b[2m", "\x1b[0m")
_ERASE_BELOW = "\x1b[J"
# The bar sits one row under the cursor, so that a script's own `print` lands on a clean row.
_DOWN_A_ROW, _BACK = "\x1bD\x1b[A\x1b7\x1b[B\r", "\x1b8"


class Screen:
    def __init__(self, file: TextIO | None) -> None:
        self._given, self._has_bar, self.outlet = file, False, Outlet()

    @property
    def _file(self) -> TextIO | None:
        return self._given or sys.stdout

    @property
    def _is_terminal(self) -> bool:
        return self._file is not None and self._file.isatty()

    @property
    def is_live(self) -> bool:
        """Whether a live bar can be drawn. None is drawn beside a tqdm bar, which uses the same rows."""
        return (
            self._is_terminal
            and os.environ.get("TERM") != "dumb"
            and not getattr(_tqdm(), "_instances", None)
        )

    def show_line(self, line: Line) -> None:
        """Prints a line. In a terminal, the line wraps between fields."""
        width = shutil.get_terminal_size().columns if self._is_terminal else math.inf
        indent = min(cell_len(line.heading), 12)
        bold, dim, plain = _STYLES if self._is_terminal and not os.environ.get("NO_COLOR") else ("", "", "")
        text, column = bold + line.heading + plain, cell_len(line.heading)
        for name, value in line.fields:
            length = 2 + cell_len(f"{name} {value}".lstrip())
            if column + length > width and column > indent:
                text += "\n" + " " * indent
                column = indent
            text += f"  {dim}{name}{plain} {value}" if name else f"  {value}"
            column += length
        self.show(text)

    def show(self, text: str) -> None:
        tqdm = _tqdm()
        lifted: AbstractContextManager[None] = nullcontext()
        if tqdm:  # tqdm clears its bars, and draws them again below the text.
            lifted = tqdm.external_write_mode(file=self._file, nolock=terminating.is_set())
        with lifted:
            self._write(_ERASE_BELOW * self._has_bar + text + "\n")
        self._has_bar = False

    def draw_bar(self, progress: tuple[Line, float | None] | None) -> None:
        if progress is None or not self.is_live:
            if self._has_bar:
                self._write(_ERASE_BELOW)
            self._has_bar = False
            return
        line, share = progress
        width = shutil.get_terminal_size().columns - 1
        if share is not None:
            cells = _BAR_CELLS if width >= 100 else _BAR_CELLS // 2
            done = round(min(share, 1) * cells)
            full, empty = "━·" if self._encoding.lower().startswith("utf") else "#."
            line = Line(line.heading, [("", full * done + empty * (cells - done)), *line.fields])
        while cell_len(line.plain()) > width and len(line.fields) > 2:
            line.fields.pop()
        self._write(f"{_ERASE_BELOW}{_DOWN_A_ROW}{set_cell_size(line.plain(), width).rstrip()}{_BACK}")
        self._has_bar = True

    @property
    def _encoding(self) -> str:
        return getattr(self._file, "encoding", None) or "utf-8"

    def _write(self, text: str) -> None:
        if (file := self._file) is not None:
            data = text.encode(self._encoding, "backslashreplace")
            is_standard = file is sys.__stdout__ or file is sys.__stderr__
            if is_standard and isinstance(threading.current_thread(), BusThread):
                self.outlet.write(file, data)
            else:
                file.write(data.decode(self._encoding))
                file.flush()


def _tqdm() -> Any:
    return getattr(sys.modules.get("tqdm"), "tqdm", None)
