"""Carries messages to the writer, and results back, through torch.distributed's store.

Ranks append to a key, the segment that the writer's heartbeat names. The writer names a new segment before
its last read of the old one, so a message will be read if the heartbeat names the same segment after the
append. If not, the rank resends. No call here waits for another rank, and only spent keys are deleted.
"""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec

from busylog.journal.records import Data
from busylog.reduce.parts import Part, Reached, Result
from busylog.reduce.ranks.identity import Ranks, Store

RankState = Literal["open", "finished", "failed"]


class Sent(msgspec.Struct, array_like=True, gc=False):
    """A rank's warning, error, alert or rows for a table."""

    record: Data
    rewinds: int
    """How many rewinds the rank had made by then."""


class Message(msgspec.Struct, array_like=True, gc=False):
    """What a rank has for the writer since its last message."""

    rank: int
    number: int
    parts: list[Part] = []
    reached: Reached = Reached()
    lines: list[Sent] = []
    results_read: int = 0
    state: RankState = "open"
    is_gone: bool = False
    bus: int = 0
    """A random id of the sending bus, as message numbers start again when a rank builds a new bus."""
    collectives: int = 0
    """How many collectives the rank has begun."""
    blocked_for: float = 0.0
    """For how many seconds the rank has been waiting for a tracker's result."""
    mail: list[bytes] = []
    rewinds: int = 0


_SEGMENT_SECONDS, _SEGMENT_BYTES = 1.0, 1 << 17
_OTHER_FOLDER_SECONDS = 1.0
_NOTHING = b"?"

_encode = msgspec.msgpack.Encoder(enc_hook=str.__str__).encode
_decode_message = msgspec.msgpack.Decoder(Message).decode

# The tokens of the buses that this process is the writer of, and of those that it has sent to.
_open_here: dict[str, tuple[str, str]] = {}
_used_here: set[str] = set()
_listing = threading.Lock()


class _Heartbeat(msgspec.Struct, array_like=True):
    count: int = 0
    """Rises while the writer lives, which tells a live writer from one of an earlier attempt."""
    segment: int = 0
    first_results: int = 0
    results: int = 0
    missed: list[str] = []
    """The names of values that lack a rank which has closed its bus."""
    notice: bytes = b""


_decode_heartbeat = msgspec.msgpack.Decoder(_Heartbeat).decode


def _peek(store: Store, key: str) -> bytes | None:
    """Unlike `get`, this takes one round trip, and doesn't wait for a key that is missing."""
    value = store.compare_set(key, _NOTHING, _NOTHING)
    return None if value == _NOTHING else value


def _heartbeat(store: Store, token: str) -> _Heartbeat | None:
    found = _peek(store, f"{token}/heartbeat")
    return None if found is None else _decode_heartbeat(found)


def _writers(store: Store, writer: int) -> dict[str, tuple[str, str]]:
    found = _peek(store, f"busylog/{writer}")
    return msgspec.msgpack.decode(found, type=dict[str, tuple[str, str]]) if found else {}


def _delete_all(store: Store, token: str, heartbeat: _Heartbeat) -> None:
    store.delete_key(f"{token}/heartbeat")
    for number in (heartbeat.segment - 1, heartbeat.segment):
        store.delete_key(f"{token}/messages/{number}")
    for number in range(heartbeat.first_results, heartbeat.results):
        store.delete_key(f"{token}/results/{number}")


