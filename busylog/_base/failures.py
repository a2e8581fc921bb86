"""What went wrong in a call, in a form that crosses threads and processes."""

import errno
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from busylog._base.masking import masked_text
from busylog.errors import DISK_FULL

_OUTAGE_CODES = (*DISK_FULL, errno.EIO, errno.EROFS, errno.ESTALE, errno.ENETUNREACH, errno.EHOSTUNREACH)
_REFUSALS = (400, 413, 422)
_LONGEST_RETRY_AFTER = 3600.0


class Failure(NamedTuple):
    kind: str
    message: str
    is_outage: bool = False
    """The disk, the network or a service is at fault, so no event is to blame."""
    is_disk_full: bool = False
    is_death: bool = False
    is_refusal: bool = False
    """A service has said that it will never take this request."""
    retry_after: float = 0.0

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
        status, retry_after = next(filter(None, map(_http_answer, chain)), (0, 0.0))
        is_offline = any(isinstance(link, ConnectionError | TimeoutError) for link in chain)
        return cls(
            type(error).__name__,
            masked_text(traceback.format_exception_only(error)[0].strip())[:500],
            is_outage=status not in _REFUSALS
            if status
            else is_offline or not codes.isdisjoint(_OUTAGE_CODES),
            is_disk_full=not codes.isdisjoint(DISK_FULL),
            is_refusal=status in _REFUSALS,
            retry_after=retry_after,
        )

    @classmethod
    def of_call(cls, function: Callable[..., object], *arguments: object) -> "Failure | None":
        try:
            function(*arguments)
        except BaseException as error:  # Even `sys.exit` in a subscriber is only its own failure.
            return cls.of(error)
        return None

    def cause(self, who: str) -> Hashable:
        """Returns the key by which warnings are given once. All failures from a full disk share one key."""
        return "disk full" if self.is_disk_full else (who, self.kind)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, tuple(self)


def _received(kind: str, message: str, *rest: Any) -> Failure:
    """The trainer knows secrets that a subscriber's process doesn't, such as those of the hparams."""
    return Failure(kind, masked_text(message), *rest)


def _http_answer(error: Any) -> tuple[int, float] | None:
    """The status and `Retry-After` in an error of urllib, requests, httpx or aiohttp."""
    with suppress(Exception):  # Most errors are not HTTP errors.
        answer = getattr(error, "response", error)
        status, headers = int(getattr(answer, "status_code", None) or answer.status), answer.headers or {}
        return status, min(_seconds_asked(headers), _LONGEST_RETRY_AFTER)
    return None


def _seconds_asked(headers: Any) -> float:
    from email.utils import parsedate_to_datetime  # Any HTTP client has loaded it.

    asked = headers.get("Retry-After") or "0"
    with suppress(ValueError):
        return max(0.0, float(asked))
    with suppress(ValueError, TypeError):  # A date is by the server's clock, so it needs the server's `Date`.
        then, now = map(parsedate_to_datetime, (asked, headers.get("Date")))
        return max(0.0, (then - now).total_seconds())
    return 0.0
