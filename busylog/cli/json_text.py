"""Prepares values for strict JSON."""

import math
from typing import Any


def json_safe(value: Any) -> Any:
    """JSON has no NaN and no infinity. They become strings that `float` and JavaScript can read."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
