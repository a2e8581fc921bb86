"""Warns once if a reopened run logs a name at an earlier step than before, with no rewind."""

from busylog.journal.history import kept_records
from busylog.journal.records import Record, Scalars
from busylog.journal.writer import JournalWriter
from busylog.warner import Warner

_RECENT_INDEX_ENTRIES = 16  # About 2 MB of journal.


class BackwardSteps:
    def __init__(self, writer: JournalWriter | None, warn: Warner) -> None:
        self.last: dict[str, dict[str, int]] = {}
        """By axis and name, for the names that have not been logged again yet."""
        self._warn = warn
        if writer is not None and writer.outline.end:
            start = writer.outline.index[-_RECENT_INDEX_ENTRIES:][0][0]
            for records in kept_records(writer.path, writer.outline, start):
                for record in records:
                    if isinstance(record, Scalars):
                        self.last.setdefault(record.axis, {}).update(
                            dict.fromkeys(record.values, record.step)
                        )

    def check(self, records: list[Record]) -> None:
        for record in records:
            if not isinstance(record, Scalars) or not (last := self.last.get(record.axis)):
                continue
            for name in record.values.keys() & last.keys():
                if record.step < (before := last.pop(name)):
                    axis = "" if record.axis == "step" else f", axis={record.axis!r}"
                    self._warn(
                        f"{name!r} went back from {record.axis} {before} to {record.step} in a resumed "
                        "run, so its curve will double back. To replace the old points, call "
                        f"bus.rewind({record.step}{axis}) or bus.load_state_dict(...) before logging. "
                        'To keep both runs, pass if_exists="new"'
                    )
                    self.last.clear()
                    return
        self.last = {axis: last for axis, last in self.last.items() if last}
