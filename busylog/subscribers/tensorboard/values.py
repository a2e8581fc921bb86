"""Reads the values in TensorBoard's own records."""

import json
from contextlib import suppress
from typing import Any

from tensorboard.plugins.hparams import metadata

from busylog.events import HParams

_OLD_STYLES = {"simple_value": "scalars", "image": "images", "histo": "histograms", "audio": "audio"}
"""The plugin for each field that holds a value with no metadata."""


def plugin_of(value: Any) -> str:
    """Empty if the value doesn't say."""
    return _OLD_STYLES.get(value.WhichOneof("value")) or str(value.metadata.plugin_data.plugin_name)


def hparams_in(value: Any) -> HParams | None:
    if value.tag != metadata.SESSION_START_INFO_TAG:
        return None
    start = metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)
    return HParams({name: _setting(start.hparams[name]) for name in sorted(start.hparams)})


def hparams_in_text(name: str, text: str) -> HParams | None:
    """The Transformers Trainer logs its settings as text."""
    if name in ("args", "model_config") and text.startswith("{"):
        with suppress(ValueError, RecursionError):
            return HParams(json.loads(text), name=None if name == "args" else "model")
    return None


def _setting(value: Any) -> Any:
    """TensorBoard keeps every number as a float."""
    kind = value.WhichOneof("kind")
    found = getattr(value, kind) if kind in ("number_value", "string_value", "bool_value") else None
    return int(found) if isinstance(found, float) and found.is_integer() and abs(found) < 2**53 else found
