"""Says where a thread is, by its user's line, from its stack."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from busylog._base.text import utf8

COLLECTING, COMPILING = "garbage collection", "compiling"
WAITING = ", in a collective"
"""Ends the label of a line at which a rank may only be waiting for the others."""
LOADING = ", in a DataLoader"

_BUSYLOG = f"{Path(__file__).parents[1]}{os.sep}"
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3|/torchinductor_|^<(frozen|eval_with_key)")
_FOLDER_OF_LIBRARIES = re.compile(r".*/((site|dist)-packages|python3[\d.]*)/")
_COLLECTIVE = re.compile(
    r"torch/(distributed/(distributed_c10d|_functional_coll)|nn/parallel/|autograd/graph)"
)
_COMPILER = re.compile(r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile))")
_DEBUGGER = re.compile(r"/(bdb|pdb|pydevd\w*)\.py$")
_LONG_TASK = re.compile(
    r"save|checkpoint|evaluat|(^|_)(eval|test|val)(_|$)|validat|(up|down)load", re.IGNORECASE
)
_WHOLE_JOB = re.compile("train|fit", re.IGNORECASE)
_SIGNAL_HANDLER = "busylog/runtime/signals.py"
_MOST_FRAMES = 12


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return utf8(f"{_FOLDER_OF_LIBRARIES.sub('', self.file)}:{self.line} in {self.function}")


class Place(Struct, frozen=True, omit_defaults=True):
    line: str = ""
    """The innermost line of the user's own code, as in "train.py:31 in load". Empty if there is none."""
    inside: str = ""
    """The innermost line of all, if that is a library's."""
    is_waiting: bool = False
    """Whether it is in a collective, or in a backward pass, which waits for them."""
    is_loading: bool = False
    """Whether it is in a DataLoader."""
    excuse: str = ""
    """What it seems to be doing, if that may rightly take long."""
    stack: tuple[str, ...] = ()
    """The innermost frames, outermost first."""

    def __str__(self) -> str:
        inside = f" (inside {self.inside})" if self.inside else ""
        return self.line + inside if self.line else self.inside or "an unknown line"

    @property
    def label(self) -> str:
        """What a sample's time is charged to."""
        if self.excuse == COMPILING:
            return COMPILING
        ending = WAITING if self.is_waiting else LOADING if self.is_loading else ""
        return (self.line or self.inside or "no line") + ending


@lru_cache(4096)
def _is_the_users(file: str) -> bool:
    return not (file.startswith(_BUSYLOG) or _LIBRARY.search(file))


@lru_cache(512)
def place_of(frames: tuple[tuple[str, int, str], ...], *, is_alone: bool = False) -> Place:
    """`frames` has the fields of `Frame`, innermost first."""
    stack = [Frame(*each) for each in frames if not each[0].endswith(_SIGNAL_HANDLER)]
    depth = next((at for at, frame in enumerate(stack) if _is_the_users(frame.file)), len(stack))
    own = [frame._replace(file=os.path.basename(frame.file)) for frame in stack[depth : depth + 1]]
    called = [frame.file for frame in stack[:depth]]
    is_waiting = any(map(_COLLECTIVE.search, called[:2])) or _awaits_averages(called)
    return Place(
        line=str(own[0]) if own else "",
        inside=str(stack[0]) if depth else "",
        is_waiting=is_waiting and not is_alone,
        is_loading=any("torch/utils/data/" in file for file in called),
        excuse=_excuse(stack, depth),
        stack=tuple(map(str, reversed(stack[:_MOST_FRAMES]))),
    )


def _awaits_averages(files: Sequence[str]) -> bool:
    return any(file.endswith("busylog/reduce/futures.py") for file in files)


def _excuse(stack: Sequence[Frame], depth: int) -> str:
    if any(_DEBUGGER.search(frame.file) for frame in stack):
        return "in a debugger"
    if not stack or (
        depth == len(stack) and any(re.search("ipykernel|IPython", each.file) for each in stack)
    ):
        return "idle"
    if any(_COMPILER.search(frame.file) for frame in stack):
        return COMPILING
    # Frames further out are launchers and test runners, whose names say nothing of this moment.
    outermost_own = max(
        (at for at, frame in enumerate(stack) if _is_the_users(frame.file)), default=len(stack)
    )
    names = (frame.function for frame in stack[: outermost_own + 1] if not _WHOLE_JOB.search(frame.function))
    return next((utf8(f"in {name}") for name in names if _LONG_TASK.search(name)), "")
