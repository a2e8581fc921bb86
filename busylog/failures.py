"""What went wrong in a call, in a form that crosses threads and processes."""

import errno
import traceback
from collections.abc import Callable, Hashable
from typing import NamedTuple

from busylog.errors import DISK_FULL

_OUTAGE_CODES = (*DISK_FULL, errno.EIO, errno.EROFS, errno.ESTALE, errno.ENETUNREACH, errno.EHOSTUNREACH)


class Failure(NamedTuple):
    kind: str
    message: str
    is_outage: bool = False
    """The disk or the network is at fault, so no event is to blame."""
    is_disk_full: bool = False
    is_death: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        while isinstance(error, BaseExceptionGroup):  # A task group's wrapper says nothing of the cause.
            error = error.exceptions[0]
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

    @classmethod
    def of_call(cls, function: Callable[..., object], *arguments: object) -> "Failure | None":
        try:
            function(*arguments)
        except BaseException as error:  # Even `sys.exit` in a subscriber is only its own failure.
            return cls.of(error)
        return None

    def cause(self, who: str) -> Hashable:
        """One full disk fails everything on it, and is worth one warning."""
        return "disk full" if self.is_disk_full else (who, self.kind)
