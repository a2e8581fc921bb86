"""What both sides share: a thread that talks to the store, and a reducer that keeps every deadline."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import anyio

from busylog._base.failures import Failure
from busylog._base.threads import BusThread
from busylog.reduce.ranks.identity import Ranks, Store, StoreFinder, has_process_group
from busylog.reduce.reducer import GRACE_SECONDS, Mail, Reducer

COLLECT_SECONDS, SEND_SECONDS = 0.1, 0.25
Wake = Callable[[], None]


class Link(ABC):
    """The thread that talks to the store. A frozen store blocks it, so every wait on it has a deadline."""

    def __init__(self, ranks: Ranks, mail: Mail, on_news: Wake) -> None:
        self.is_connected = False
        self.ended: str | None = None
        """Why the link has ended, or None while it works."""
        self._ranks, self._mail, self._on_news = ranks, mail, on_news
        self._nudge = threading.Event()
        self._is_urgent = self._is_stopping = False
        self._thread = BusThread("ranks", self._run, StoreFinder(ranks))

    def hurry(self, is_urgent: bool) -> None:
        if is_urgent and not self._is_urgent:
            self._nudge.set()
        self._is_urgent = is_urgent

    def nudge(self) -> None:
        self._nudge.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._nudge.set()
        self._thread.join(0.4)

    def _pause(self, seconds: float, has_news: object = False) -> bool:
        if has_news and self._is_urgent:
            self._on_news()
        # Many ranks in a hurry could swamp the store.
        self._nudge.wait(min(seconds, max(0.01, self._ranks.world / 5000)) if self._is_urgent else seconds)
        self._nudge.clear()
        return not self._is_stopping

    def _run(self, finder: StoreFinder) -> None:
        try:
            while (store := finder.connect()) is None:
                if not self._pause(COLLECT_SECONDS):
                    return
            self.is_connected = True
            self._serve(store)
        except Exception as error:
            self.ended = f"the job's store failed ({Failure.of(error).message.splitlines()[0]})"
        self._on_news()

    @abstractmethod
    def _serve(self, store: Store) -> None: ...


class LinkedReducer(Reducer):
    _link: Link

    @property
    def _is_alone(self) -> bool:
        ranks = self._ranks
        return (
            ranks.may_be_alone and ranks.writes and not (self._link.is_connected or has_process_group(ranks))
        )

    async def _wait(self, until: float, is_done: Callable[[], bool]) -> None:
        self.tick(True)
        while not is_done() and time.monotonic() < until:
            await anyio.sleep(0.005)
            self.tick(True)

    def _fail_overdue_futures(self, heard_at: float, ended: str | None = None) -> None:
        """`heard_at` is when the combiner was last known to be alive."""
        # The combiner's own wait may have begun a whole timeout after this rank's.
        oldest = time.monotonic() - 2 * self._ranks.timeout - GRACE_SECONDS
        for key, (end, since) in list(self._awaiting.items()):
            is_forgotten = end.future.awaited_since < oldest - self._ranks.longest_block
            if ended or max(since, heard_at) < oldest or is_forgotten:
                silent = f'rank {self._ranks.combiner} did not answer. For one rank alone, pass ranks="local"'
                self._answer(key, f"there are no averages over the ranks: {ended or silent}")