class Receiver:
    """The writer's side. Its keys lie under a random token, so no two attempts or buses mix."""

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._store, self._rank = store, ranks.rank
        self._token = f"busylog/{secrets.token_hex(8)}"
        self._heartbeat = _Heartbeat()
        self._opened_at, self._read = time.monotonic(), 0
        self._beat()
        with _listing:
            for token in _writers(store, ranks.rank).keys() - _open_here.keys():
                if left_behind := _heartbeat(store, token):
                    _delete_all(store, token, left_behind)
            _open_here[self._token] = (ranks.folder, ranks.line)
            store.set(f"busylog/{ranks.rank}", _encode(_open_here))

    def _beat(self) -> None:
        self._heartbeat.count += 1
        self._store.set(f"{self._token}/heartbeat", _encode(self._heartbeat))

    def publish(self, results: list[Result]) -> None:
        self._store.set(f"{self._token}/results/{self._heartbeat.results}", _encode(results))
        self._heartbeat.results += 1

    def forget_results(self, before: int) -> None:
        while self._heartbeat.first_results < min(before, self._heartbeat.results):
            self._store.delete_key(f"{self._token}/results/{self._heartbeat.first_results}")
            self._heartbeat.first_results += 1

    def collect(self, missed: Sequence[str] = (), notice: bytes = b"") -> memoryview:
        """Returns the bytes that have come since the last call, for `messages_in` to decode."""
        self._heartbeat.missed, self._heartbeat.notice = list(missed), notice
        number, start = self._heartbeat.segment, self._read
        moves_on = start > _SEGMENT_BYTES or time.monotonic() - self._opened_at > _SEGMENT_SECONDS
        self._heartbeat.segment += moves_on
        self._beat()
        data = memoryview(_peek(self._store, f"{self._token}/messages/{number}") or b"")
        self._read = len(data)
        if moves_on:
            # Delete the previous segment, so that a late append that recreated its key is removed too.
            self._store.delete_key(f"{self._token}/messages/{number - 1}")
            self._opened_at, self._read = time.monotonic(), 0
        return data[start:]

    def close(self) -> None:
        with _listing:
            del _open_here[self._token]
            self._store.set(f"busylog/{self._rank}", _encode(_open_here))
        _delete_all(self._store, self._token, self._heartbeat)


def messages_in(data: memoryview) -> Iterator[Message]:
    """Decodes lazily, as thousands of live messages would set off full garbage collections."""
    start = 0
    while start < len(data):
        stop = start + 4 + int.from_bytes(data[start : start + 4], "little")
        yield _decode_message(data[start + 4 : stop])
        start = stop


class WriterClosed(Exception):
    pass


class Sender:
    """The side of a rank that is not the writer."""

    def __init__(self, store: Store, ranks: Ranks) -> None:
        self._store, self._writer, self._folder, self._line = store, ranks.combiner, ranks.folder, ranks.line
        self._token = ""
        self._first_seen: dict[str, tuple[int, float]] = {}
        self._heartbeat = _Heartbeat()
        self.heard_at = time.monotonic()
        self.results_read = 0

    def find_writer(
        self, used: set[str] = _used_here, has_any: Callable[[list[str]], bool] = lambda _: False
    ) -> bool:
        """Looks for the writer's live bus by folder, or else by line, as folder names may hold the time.

        A bus that this process has sent to before may be about to close, so it is chosen again only if it
        lacks a value that this bus has. Returns whether a bus has been found.
        """
        if self._token:
            return True
        writers = _writers(self._store, self._writer)
        same = [token for token, (folder, _) in writers.items() if folder == self._folder]
        alike = [token for token, (_, line) in writers.items() if line == self._line and token not in used]
        for token in same if set(same) - used else [*same, *alike]:
            heartbeat = _heartbeat(self._store, token)
            if heartbeat is None or (token in used and not has_any(heartbeat.missed)):
                continue
            beat, since = self._first_seen.setdefault(token, (heartbeat.count, time.monotonic()))
            if heartbeat.count != beat and (
                token in same or time.monotonic() - since > _OTHER_FOLDER_SECONDS
            ):
                self._token, self.heard_at = token, time.monotonic()
                used.add(token)
                return True
        return False

    @property
    def notice(self) -> bytes:
        return self._heartbeat.notice

    def listen(self) -> list[Result]:
        if (heartbeat := _heartbeat(self._store, self._token)) is None:
            raise WriterClosed
        if heartbeat.count != self._heartbeat.count:
            self.heard_at = time.monotonic()
        self._heartbeat = heartbeat
        results = []
        for number in range(max(self.results_read, heartbeat.first_results), heartbeat.results):
            found = _peek(self._store, f"{self._token}/results/{number}")
            results += msgspec.msgpack.decode(found or b"\x90", type=list[Result])
        self.results_read = heartbeat.results
        return results

    def send(self, message: Message) -> bool:
        """Call `listen` just before. False means that the message has to be sent again."""
        number, encoded = self._heartbeat.segment, _encode(message)
        key = f"{self._token}/messages/{number}"
        self._store.append(key, len(encoded).to_bytes(4, "little") + encoded)
        after = _heartbeat(self._store, self._token)
        if after is None or after.segment > number + 1:
            self._store.delete_key(key)
        return after is None or after.segment == number
