"""Events as strict JSON."""

import json
import math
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


def line_of(event: Event) -> bytes:
    fields = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
    kind = fields.pop("kind") if isinstance(event, GenericEvent) else type(event).__name__
    if isinstance(event, Metrics):
        fields.pop("weight", None)
        if not event.detail:
            del fields["detail"]
    if isinstance(event, Alert) and event.step is None:
        del fields["axis"]
    return json.dumps(json_safe({"type": kind, **fields})).encode() + b"\n"
