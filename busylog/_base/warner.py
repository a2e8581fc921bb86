"""The warnings that busylog gives where it must not raise."""

import logging
import operator
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress

from busylog._base.masking import masked_text
from busylog._base.text import printable

logger = logging.getLogger("busylog")

terminating = threading.Event()
"""Set once a signal has stopped the main thread, which then holds whatever locks it held."""


class Warner:
    """Warns through the `busylog` logger, once for each cause."""

    def __init__(self, aside: Callable[[Callable[[str], None], str], object] = operator.call) -> None:
        self.aside = aside
        """Makes the logging call. Handlers are the user's code, so the bus's loop uses another thread."""
        self._given: set[Hashable] = set()

    def __call__(self, message: str, cause: Hashable = None) -> None:
        key = message if cause is None else cause
        if key not in self._given:
            self._given.add(key)
            text = "busylog: " + printable(masked_text(message), keep="\n")
            if terminating.is_set():
                with suppress(OSError):
                    os.write(2, f"{text}\n".encode())
            else:
                self.aside(logger.warning, text)
