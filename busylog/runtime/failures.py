"""What went wrong in a call, in a form that crosses threads and processes; and when to try again."""

import errno
import time
import traceback
from collections.abc import Hashable
from typing import NamedTuple

from busylog.errors import DISK_FULL

_OUTAGE_CODES = (*DISK_FULL, errno.EIO, errno.EROFS, errno.ESTALE, errno.ENETUNREACH, errno.EHOSTUNREACH)
_FIRST_DELAY, _LONGEST_DELAY, _LONGEST_DELAY_IF_AWAITED = 0.02, 30.0, 0.25
PATIENCE_SECONDS = 3.0


class Failure(NamedTuple):
    kind: str
    message: str
    is_outage: bool = False
    """The disk or the network is at fault, so no event is to blame."""
    is_disk_full: bool = False
    is_death: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        chain: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and link not in chain:
            chain.append(link)
            link = link.__cause__ or link.__context__
        codes = {link.errno for link in chain if isinstance(link, OSError)}
        return cls(
            type(error).__name__,
            traceback.format_exception_only(error)[0].strip()[:500],
            is_outage=any(isinstance(link, ConnectionError | TimeoutError) for link in chain)
            or not codes.isdisjoint(_OUTAGE_CODES),
            is_disk_full=not codes.isdisjoint(DISK_FULL),
        )

    def cause(self, who: str) -> Hashable:
        """One full disk fails everything on it, and is worth one warning."""
        return "disk full" if self.is_disk_full else (who, self.kind)


class Retries:
    """A run of failures with no success in between."""

    def __init__(self) -> None:
        self.total = 0
        self.in_a_row = 0
        self.failure: Failure | None = None
        self._since = 0.0

    def failed(self, failure: Failure) -> None:
        if not self.in_a_row:
            self._since = time.monotonic()
        self.total += 1
        self.in_a_row += 1
        self.failure = failure

    def succeeded(self) -> None:
        self.in_a_row, self.failure = 0, None

    def delay(self, *, awaited: bool) -> float:
        longest = _LONGEST_DELAY_IF_AWAITED if awaited else _LONGEST_DELAY
        return min(_FIRST_DELAY * 2.0 ** min(self.in_a_row - 1, 20), longest)

    @property
    def is_hopeless(self) -> bool:
        """Then `flush` and `close` stop waiting, though the retries go on while the bus is open."""
        return self.in_a_row > 0 and time.monotonic() - self._since >= PATIENCE_SECONDS
