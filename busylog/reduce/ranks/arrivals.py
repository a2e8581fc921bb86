"""Puts other ranks' rows on the right side of a rewind, as ranks don't go back at the same moment."""

from busylog.journal.history import Limits
from busylog.journal.records import Data
from busylog.reduce.ranks.protocol import Message, Sent
from busylog.reduce.timeline import Timeline

_MOST_BYTES_KEPT = 64 << 20


class Arrivals:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._early: list[Sent] = []
        self._bytes = 0

    def standing(self, message: Message) -> list[Data]:
        """The message's records, but for those that were rewound on their way."""
        kept = [sent for sent in message.lines if not self._was_rewound(sent, message.rewinds)]
        if self._early and not self._is_early(self._early[0]):
            self._forget_the_past()
        for sent in kept:
            if sent.record.axis is not None and self._is_early(sent) and self._bytes < _MOST_BYTES_KEPT:
                self._early.append(sent)
                self._bytes += len(sent.record.fields)
        return [sent.record for sent in kept]

    def early(self) -> list[Data]:
        """Rows that are written already, but belong after the writer's next rewind."""
        self._forget_the_past()
        return [sent.record for sent in self._early]

    def _forget_the_past(self) -> None:
        self._early = list(filter(self._is_early, self._early))
        self._bytes = sum(len(sent.record.fields) for sent in self._early)

    def _is_early(self, sent: Sent) -> bool:
        return sent.rewinds > self._timeline.now.rewinds or self._timeline.is_yet_to_resume

    def _was_rewound(self, sent: Sent, rewinds_by_now: int) -> bool:
        # A rank that has not gone back since may never do so. Then only the time can tell.
        return any(
            not Limits.of(rewind).keep(sent.record)
            for rewind in self._timeline.rewinds_after(sent.rewinds)
            if rewinds_by_now > sent.rewinds or sent.record.time < rewind.time
        )
