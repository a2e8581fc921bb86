"""What one of `busylog doctor`'s checks found."""

import threading
from collections.abc import Callable
from typing import Any

import msgspec

from busylog._base.text import printable

PATIENCE_SECONDS = 30.0
_NO_ANSWER = "there was no answer"


class Finding(msgspec.Struct):
    text: str
    ok: bool = True
    advice: str = ""
    """Given when a check passes, but something is slower than it could be."""
    figures: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.text, self.advice = printable(self.text), printable(self.advice)

    @property
    def has_hung(self) -> bool:
        return self.text.startswith(_NO_ANSWER)


def attempt(check: Callable[[], Finding]) -> Finding:
    """A check that raises or hangs, as on a dead mount or GPU, has failed."""
    found = [Finding(f"{_NO_ANSWER} in {PATIENCE_SECONDS:g} s", ok=False)]

    def run() -> None:
        try:
            found.append(check())
        except Exception as error:
            found.append(Finding(f"{type(error).__name__}: {error}".partition("\n")[0], ok=False))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return found[-1]
