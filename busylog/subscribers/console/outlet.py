"""Writes to the process's standard streams in a way that can't hang its exit or change its exit code.

Text left in Python's buffer would make the exit fail with code 120, and a write that is stuck would hold
the buffer's lock. So this module writes to the descriptor, and only when that won't block.
"""

import fcntl
import os
import select
import sys
import termios
import time
from contextlib import suppress
from typing import TextIO

from busylog._base.text import counted

_MOST_WAIT_SECONDS, _WAIT_SHARE = 1.0, 0.1
"""An outlet waits for a slow reader for at most one second at a stretch, and a tenth of the time overall."""


class Outlet:
    def __init__(self) -> None:
        self.skipped = 0
        """The number of lines that were dropped because the reader had no room for them."""
        self._may_wait, self._written_at = _MOST_WAIT_SECONDS, time.monotonic()

    def write(self, file: TextIO, data: bytes) -> None:
        self._may_wait = min(
            self._may_wait + (time.monotonic() - self._written_at) * _WAIT_SHARE, _MOST_WAIT_SECONDS
        )
        try:
            if self.skipped and self._has_room(file.fileno()):
                note = f"({counted(self.skipped, 'line')} skipped, as this output was not being read)\n"
                data, self.skipped = note.encode() + data, 0
            while data and self._has_room(file.fileno()):
                file.flush()  # What the script has printed comes first.
                data = data[os.write(file.fileno(), data[: select.PIPE_BUF]) :]
            self.skipped += data.count(b"\n")
        except (BrokenPipeError, ConnectionResetError):
            # The reader, such as `head`, has gone. Discard all output, so the script's prints don't fail.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), file.fileno())
        self._written_at = time.monotonic()

    def _has_room(self, descriptor: int) -> bool:
        (poller := select.poll()).register(descriptor, select.POLLOUT)
        while not (
            (ready := poller.poll(0)) and (ready[0][1] != select.POLLOUT or _is_half_empty(descriptor))
        ):
            if self._may_wait <= 0:
                return False
            time.sleep(0.002)
            self._may_wait -= 0.002
        return True


def _is_half_empty(descriptor: int) -> bool:
    """Whether a pipe is less than half full. The other half is left for what the script prints."""
    with suppress(OSError, AttributeError):  # The descriptor is not a pipe, or this is not Linux.
        size = fcntl.fcntl(descriptor, fcntl.F_GETPIPE_SZ)
        return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder) < size // 2
    return True
