"""Keeps secrets out of the run's folder and out of messages."""

import re
from typing import Any

_MASK = "***"
_SECRET_KEY = re.compile(
    r"(.*_)?(api_key|password|secret|secret_key|access_token|auth_token|webhook_url)", re.IGNORECASE
)
_known: set[str] = set()


def add_secret(secret: str) -> None:
    _known.add(secret)


def masked_text(text: str) -> str:
    for secret in list(_known):
        text = text.replace(secret, _MASK)
    return text


def masked(value: Any, key: str = "", section: str = "") -> Any:
    """Plain data, less known secrets and the strings under keys that are named like one."""
    if isinstance(value, dict):
        return {name: masked(item, str(name), key) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, key, section) for item in value]
    if not isinstance(value, str):
        return value
    is_secret = _SECRET_KEY.fullmatch(key) or (section.lower(), key) == ("webhook", "url")
    return _MASK if is_secret and value else masked_text(value)
