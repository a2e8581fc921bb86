"""`busylog run`: starts a command with interception on, and stands by as its parent."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from busylog._base import intercepting
from busylog.output import parent
from busylog.tools.runner.keeping import Keeper
from busylog.tools.runner.relay import Relay
from busylog.tools.runner.settling import settle
from busylog.tools.runner.signals import Forwarder

_TICK_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1


def run(command: Sequence[str], *, is_local: bool) -> NoReturn:
    """Ends as the command has ended."""
    if command[0].endswith(".py") or (os.path.isfile(command[0]) and not os.access(command[0], os.X_OK)):
        command = [sys.executable, *command]
    with tempfile.NamedTemporaryFile(prefix="busylog-run-") as notices, Forwarder() as forwarder:
        keeper = Keeper(Path(notices.name))
        relay = Relay(keeper.transcript)
        variables = intercepting.variables(is_local=is_local) | {parent.VARIABLE: notices.name}
        child = _start(command, variables, relay)
        relay.start()
        while child.poll() is None:
            forwarder.pass_on(child, _TICK_SECONDS, relay.resize)
            keeper.keep()
        relay.finish()
        keeper.keep(is_last=True)
        forwarder.stand_down()
        settle(keeper, child, was_stopped=forwarder.was_stopped)
    _end_with(child.returncode)


def _start(command: Sequence[str], variables: dict[str, str], relay: Relay) -> "subprocess.Popen[bytes]":
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *arguments: None)
    try:
        return subprocess.Popen(
            command,
            env=os.environ | variables,
            stdout=relay.ends.get(1),
            stderr=relay.ends.get(2),
            close_fds=False,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # `kill -9` of us must end it too.
        )
    except OSError as error:
        print(f"busylog run: {command[0]}: {error.strerror}", file=sys.stderr)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None


def _end_with(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would overwrite the child's.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise SystemExit(code if code >= 0 else 128 - code)
