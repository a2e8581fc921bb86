"""How something is built on the core. A feature registers in `Loop.feature_makers`, or by `add_feature`."""

from collections.abc import Callable, Iterable

from busylog.journal.records import Data, Record
from busylog.reduce.parts import Result
from busylog.runtime.barrier import Barrier


class Feature:
    """Its hooks run on the bus's thread, so none may block. Each does nothing unless it is overridden."""

    async def run(self) -> None:
        """A task for as long as the bus is open. It is cancelled at the end."""

    def on_change(self) -> None:
        """Called at each tick, and when the journal or the media have been written."""

    def on_subscribed(self) -> None:
        """The bus has its first subscribers, so events that are added from now on reach them."""

    def holds(self, record: Data) -> bool:
        """True keeps the record back. The feature must add it again, by `log_what_is_held` at the latest."""
        return False

    def on_record(self, record: Data) -> None:
        """Called just before any event but metrics is journalled."""

    def on_frame(self, records: list[Record]) -> None:
        """Called with each batch of this process's own records, metrics included, on every rank."""

    def on_result(self, result: Result) -> None:
        """Takes a total over the ranks that the core doesn't turn into a row."""

    def on_rewind(self) -> None:
        pass

    def log_what_is_held(self) -> None:
        """Called at a flush or a close, once subscribers have had their say."""

    def gate(self, barrier: Barrier | None) -> Callable[[], bool] | None:
        """Called on the caller's thread, before a flush, a close or a rewind is queued.

        The queue stays where it is for as long as the returned function gives True.
        """
        return None

    def on_closing(self) -> None:
        """Subscribers would miss any event that is added after this."""

    async def finish(self, barrier: Barrier) -> None:
        """The last work of a close, after the subscribers have closed."""

    def problems(self) -> Iterable[str]:
        """For the report. Any thread may ask."""
        return ()
