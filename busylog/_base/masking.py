"""Keeps secrets out of the run's folder, out of services and out of messages.

A secret gives itself away by its name, by its shape, or by having been seen before. Every function here
applies that one rule, and takes time in proportion to the text.
"""

import base64
import hashlib
import os
import re
import string
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

MASK = "***"
_DIFF_NOTICE = f"# busylog masked secrets in this diff as {MASK}. Put them back before you `git apply` it.\n"

_Span = tuple[int, int]
_Hint = Literal["secret", "word", "maybe"] | None
"""What a name says of its value. A "word" is a secret's name that prose has too."""

_OWNERS = (
    "access|account|admin|anthropic|api|app|auth|aws|azure|bearer|bot|claude|client|cohere|comet|databricks|db"
    "|deepseek|deploy|discord|encryption|gcp|gemini|gh|github|gitlab|google|groq|hf|hub|huggingface|kaggle"
    "|license|mistral|mlflow|neptune|ngc|npm|oauth|open_?ai|openrouter|private|pypi|refresh|replicate|sas"
    "|secret|security|signing|slack|ssh|telegram|together|tracking|wand_?b"
)
_SECRET_NAME = re.compile(
    r"(?:api_?keys?|pass(?:words?|wd|phrase)|secrets?|credentials?|authorization|webhook_?url"
    r"|(?:secret|access|account|private)_?key|(?:access|auth|session)_?token"
    rf"|(?<![a-z])(?:{_OWNERS})_?(?:key|token|pass|pwd)|(?:^_*|\.)token)$"
)
_MAYBE_SECRET_NAME = re.compile(r"(?<![a-z])(?:key|token|pass|pwd|auth)$")
_HARMLESS_NAME = re.compile(r"(?:cache|sort|hash|public|primary|partition|object|s3|run|data|dataset)_key$")
_WORD_BREAK = re.compile(r"-|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_NAME_LETTERS = string.ascii_letters + string.digits + "_.-"
_LONGEST_NAME = 80
_NAME_ENDING = re.compile(
    r"(?:keys?|token|pass(?:words?|wd|phrase)?|pwd|secrets?|credentials?|auth(?:orization)?|webhook[_-]?url)"
    r"""(?=[\\"'=: \t])"""
)

# What follows a name in code, a repr, JSON, YAML, a command line, a header or a URL's query.
_VALUE = re.compile(
    r"""(?: :[ ]?[\w.\[\]| ]{1,40}?[ ]=[ ](?=\w?["'])
          | (?P<sign> (?:\\?["']\]?)? [ \t]* (?::=|=>?(?!=)|:(?!:)) [ \t]*+ )
          | (?P<comma> ["'],[ ]*(?:default=)?(?=b?["'][^-]) )
          | (?P<space> [ \t]++(?!-) ) )
        (?: (?:\(\s*)? [bfru]? (?P<quote>"{3}|'{3}|\\?["'])
                (?P<quoted> (?:(?!(?P=quote))(?:\\.|.|(?=\n)(?<=["']{3})\n))*+ )
          | (?P<wrapped> \[[^\]\n]*+\]? (?<!\[) | \[\s*["'][^\]]{0,2000}\] | \{\s*["'][^}]{0,2000}+\}?
                | [A-Z]\w*\(b?["'][^)\n]*+\)? )
          | (?P<bare> (?:(?:Bearer|Basic|Token)[ ]+)? [^\s,;&)}"'`]++ ) )""",
    re.VERBOSE,
)
_ARGUMENT = re.compile(r"([\w.+/-]+)=(.+)", re.DOTALL)
_ENOUGH_TO_JUDGE = 300
# A variable, a format's field, a tokenizer's special token, or a blank.
_STAND_IN = re.compile(
    r"""(?:(?:Bearer|Basic|Token)[ ])?
        (?: \$[{(][^,]* | \$[A-Z_]+ | \{(?:[A-Za-z_][\w.]*(?:[\[(].*)?)?\}? | \{\{[^"]* | %s
          | <[^\s<>=]*> | \[[A-Z_]*\] | [.?*]* )""",
    re.VERBOSE,
)
_HOLDS_A_STRING = re.compile(r"""(?:\w+\(b?|[\[{]\s*)["']""")
_NO_VALUE = re.compile(r"(?:none|true|false|null|str|bytes|int|bool|~)[.:]?", re.IGNORECASE)
_CALL_OR_ITEM = re.compile(r"[A-Za-z_][\w.]*[(\[]")
_ATTRIBUTE = re.compile(r"[A-Za-z_]+(?:\.[A-Za-z_]+)+")
_QUANTITY = re.compile(r"[-+]?\d{1,7}(?:\.\d+)?(?:e-?\d+)?[a-z%/]{0,3}\.?")
_MORE_WORDS = re.compile(r" [A-Za-z]+\b(?![=:])")
_AFTER_A_STRING = re.compile(r"[,)\]};]|\s*$| [+%]|\.format")
_LETTERS_AND_DIGITS = re.compile(r"\d[A-Za-z]|[A-Za-z]\d")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_ENCODED = re.compile(r"[\w+/=.~-]{16,}")

# Each begins with plain letters, and only then looks behind, as that lets `re` skip quickly.
_SHAPE = re.compile(
    r"""hf_(?<!\w...)[A-Za-z0-9]{20,} | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,} | glpat-[\w-]{20,}
      | sk-(?<![\w-]...)(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,}|[A-Za-z0-9]{20,}) | sk_live_\w{20,}
      | A[KS]IA(?<!\w....)[A-Z0-9]{16}\b | AIza(?<!\w....)[\w-]{35} | xox[a-z]-[\w-]{10,}
      | wandb_v1_\w{20,} | pypi-AgE[\w-]{20,} | gsk_[A-Za-z0-9]{40,}
      | eyJ(?<![\w-]...)[\w-]{8,}+\.eyJ[\w-]++\.[\w-]*
      | Bearer[ ](?P<bearer>(?=[A-Za-z_.-]{0,40}\d)[\w.~+/=-]{16,})
      | ://(?: [^/:@\s]*+:(?P<password>[^/\s]+)(?=@)
             | (?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<hook>[\w/-]{20,}) )
      | -----BEGIN[ A-Z]{1,20}PRIVATE[ ]KEY(?:[ ]BLOCK)?-----\s*+
            (?P<key> (?:[^-]|-(?!----))++(?=-----END) | [\w+/=\\\s]++ )""",
    re.VERBOSE,
)

_FILE_IN_DIFF = re.compile(r"^(?=diff --git )", re.MULTILINE)
_SOURCE_FILE = re.compile(r'.*\.(?:pyi?|pyx|[cm]?[jt]sx?|c|cc|cpp|cuh?|h|hpp|go|rs|java|scala|jl|lua)"?\n')
_BINARY_BLOCK = re.compile(r"^(?:literal|delta) \d+\n((?:.+\n)++)", re.MULTILINE)
_MOST_INFLATION = 30

_added: set[str] = set()
_known: set[str] = set()
"""The secrets of the environment, the command and the hparams, which are masked wherever they turn up."""
_last_seen: tuple[object, ...] = ()


def add_secret(secret: str) -> None:
    """Masks this text everywhere, even in the user's own samples."""
    if secret:
        _added.add(secret)
        _known.add(secret)


def fingerprint(address: str) -> str:
    """Tells one secret address from another, and is too short to give either away."""
    return hashlib.sha256(os.fsencode(address)).hexdigest()[:6]


def masked(value: Any, name: str | None = None) -> Any:
    """Masks the secrets in plain data, and remembers them for `masked_text`."""
    _learn_from_process()
    path, count = () if name is None else (name,), len(_known)
    copied = _masked(value, path)
    return copied if len(_known) == count else _masked(value, path)  # A copy may come before the name.


def masked_text(text: str, name: str = "") -> str:
    """Masks the secrets in any text. `name` is what the text is the value of."""
    if name and _is_secret_at(name, text):
        return MASK
    _learn_from_process()
    return _without(text, _secrets_in(text))


def masked_errors(texts: list[str]) -> list[str]:
    return list(map(masked_text, texts))


def masked_sample(text: str) -> str:
    """The user's own data loses only the webhook's URL."""
    _learn_from_process()
    return _without(text, [span for secret in tuple(_added) for span in _copies(secret, text)])


def masked_diff(diff: bytes) -> bytes:
    """Masks the output of `git diff`. If anything was masked, a first line says so."""
    _learn_from_process()
    text = diff.decode(errors="surrogateescape")
    shown = "".join(map(_masked_file, _FILE_IN_DIFF.split(text)))
    return diff if shown == text else (_DIFF_NOTICE + shown).encode(errors="surrogateescape")


def _masked_file(patch: str) -> str:
    header, is_binary, blocks = patch.partition("\nGIT binary patch\n")
    if is_binary:
        has_secret = any(_secrets_in(_inflated(block)) for block in _BINARY_BLOCK.findall(blocks))
        return f"{header}{is_binary}{MASK}\n" if has_secret else patch
    lines = patch.split("\n")
    content = "\n".join(line[1:] for line in lines)  # Without each line's "+" or "-".
    shown = _without(content, _secrets_in(content, is_source=bool(_SOURCE_FILE.match(patch))))
    return "\n".join(line[:1] + rest for line, rest in zip(lines, shown.split("\n"), strict=True))


def _inflated(block: str) -> str:
    """The content of a block in a binary patch. Each of its lines begins with its length."""
    with suppress(ValueError, zlib.error):
        packed = base64.b85decode("".join(line[1:] for line in block.split()))
        return zlib.decompressobj().decompress(packed, _MOST_INFLATION * len(packed)).decode("latin-1")
    return ""


def _learn_from_process() -> None:
    """Looks again whenever the command or the environment has changed, as by `load_dotenv`."""
    global _last_seen
    variables: Any = getattr(os.environ, "_data", os.environ)  # Comparing `os.environ` would decode it all.
    if (variables, sys.orig_argv, sys.argv) == _last_seen:
        return
    seen, environment = (dict(variables), list(sys.orig_argv), list(sys.argv)), {}
    with suppress(KeyError):  # Another thread has removed one, so the next call looks again.
        environment = dict(os.environ)
    add_secret(environment.get("BUSYLOG_WEBHOOK_URL", "").strip())
    _masked([environment, *seen[1:]], ())
    _last_seen = seen


def _learn(secret: str) -> None:
    """A short or plain secret may well be a word that other text has too, and a key's file is no secret."""
    secret = secret.strip()
    is_distinct = len(secret) >= (8 if _LETTERS_AND_DIGITS.search(secret) else 12)
    if is_distinct and secret not in _known and not os.path.exists(secret):
        _known.add(secret)


def _masked(value: Any, path: tuple[str, ...]) -> Any:
    if isinstance(value, dict):
        label = value.get("name", value.get("key"))  # As in {"name": "API_KEY", "value": ...}.
        labels = {"value": label} if isinstance(label, str) and _hint(label) else {}
        copied: dict[Any, Any] = {}
        for key, item in value.items():
            shown = _masked(key, ()) if isinstance(key, str) else key
            while shown in copied:
                shown += "_"
            copied[shown] = _masked(item, (*path, str(labels.get(key, key))))
        return copied
    if isinstance(value, list | tuple):
        return [_masked_item(item, (*path, *_name_before(value, at))) for at, item in enumerate(value)]
    name = path[-1] if path else ""
    if type(value) is int:  # YAML reads a password of digits as a number.
        return MASK if _takes_numbers(name) else value
    if not isinstance(value, str | bytes) or not value:
        return value
    text = value if isinstance(value, str) else value.decode("latin-1")
    if _is_secret_at(name, text):
        _learn(text)
        return MASK
    if _is_within_secrets(path):
        if _looks_random(text):
            _learn(text)
        return MASK
    if isinstance(value, bytes):
        return value
    for start, end in (spans := _secrets_in(text)):
        _learn(text[start:end])
    return _without(text, spans)


def _masked_item(item: Any, path: tuple[str, ...]) -> Any:
    """In a command, all that follows an argument's "=" is its value, whatever characters that has."""
    if isinstance(item, str) and (argument := _ARGUMENT.fullmatch(item)):
        name, value = argument.groups()
        if _is_secret_at(name, value) and not _NO_VALUE.fullmatch(value):
            _learn(value.strip("\"'"))
            item = f"{name}={MASK}"
    return _masked(item, path)


def _name_before(items: Any, index: int) -> tuple[str, ...]:
    """Returns the secret's name just before `items[index]`, if that is an option or the first of a pair."""
    before = items[index - 1] if index else None
    if not (isinstance(before, str) and _hint(before)) or "=" in before:
        return ()
    is_option = before.startswith("-") and not str(items[index]).startswith("--")
    return (before,) if is_option or (len(items) == 2 and not before.startswith("-")) else ()


def _is_within_secrets(path: tuple[str, ...]) -> bool:
    outer = [part for part in path[:-1] if part.lower() != "token"]  # That one holds a token's traits.
    if any(part == "storage_options" or _hint(part) in ("secret", "word") for part in outer):
        return True
    return path[-1:] == ("storage_options",) or [part.lower() for part in path[-2:]] == ["webhook", "url"]


def _hint(name: str) -> _Hint:
    return _hint_of_ending(name[-_LONGEST_NAME:])


@lru_cache(4096)
def _hint_of_ending(name: str) -> _Hint:
    words = _WORD_BREAK.sub("_", name).lower().replace("/", ".")
    if words in ("token", "secret", "secrets"):
        return "word"
    if _SECRET_NAME.search(words):
        return "secret"
    return "maybe" if _MAYBE_SECRET_NAME.search(words) and not _HARMLESS_NAME.search(words) else None


def _takes_numbers(name: str) -> bool:
    """A number is a count in `n_secrets`, and an id in `token`."""
    return _hint(name) in ("secret", "word") and not name.lower().endswith(
        ("secrets", "keys", "words", "token")
    )


def _looks_random(value: str) -> bool:
    return bool(_ENCODED.fullmatch(value)) and any(map(_LETTERS_AND_DIGITS.search, _LONG_RUN.findall(value)))


def _is_secret_at(name: str, value: str) -> bool:
    if (hint := _hint(name)) is None or _STAND_IN.fullmatch(value):
        return False
    return hint != "maybe" or _looks_random(value)


def _secrets_in(text: str, *, is_source: bool = False) -> list[_Span]:
    spans = [span for secret in tuple(_known) if secret in text for span in _copies(secret, text)]
    for found in _SHAPE.finditer(text):
        if not _STAND_IN.fullmatch(found[part := found.lastgroup or 0]):
            spans.append(found.span(part))
    lowered, at = text.replace("\u0130", "i").lower(), 0  # That one letter would grow to two.
    while ending := _NAME_ENDING.search(lowered, at):
        at = ending.end()
        if span := _value_after(text, at, is_source):
            spans.append(span)
            at = span[1]
    return spans


def _copies(secret: str, text: str) -> Iterator[_Span]:
    end = 0
    while (start := text.find(secret, end)) >= 0:
        yield start, (end := start + len(secret))


def _value_after(text: str, at: int, is_source: bool) -> _Span | None:
    """Finds the value of the name that ends at `at`, if it is a secret."""
    if not (found := _VALUE.match(text, at, at + _ENOUGH_TO_JUDGE)):
        return None
    line = text[max(at - _ENOUGH_TO_JUDGE, 0) : at].rpartition("\n")[2]
    before = line.rstrip(_NAME_LETTERS)
    name, kind = line[len(before) :], found.lastgroup or ""
    if not _is_secret_at(name, found[kind]):
        return None
    if found["space"] and not name.startswith("--"):
        return None
    if found["comma"] and not (before.endswith(('("', "('")) or name.startswith("--")):
        return None
    if kind == "quoted":
        is_open = (line + text[at : found.start("quote")]).count(found["quote"]) % 2
        if is_open and _AFTER_A_STRING.match(found[kind]):  # As in input("Password: ").
            return None
    elif not _looks_random(found[kind]):
        context = line + (found["sign"] or "")
        is_code = is_source and not ("#" in line or context.count('"') % 2 or context.count("'") % 2)
        if is_code and not _HOLDS_A_STRING.match(found[kind]):
            return None
        if kind == "bare" and _is_ordinary(name, found):
            return None
    whole = _VALUE.match(text, at) or found
    return whole.span(whole.lastgroup or 0)


def _is_ordinary(name: str, found: re.Match[str]) -> bool:
    """Whether a value with no quotes is code or prose."""
    value = found["bare"]
    if _NO_VALUE.fullmatch(value) or _CALL_OR_ITEM.match(value) or value.startswith("("):
        return True
    if _QUANTITY.fullmatch(value):
        return not _takes_numbers(name)
    if value == name or (_ATTRIBUTE.fullmatch(value) and (found["sign"] != "=" or _hint(value))):
        return True
    if found["sign"] in ("=", None):
        return False
    if _hint(name) == "word":
        return len(value) < 6 or not _LETTERS_AND_DIGITS.search(value)
    return value.isalpha() and bool(_MORE_WORDS.match(found.string, found.end()))


def _without(text: str, spans: list[_Span]) -> str:
    """Keeps the line breaks, on which a diff depends."""
    if not spans:
        return text
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], MASK]
        if end > done:
            hidden = text[max(start, done) : end].split("\n")
            parts += [f"\n{MASK}" if line else "\n" for line in hidden[1:]]
            done = end
    return "".join(parts) + text[done:]
