"""Events as strict JSON."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec

from busylog.events import Alert, Event, GenericEvent, Metrics


def json_safe(value: Any) -> Any:
    """JSON has no NaN and no infinity. They become strings that `float` and JavaScript can read."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    return [json_safe(item) for item in value] if isinstance(value, list | tuple | set) else str(value)


def _relative(value: Any, run_dir: Path) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], Path):
        return [_relative(each, run_dir) for each in value]
    return value.relative_to(run_dir) if isinstance(value, Path) and value.is_relative_to(run_dir) else value


def line_of(event: Event, run_dir: Path | None = None, label: str = "") -> bytes:
    """Returns the event as a JSON line. Paths inside `run_dir` are made relative, so the run can move."""
    fields = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
    kind = fields.pop("kind") if isinstance(event, GenericEvent) else type(event).__name__
    if isinstance(event, Metrics):
        fields.pop("weight", None)
        if not event.detail:
            del fields["detail"]
    elif run_dir:
        fields = {name: _relative(value, run_dir) for name, value in fields.items()}
    if isinstance(event, Alert) and event.step is None:
        del fields["axis"]
    return (
        json.dumps(json_safe({"type": kind, **fields} | ({"run": label} if label else {}))).encode() + b"\n"
    )
