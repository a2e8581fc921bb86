"""The thread that talks to the store. A frozen store blocks it, so every deadline is kept elsewhere."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Literal

from busylog.capture.inbox import BusThread
from busylog.journal.records import Data
from busylog.reduce.mailbox import Collector, Sender, Store, WriterClosed
from busylog.reduce.messages import Frontier, Letter, Share, Verdict
from busylog.reduce.ranks import Ranks, StoreFinder
from busylog.runtime.failures import Failure
from busylog.warner import Warner

COLLECT_SECONDS, SEND_SECONDS = 0.1, 0.25
_MOST_VALUES_A_LETTER = 20_000  # The store takes 8 MiB at a time.


class Link(ABC):
    def __init__(self, ranks: Ranks, folder: str, warn: Warner, on_news: Callable[[], None]) -> None:
        self.is_urgent = False
        self.is_connected = False
        self.ended: str | None = None
        """Why nothing more can pass."""
        self._ranks, self._folder, self._warn, self._on_news = ranks, folder, warn, on_news
        self._nudge = threading.Event()
        self._is_stopping = False
        self._thread = BusThread(target=self._run, args=(StoreFinder(),), name="busylog ranks", daemon=True)
        self._thread.start()

    def hurry(self, is_urgent: bool) -> None:
        if is_urgent and not self.is_urgent:
            self._nudge.set()
        self.is_urgent = is_urgent

    def stop(self) -> None:
        self._is_stopping = True
        self._nudge.set()
        self._thread.join(0.4)

    def _pause(self, seconds: float) -> bool:
        # Many ranks in a hurry could swamp the store.
        self._nudge.wait(min(seconds, max(0.01, self._ranks.world / 5000)) if self.is_urgent else seconds)
        self._nudge.clear()
        return not self._is_stopping

    def _run(self, finder: StoreFinder) -> None:
        try:
            while (store := finder.connect()) is None:
                if not self._pause(COLLECT_SECONDS):
                    return
            self.is_connected = True
            self._serve(store)
        except WriterClosed:
            self.ended = "the writer has closed its bus"
        except Exception as error:
            self.ended = f"the job's store failed ({Failure.of(error).message.splitlines()[0]})"
        self._on_news()

    @abstractmethod
    def _serve(self, store: Store) -> None: ...


class WriterLink(Link):
    def __init__(self, ranks: Ranks, folder: str, warn: Warner, on_news: Callable[[], None]) -> None:
        self.letters: deque[Letter] = deque()
        self.verdicts: deque[list[Verdict]] = deque()
        self.read_by_all = 0
        super().__init__(ranks, folder, warn, on_news)

    def _serve(self, store: Store) -> None:
        collector = Collector(store, self._ranks.rank, self._folder, self._ranks.line)
        while self._pause(COLLECT_SECONDS):
            while self.verdicts:
                collector.publish(self.verdicts.popleft())
            collector.forget_verdicts(self.read_by_all)
            self.letters.extend(collector.collect())
            if self.letters and self.is_urgent:
                self._on_news()
        collector.close()


class RankLink(Link):
    def __init__(self, ranks: Ranks, folder: str, warn: Warner, on_news: Callable[[], None]) -> None:
        self.outbox: deque[Share | Data] = deque()
        self.unconfirmed: Letter | None = None
        self.frontier = Frontier()
        """Replaced, never changed, and only after the shares that it covers are in the outbox."""
        self.state: Literal["open", "finished", "failed"] = "open"
        self.is_leaving = self.has_writer = False
        self.verdicts: deque[Verdict] = deque()
        self.expects_verdicts = False
        self.told = Letter(ranks.rank, 0)
        """The last letter that the writer is sure to get."""
        super().__init__(ranks, folder, warn, on_news)

    @property
    def has_told_all(self) -> bool:
        told = self.told
        is_current = (told.frontier, told.state, told.is_gone) == (self.frontier, self.state, self.is_leaving)
        return is_current and not self.outbox and self.unconfirmed is None

    def _serve(self, store: Store) -> None:
        sender = Sender(store, self._ranks.combiner, self._folder, self._ranks.line)
        began, sent_at = time.monotonic(), -math.inf
        while not sender.find_writer():
            if not self._pause(min(0.02 + (time.monotonic() - began) / 10, 1)):
                return
        self.has_writer = True
        while True:
            now, timeout = time.monotonic(), self._ranks.timeout
            is_due = not self.has_told_all or now - sent_at > min(timeout / 4, 2)
            if is_due or self.expects_verdicts:
                self.verdicts.extend(sender.listen())
                is_due |= sender.verdicts_read != self.told.verdicts_read
            # Mail for a writer that has died would pile up in the store.
            if is_due and now - sender.heard_at < timeout:
                self.unconfirmed = letter = self.unconfirmed or self._next_letter(sender.verdicts_read)
                if not sender.send(letter):
                    continue
                self.told, self.unconfirmed, sent_at = letter, None, now
                if letter.is_gone:
                    return
            if self.verdicts and self.is_urgent:
                self._on_news()
            if not self._pause(0 if self.outbox and sent_at == now else SEND_SECONDS):
                return

    def _next_letter(self, verdicts_read: int) -> Letter:
        is_leaving, state, frontier = self.is_leaving, self.state, self.frontier
        self.unconfirmed = letter = Letter(
            self._ranks.rank, self.told.number + 1, verdicts_read=verdicts_read
        )
        values = 0
        while self.outbox and values < _MOST_VALUES_A_LETTER:
            item = self.outbox.popleft()
            if isinstance(item, Share):
                letter.shares.append(item)
                values += len(item.sums) + 1
            else:
                letter.records.append(item)
                values += len(item.fields) // 100 + 1
        if values < _MOST_VALUES_A_LETTER:
            letter.frontier, letter.state, letter.is_gone = frontier, state, is_leaving
        else:
            letter.frontier = self.told.frontier
        return letter
