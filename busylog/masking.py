"""Keeps secrets out of the run's folder and out of messages."""

import hashlib
import os
import re
from typing import Any

_MASK = "***"
_SECRET_KEY = re.compile(
    r"(.*[_./-])?(api[_-]?key|password|secret|(secret|access|account)[_-]key"
    r"|(access|auth|hf|hub)[_-]token|webhook_url)",
    re.IGNORECASE,
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*:)[^/\s]*(?=@)")
_known: set[str] = set()


def add_secret(secret: str) -> None:
    _known.add(secret)


def fingerprint(address: str) -> str:
    """Tells one secret address from another, and is too short to give either away."""
    return hashlib.sha256(os.fsencode(address)).hexdigest()[:6]


def masked_text(text: str) -> str:
    for secret in filter(None, [*_known, os.environ.get("BUSYLOG_WEBHOOK_URL", "").strip()]):
        text = text.replace(secret, _MASK)
    return text


def masked(value: Any, path: tuple[str, ...] = ()) -> Any:
    """Plain data, less known secrets, passwords in URLs, and strings whose key is named like a secret."""
    if isinstance(value, dict):
        return {name: masked(item, (*path, str(name).lower())) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, path) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if (
        "storage_options" in path
        or path[-2:] == ("webhook", "url")
        or (path and _SECRET_KEY.fullmatch(path[-1]))
    ):
        return _MASK
    return _PASSWORD_IN_URL.sub(rf"\1{_MASK}", masked_text(value))
