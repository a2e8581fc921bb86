"""Names for series in backends that have only one namespace."""

from collections.abc import Container

from busylog.events import Histogram


class Labels:
    """Gives each series a unique label. The first to use a name keeps it, and later ones get a suffix."""

    def __init__(self, stored: dict[str, dict[str, str]]) -> None:
        self._by_suffix = stored
        self._taken = {label for labels in stored.values() for label in labels.values()}

    def of(self, name: str, suffix: str, reserved: Container[str] = (), wanted: str | None = None) -> str:
        labels = self._by_suffix.setdefault(suffix, {})
        if name not in labels:
            label = wanted or name
            while label in self._taken or label in reserved:
                label += f"_{suffix}"
            self._taken.add(label)
            labels[name] = label
        return labels[name]

    def free(self, label: str) -> bool:
        """Takes a label from the series that has it, and returns whether one had."""
        if label not in self._taken:
            return False
        self._taken.remove(label)
        for labels in self._by_suffix.values():
            for name in [name for name, own in labels.items() if own == label]:
                del labels[name]
        return True


def media_suffix(kind: str, axis: str) -> str:
    return kind if axis == "step" else f"{kind}_{axis}"


def not_finite(event: Histogram) -> dict[str, int]:
    """Returns a histogram's counts of NaN and inf, if it has any, as scalars. No bin can hold them."""
    return {f"{event.name}/{what}": count for what in ("nan", "inf") if (count := getattr(event.data, what))}
