"""Whatever the drop-in keeps of what it is given, it copies first."""

import copy
from typing import Any

import numpy as np


def copied(value: Any) -> Any:
    """Copies containers, arrays and tensors at every depth. Any other object, such as a model, is shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if hasattr(type(value), "detach"):
        return value.detach().clone()
    if type(value) in (list, tuple, set):
        return type(value)(map(copied, value))
    if isinstance(value, dict):
        own = copy.copy(value)
        dict.update(own, {key: copied(each) for key, each in dict.items(value)})
        return own
    return value
