"""Passes the child's output on, byte for byte, and keeps a copy. If ours is a terminal, so is the child's."""

import codecs
import os
import select
import subprocess
import termios
import threading
import time
from contextlib import suppress

from busylog.output.transcript import Transcript

_STREAMS = {1: "stdout", 2: "stderr"}
_MOST_LAST_READS = 100
"""Once the command has ended, what it has left fits in these."""


class _Channel:
    def __init__(self, target: int, transcript: Transcript) -> None:
        self._target, self._pieces = target, transcript.pieces
        self._source, self.end = os.openpty() if os.isatty(target) else os.pipe()
        if os.isatty(target):
            modes = termios.tcgetattr(target)
            modes[1] &= ~termios.OPOST  # The real terminal does that.
            termios.tcsetattr(self.end, termios.TCSANOW, modes)
            self.resize()
        self._stop_reading, self._stop = os.pipe()
        self.thread = threading.Thread(target=self._pass_on, daemon=True)

    def resize(self) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self._source, termios.tcgetwinsize(self._target))

    def stop(self) -> None:
        os.close(self._stop)
        self.thread.join()

    def _pass_on(self) -> None:
        decode, left = codecs.getincrementaldecoder("utf-8")("replace").decode, _MOST_LAST_READS
        with suppress(OSError):  # A terminal's end is an error. So is a reader's, which the child then meets.
            while left > 0:
                ready = select.select([self._source, self._stop_reading], [], [])[0]
                if self._source not in ready and not select.select([self._source], [], [], 0.05)[0]:
                    self._leave_to_cat()
                    break
                if not (data := os.read(self._source, 1 << 16)):
                    break
                self._pieces.append((_STREAMS[self._target], decode(data)))
                self._write(data)
                left -= self._stop_reading in ready
            else:
                self._leave_to_cat()
        os.close(self._source)

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:  # Another program has left the terminal so.
                time.sleep(0.01)

    def _leave_to_cat(self) -> None:
        """The command has ended, but something that it started may go on printing."""
        cat = subprocess.Popen(["cat"], stdin=self._source, stdout=self._target, stderr=subprocess.DEVNULL)
        cat.returncode = 0


class Relay:
    def __init__(self, transcript: Transcript) -> None:
        self._channels: dict[int, _Channel] = {}
        for target in _STREAMS:
            with suppress(OSError):  # It is closed.
                is_shared = 1 in self._channels and os.path.sameopenfile(1, target)  # Then the order matters.
                os.fstat(target)
                self._channels[target] = self._channels[1] if is_shared else _Channel(target, transcript)
        self.ends = {target: channel.end for target, channel in self._channels.items()}
        """What the child is to write to, by the number of its stream."""

    def start(self) -> None:
        for channel in set(self._channels.values()):
            os.close(channel.end)
            channel.thread.start()

    def resize(self) -> None:
        for channel in self._channels.values():
            channel.resize()

    def finish(self) -> None:
        for channel in set(self._channels.values()):
            channel.stop()
