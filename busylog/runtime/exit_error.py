"""Learns which error is ending the process, even if the script has turned it into an exit code."""

import ctypes
import gc
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import NoReturn

from busylog._base.masking import masked_errors
from busylog._base.text import utf8
from busylog.events import Status

_LONGEST_TRACEBACK, _MOST_FRAMES, _LONGEST_FRAME = 20_000, 100, 2000
_FORKERS = ("multiprocessing.popen_fork", "multiprocessing.forkserver")
_CODE = vars(SystemExit)["code"]
_EARLIER = "_is_older_than_the_bus"

_uncaught_exit: SystemExit | None = None


def start_watching() -> None:
    """Python shows an uncaught `SystemExit` to no hook, but it does read its `code`, so that is watched.

    A wrapper of `sys.exit` would miss `exit()` and `raise SystemExit`, and couldn't tell which were caught.
    """
    for error in (sys.exception(), getattr(sys, "last_value", None)):
        if error is not None:
            vars(error)[_EARLIER] = True  # To keep the error instead would keep its frames' tensors alive.
    if vars(SystemExit)["code"] is _CODE:
        [attributes] = gc.get_referents(vars(SystemExit))
        attributes["code"] = property(_read_code, _CODE.__set__, _CODE.__delete__, _CODE.__doc__)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
        if sys.version_info < (3, 12):
            _replace_exit(sys.exit)


def _replace_exit(original: Callable[..., NoReturn]) -> None:
    """Python 3.11 makes no `SystemExit` for `sys.exit` unless it is caught, and so reads no `code`."""

    @wraps(original)
    def exit(*status: object) -> NoReturn:
        try:
            original(*status)
        except SystemExit:
            raise

    for module in list(sys.modules.values()):  # The script may have imported it by name.
        if type(module) is ModuleType and vars(module).get("exit") is original:
            vars(module)["exit"] = exit


def _read_code(error: SystemExit) -> object:
    global _uncaught_exit
    if sys._getframe().f_back is None:  # No Python code is asking, so it is the interpreter, on its way out.
        _uncaught_exit = error
    return _CODE.__get__(error)


def current() -> BaseException | None:
    """The error that is ending the caller's block, or else the process."""
    printed: BaseException | None = getattr(sys, "last_value", None)
    candidates = (sys.exception(), _uncaught_exit, None if hasattr(sys, "ps1") else printed)
    return next((error for error in candidates if error is not None and not hasattr(error, _EARLIER)), None)


def of_forked_child() -> SystemExit | None:
    """From Python 3.13, multiprocessing has kept only a forked child's exit code by the time that it ends."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _FORKERS and sys.version_info >= (3, 13):
            return SystemExit(frame.f_locals.get("code"))
    return None


def behind(error: BaseException) -> BaseException:
    """The error that a wrapper, such as Hydra's, was handling when it exited."""
    while isinstance(error, SystemExit) and (hidden := error.__cause__ or error.__context__):
        error = hidden
    return error


def status_after(error: BaseException | None) -> Status:
    if error is None or (isinstance(error, SystemExit) and error.code in (0, None)):
        return "finished"
    error = behind(error)
    is_ctrl_c = isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, KeyboardInterrupt)
    is_cancelled = type(error).__name__ in ("CancelledError", "Cancelled", "TrialPruned")
    return "interrupted" if is_ctrl_c or is_cancelled else "failed"


def described(error: BaseException) -> tuple[str, str]:
    """The error in one line, and its traceback."""
    error = behind(error)
    # A syntax error begins with indented lines of its source.
    headline = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
    parts = [headline.strip(), *traceback.format_exception(error)[-_MOST_FRAMES:]]
    headline, *parts = masked_errors([utf8(each[:_LONGEST_FRAME]) for each in parts])
    return headline, "".join(parts)[-_LONGEST_TRACEBACK:]
