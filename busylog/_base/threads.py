"""The threads beside the bus's loop, and the ways between them.

All are daemons, so that none can hang an exit. Python can't always start one at exit, so what a close needs
is started up front.
"""

import asyncio
import math
import random
import selectors
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


class BusThread(threading.Thread):
    """A thread that must never wait for room in a queue, as it is what makes room.

    It starts at once, with a copy of its creator's context variables.
    """

    def __init__(self, name: str, target: Callable[..., object], *arguments: Any) -> None:
        super().__init__(None, copy_context().run, f"busylog {name}", (target, *arguments), daemon=True)
        self.start()


class _Selector(selectors.DefaultSelector):
    def select(self, timeout: float | None = None) -> Any:
        return [] if timeout == 0 else super().select(timeout)


def loop_without_io() -> asyncio.AbstractEventLoop:
    """An event loop that asks the system for events only when it has nothing left to do.

    Each system call lets go of the GIL, and to get that back from a busy trainer costs more than most tasks.
    """
    return asyncio.SelectorEventLoop(_Selector())


class Wakeup:
    """Wakes one task. A call that comes before the task waits is not lost.

    This and `Lane.run` use asyncio's own futures. On cold caches, a wake-up through anyio's events and cancel
    scopes costs several times as much.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken: asyncio.Future[None] | None = None
        self._due = False

    def set(self) -> None:
        self._due = True
        if self._woken is not None:
            _settle(self._woken, None, None)

    def set_from_thread(self) -> None:
        self._due = True
        if self._loop is not None:
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self.set)  # anyio's `from_thread` calls would block.

    async def wait(self, seconds: float = math.inf) -> bool:
        """Returns whether it had to wait, and so let other tasks run."""
        self._loop = loop = asyncio.get_running_loop()
        if has_waited := not self._due:
            self._woken = loop.create_future()
            timer = loop.call_later(seconds, self.set) if seconds < math.inf else None
            try:
                await self._woken
            finally:
                self._woken = None
                if timer is not None:
                    timer.cancel()
        self._due = False
        return has_waited


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if not future.done():
        future.set_result(result) if error is None else future.set_exception(error)


class Changes:
    """Lets tasks wait until something is true. Whoever may have made it so calls `notify`."""

    def __init__(self) -> None:
        self._waiting: dict[Wakeup, Callable[[], object]] = {}

    def notify(self) -> None:
        for wakeup, is_true in self._waiting.items():
            if is_true():
                wakeup.set()

    async def until(self, is_true: Callable[[], object]) -> None:
        self._waiting[wakeup := Wakeup()] = is_true
        try:
            while not is_true():
                await wakeup.wait()
        finally:
            del self._waiting[wakeup]


class Lane(ABC):
    """Makes blocking calls for a task, in order, on another thread."""

    @abstractmethod
    def post(self, call: Callable[[], object]) -> None:
        """For a call that never raises, and whose end nobody waits for."""

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self.post(partial(_do, future, partial(function, *arguments)))
        return future

    def run(self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.post(partial(_do_for_task, future, function, arguments))
        return future


def _do(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:  # A user's callback may call `sys.exit`.
            future.set_exception(error)


def _do_for_task(future: asyncio.Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    if future.cancelled():
        return
    try:
        outcome: tuple[T | None, Exception | None] = function(*arguments), None
    except Exception as error:
        outcome = None, error
    with suppress(RuntimeError):  # The loop has ended.
        future.get_loop().call_soon_threadsafe(_settle, future, *outcome)


class OwnLane(Lane):
    """A lane with a thread of its own."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        BusThread(name, self._serve)

    def post(self, call: Callable[[], object]) -> None:
        self._jobs.put(call)

    def stop(self, last: Callable[[], object] = lambda: None) -> None:
        self.start(last)
        self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # Its arguments may be large.


class Pool(ThreadPoolExecutor):
    """A few threads for all that blocks only now and then. While all are busy, a call gets a new thread.

    It is an executor too, for `asyncio.to_thread` and DNS. Python ends its own before a bus closes at exit.
    """

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self._name = name
        self._standing = [OwnLane(name) for _ in range(size)]
        self._idle = self._standing.copy()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        job = partial(_do, future, partial(function, *arguments, **options))
        try:
            lane = self._idle.pop()
        except IndexError:
            self._start_beside(job)
        else:
            lane.post(job)
            lane.post(partial(self._idle.append, lane))
        return future

    def _start_beside(self, job: Callable[[], object]) -> None:
        try:
            BusThread(self._name, job)
        except RuntimeError:  # Python is exiting.
            random.SystemRandom().choice(self._standing).post(job)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._idle = []
        for lane in self._standing:
            lane.stop()


class SharedLane(Lane):
    """A lane that borrows a pool's thread while it has calls to make."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._lock = pool, threading.Lock()
        self._jobs: deque[Callable[[], object]] = deque()

    def post(self, call: Callable[[], object]) -> None:
        with self._lock:
            self._jobs.append(call)
            is_idle = len(self._jobs) == 1
        if is_idle:
            self._pool.submit(self._serve)

    def _serve(self) -> None:
        has_more = True
        while has_more:
            self._jobs[0]()
            with self._lock:
                self._jobs.popleft()
                has_more = bool(self._jobs)


class OwnLoop:
    """A loop for an async subscriber. One task awaits all its calls, so `open` can enter a task group."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Awaitable[Any]] | None] = SimpleQueue()
        self._wakeup, self._executor = Wakeup(), Pool(name, 1)
        BusThread(f"{name} loop", self._main)

    def wait_for(self, awaitable: Awaitable[T]) -> T:
        future: Future[T] = Future()
        self._jobs.put((future, awaitable))
        self._wakeup.set_from_thread()
        return future.result()

    def stop(self) -> None:
        self._jobs.put(None)
        self._wakeup.set_from_thread()

    def _main(self) -> None:
        with suppress(RuntimeError):  # asyncio starts a thread to end its executor, which it can't at exit.
            anyio.run(self._serve)

    async def _serve(self) -> None:
        asyncio.get_running_loop().set_default_executor(self._executor)
        while True:
            while self._jobs.empty():
                await self._wakeup.wait()
            if (job := self._jobs.get()) is None:
                return
            try:
                job[0].set_result(await job[1])
            except BaseException as error:
                job[0].set_exception(error)
