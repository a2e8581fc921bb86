"""Keeps secrets out of the run's folder and out of messages."""

import hashlib
import os
import re
import sys
from typing import Any

MASK = "***"
_ENDINGS = (
    r"api[_-]?keys?|pass(?:words?|wd|phrase)|secrets?|credentials|authorization|webhook[_-]?url"
    r"|(?:secret|access|account|private|wandb)[_-]?key"
    r"|(?:access|api|auth|bearer|bot|hf|hub|refresh|session|slack|tracking)[_-]?token"
)
_SECRET_KEY = re.compile(rf"(?:{_ENDINGS}|^-*token)$", re.IGNORECASE)
# Matches a key and its value in a repr, JSON, a command line, a header or a URL's query.
# It leaves "secret: " and "token: " alone, as prose may have those.
_SECRET_IN_TEXT = re.compile(
    rf"""(?P<key>(?:{_ENDINGS}|(?<![\w.])token)
        (?: \s*=\s* | \\?["']\s*[:=]\s* | (?<!secret)(?<!\btoken):[ \t]* )
      | \(["'][\w.-]{{0,80}}?(?:{_ENDINGS})["'],\s*
      | (?<!\S)--(?:[\w.-]{{0,80}}?(?:{_ENDINGS})|token)[ ]+(?!-) )
    (?!(?:None|True|False|null)\b)
    (?: b?(?P<quote>\\?["'])(?:\\.|.)*?(?:(?P=quote)|$) | \[[^\]]*\]? | \{{[^}}]*\}}?
      | (?:(?:Bearer|Basic|Token)[ ]+)?(?:\w+\([^)]*\)?|[^\s,;&)}}"']+) )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*:)[^/\s]*(?=@)")
_SHORTEST_TO_SEEK = 12  # A shorter secret may well be a word that other settings have too.
_known: set[str] = set()
_given_away: set[str] = set()
"""Every secret that has been recognised by its key so far."""


def add_secret(secret: str) -> None:
    _known.add(secret)


def fingerprint(address: str) -> str:
    """Tells one secret address from another, and is too short to give either away."""
    return hashlib.sha256(os.fsencode(address)).hexdigest()[:6]


def masked_text(text: str) -> str:
    for secret in filter(None, [*_known, os.environ.get("BUSYLOG_WEBHOOK_URL", "").strip()]):
        text = text.replace(secret, MASK)
    return text


def masked(value: Any, name: str | None = None) -> Any:
    """Masks the secrets in plain data. A secret found by its key is also masked wherever else it appears."""
    found: set[str] = set()
    value = _masked(value, () if name is None else (name,), found)
    _given_away.update(found)
    return _without(value, sorted(found, key=len, reverse=True)) if found else value


def masked_errors(texts: list[str]) -> list[str]:
    """Masks error texts, which may quote a bare secret from the command, the environment or the hparams."""
    masked([sys.orig_argv, [each.split("=", 1) for each in sys.orig_argv], dict(os.environ)])
    return [_without(masked(text), sorted(_given_away.copy(), key=len, reverse=True)) for text in texts]


def _masked(value: Any, path: tuple[str, ...], found: set[str]) -> Any:
    if isinstance(value, dict):
        label = value.get("name", value.get("key"))  # As in {"name": "API_KEY", "value": ...}.
        labels = {"value": label} if isinstance(label, str) and _SECRET_KEY.search(label) else {}
        copied: dict[Any, Any] = {}
        for key, item in value.items():
            shown = _masked(key, (), found) if isinstance(key, str) else key
            while shown in copied:
                shown += "_"
            copied[shown] = _masked(item, (*path, str(labels.get(key, key))), found)
        return copied
    if isinstance(value, list | tuple):
        return [_masked(item, (*path, *_key_before(value, at)), found) for at, item in enumerate(value)]
    key = path[-1].lower() if path else ""
    if type(value) is int:  # YAML reads a password of digits as a number. "n_secrets" is a count.
        return MASK if _SECRET_KEY.search(key) and not key.endswith(("s", "token")) else value
    if not isinstance(value, str | bytes) or not value:
        return value
    if _SECRET_KEY.search(key):
        if isinstance(value, str) and len(value) >= _SHORTEST_TO_SEEK:
            found.add(value)
        return MASK
    outer = [part.lower() for part in path if part.lower() != "token"]
    if "storage_options" in outer or outer[-2:] == ["webhook", "url"] or any(map(_SECRET_KEY.search, outer)):
        return MASK
    if isinstance(value, bytes):
        return value
    text = _PASSWORD_IN_URL.sub(rf"\1{MASK}", masked_text(value))
    return _SECRET_IN_TEXT.sub(rf"\g<key>\g<quote>{MASK}\g<quote>", text)


def _key_before(items: Any, index: int) -> tuple[str, ...]:
    """Returns the secret key just before `items[index]`, if that is an option or the first of a pair."""
    before = items[index - 1] if index else None
    if not (isinstance(before, str) and _SECRET_KEY.search(before)):
        return ()
    is_option = before.startswith("-") and not str(items[index]).startswith("--")
    return (before,) if is_option or (len(items) == 2 and not before.startswith("-")) else ()


def _without(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, secrets) for item in value]
    for secret in secrets if isinstance(value, str) else ():
        value = value.replace(secret, MASK)
    return value
