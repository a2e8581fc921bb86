"""Carries letters to the writer, and verdicts back, through torch.distributed's store.

Ranks append to the mailbox that the writer's notice names. The writer moves the notice on before its last
read of a mailbox, so a rank that finds the notice unchanged after appending knows that it will be read.
Otherwise it sends again. No call here waits for another rank, and only spent keys are deleted.
"""

import secrets
import threading
import time
from typing import Any, Protocol

import msgspec

from busylog.reduce.messages import Letter, Verdict

_MAILBOX_SECONDS, _MAILBOX_BYTES = 1.0, 1 << 17
_OTHER_FOLDER_SECONDS = 1.0
_NOTHING = b"?"

_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode
_decode_letter = msgspec.msgpack.Decoder(Letter).decode

# This process's own part: the buses that it writes for, and those that it has sent to.
_open_here: dict[str, tuple[str, str]] = {}
_used_here: set[str] = set()
_listing = threading.Lock()


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> None: ...
    def append(self, key: str, value: Any, /) -> None: ...
    def compare_set(self, key: str, expected: Any, desired: Any, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...


class _Notice(msgspec.Struct, array_like=True):
    beat: int = 0
    """Moves while the writer lives, which tells it from the writer of an earlier attempt."""
    mailbox: int = 0
    first_verdicts: int = 0
    verdicts: int = 0


_decode_notice = msgspec.msgpack.Decoder(_Notice).decode


def _peek(store: Store, key: str) -> bytes | None:
    """Unlike `get`, this takes one round trip, and doesn't wait for a key that is missing."""
    value = store.compare_set(key, _NOTHING, _NOTHING)
    return None if value == _NOTHING else value


def _notice(store: Store, token: str) -> _Notice | None:
    found = _peek(store, f"{token}/notice")
    return None if found is None else _decode_notice(found)


def _writers(store: Store, writer: int) -> dict[str, tuple[str, str]]:
    return msgspec.msgpack.decode(
        _peek(store, f"busylog/{writer}") or b"\x80", type=dict[str, tuple[str, str]]
    )


def _delete_all(store: Store, token: str, notice: _Notice) -> None:
    store.delete_key(f"{token}/notice")
    for number in (notice.mailbox - 1, notice.mailbox):
        store.delete_key(f"{token}/mail/{number}")
    for number in range(notice.first_verdicts, notice.verdicts):
        store.delete_key(f"{token}/verdicts/{number}")


class Collector:
    """The writer's side. Its keys lie under a random token, so no two attempts or buses mix."""

    def __init__(self, store: Store, rank: int, folder: str, line: str = "") -> None:
        self._store, self._rank = store, rank
        self._token = f"busylog/{secrets.token_hex(8)}"
        self._notice = _Notice()
        self._opened_at, self._read = time.monotonic(), 0
        self._post()
        with _listing:
            for token in _writers(store, rank).keys() - _open_here.keys():
                if left_behind := _notice(store, token):
                    _delete_all(store, token, left_behind)
            _open_here[self._token] = (folder, line)
            store.set(f"busylog/{rank}", _encode(_open_here))

    def _post(self) -> None:
        self._notice.beat += 1
        self._store.set(f"{self._token}/notice", _encode(self._notice))

    def publish(self, verdicts: list[Verdict]) -> None:
        self._store.set(f"{self._token}/verdicts/{self._notice.verdicts}", _encode(verdicts))
        self._notice.verdicts += 1

    def forget_verdicts(self, before: int) -> None:
        while self._notice.first_verdicts < min(before, self._notice.verdicts):
            self._store.delete_key(f"{self._token}/verdicts/{self._notice.first_verdicts}")
            self._notice.first_verdicts += 1

    def collect(self) -> list[Letter]:
        number, start = self._notice.mailbox, self._read
        moves_on = start > _MAILBOX_BYTES or time.monotonic() - self._opened_at > _MAILBOX_SECONDS
        self._notice.mailbox += moves_on
        self._post()
        mail = memoryview(_peek(self._store, f"{self._token}/mail/{number}") or b"")
        self._read = len(mail)
        if moves_on:
            # One behind, so that a late append, which makes the key anew, is swept up too.
            self._store.delete_key(f"{self._token}/mail/{number - 1}")
            self._opened_at, self._read = time.monotonic(), 0
        letters = []
        while start < len(mail):
            stop = start + 4 + int.from_bytes(mail[start : start + 4], "little")
            letters.append(_decode_letter(mail[start + 4 : stop]))
            start = stop
        return letters

    def close(self) -> None:
        with _listing:
            del _open_here[self._token]
            self._store.set(f"busylog/{self._rank}", _encode(_open_here))
        _delete_all(self._store, self._token, self._notice)


class WriterClosed(Exception):
    pass


class Sender:
    """Another rank's side."""

    def __init__(self, store: Store, writer: int, folder: str, line: str = "") -> None:
        self._store, self._writer, self._folder, self._line = store, writer, folder, line
        self._token = ""
        self._first_seen: dict[str, tuple[int, float]] = {}
        self._notice = _Notice()
        self.heard_at = time.monotonic()
        self.verdicts_read = 0

    def find_writer(self, used: set[str] = _used_here) -> bool:
        """Takes the writer's live bus on the same folder or, as a clock may name folders, from this line."""
        if self._token:
            return True
        writers = {
            token: name for token, name in _writers(self._store, self._writer).items() if token not in used
        }
        same = [token for token, (folder, _) in writers.items() if folder == self._folder]
        for token in same or [token for token, (_, line) in writers.items() if line == self._line]:
            if (notice := _notice(self._store, token)) is None:
                continue
            beat, since = self._first_seen.setdefault(token, (notice.beat, time.monotonic()))
            if notice.beat != beat and (same or time.monotonic() - since > _OTHER_FOLDER_SECONDS):
                self._token, self.heard_at = token, time.monotonic()
                used.add(token)
                return True
        return False

    def listen(self) -> list[Verdict]:
        if (notice := _notice(self._store, self._token)) is None:
            raise WriterClosed
        if notice.beat != self._notice.beat:
            self.heard_at = time.monotonic()
        self._notice = notice
        verdicts = []
        for number in range(max(self.verdicts_read, notice.first_verdicts), notice.verdicts):
            found = _peek(self._store, f"{self._token}/verdicts/{number}")
            verdicts += msgspec.msgpack.decode(found or b"\x90", type=list[Verdict])
        self.verdicts_read = notice.verdicts
        return verdicts

    def send(self, letter: Letter) -> bool:
        """Call `listen` just before. False means that the letter has to be sent again."""
        number, encoded = self._notice.mailbox, _encode(letter)
        key = f"{self._token}/mail/{number}"
        self._store.append(key, len(encoded).to_bytes(4, "little") + encoded)
        after = _notice(self._store, self._token)
        if after is None or after.mailbox > number + 1:
            self._store.delete_key(key)
        return after is None or after.mailbox == number
