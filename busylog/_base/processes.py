"""Starts the child processes that keep slow Python code off the trainer's GIL."""

import copyreg
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import IO, Any

from busylog._base.startup.sitecustomize import VARIABLE
from busylog.errors import BusylogError

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler sends these to every process of a job. They are for the script to act on."""

# A loader's worker that is forked during a start would hold the start's pipes open, and so hang it.
spawning = threading.Lock()
os.register_at_fork(
    before=spawning.acquire, after_in_parent=spawning.release, after_in_child=spawning.release
)


def start(
    main: Callable[[str], None], argument: str, path: Sequence[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Runs `main(argument)` in a child that begins with `JOB_SIGNALS` blocked. Hold `spawning` to call.

    The child is in UTF-8 mode, as SDKs write users' text and name files after it in the default encoding.
    """
    call = f"from {main.__module__} import {main.__name__} as main; main(sys.argv[1])"
    code = f"import sys; sys.path[:] = sys.argv[2:]; {call}"
    command = [sys.executable, "-X", "utf8", "-c", code, argument, *path]
    # An SDK in there is the real one.
    options["env"] = {
        name: value for name, value in options.get("env", os.environ).items() if name != VARIABLE
    }
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # The child inherits this thread's mask.
    try:  # In its own process session, the child gets neither Ctrl-C nor signals to the job's group.
        return subprocess.Popen(command, start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _path_of(name: bytes) -> Path:
    return Path(os.fsdecode(name))


def _as_bytes(path: Path) -> Any:
    with suppress(UnicodeError):  # Such text names no file here, but may in the child.
        return _path_of, (bytes(path),)
    return Path, (str(path),)


def _dump(thing: object, file: IO[bytes]) -> None:
    pickler = pickle.Pickler(file, 5)  # Protocol 5 doesn't copy an array.
    pickler.dispatch_table = {**copyreg.dispatch_table, PosixPath: _as_bytes}
    pickler.dump(thing)


def pickled(thing: object) -> bytes:
    """Pickles each `Path` as bytes, as a child and its parent may decode file names differently."""
    _dump(thing, file := io.BytesIO())
    return file.getvalue()


def call_apart(
    function: Callable[..., object], arguments: Sequence[Any], on_progress: Callable[[], None]
) -> None:
    """Calls `function(*arguments, on_progress)` in a process of its own, and raises its errors here."""
    with spawning:
        process = start(
            _serve_one_call, "", list(map(str, sys.path)), stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    assert process.stdin is not None and process.stdout is not None
    try:
        with suppress(BrokenPipeError), process.stdin:
            _dump((function, arguments), process.stdin)
        while (word := process.stdout.read(1)) == b".":
            on_progress()
        if not word:
            raise BusylogError(f"its process ended with exit code {process.wait()}")
        if error := pickle.load(process.stdout):
            raise error
    finally:
        process.stdout.close()  # The child's next write then fails, so it removes its half-written file.
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        process.kill()
        process.wait()


def _serve_one_call(_: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Libraries may print.
    with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):  # The parent has gone.
        function, arguments = pickle.load(sys.stdin.buffer)
        outcome: Exception | None = None
        try:
            function(*arguments, lambda: answers.write(b"."))
        except OSError as error:  # Another library's class may not survive pickling.
            outcome = OSError(error.errno, error.strerror or str(error))
        except Exception as error:
            outcome = BusylogError(f"{type(error).__name__}: {error}")
        answers.write(b"!" + pickle.dumps(outcome))
