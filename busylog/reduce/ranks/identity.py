"""Which rank this is, and how to reach the job's store."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, NamedTuple, Protocol

from busylog.devices.torch_internals import collectives_begun as collectives_begun
from busylog.devices.torch_internals import default_store

_LAUNCHERS = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
]
_FIRST_SPECIAL_STEP = 0xFFFFFF00


class Ranks(NamedTuple):
    rank: int = 0
    world: int = 1
    """The number of ranks, or 1 if this rank combines with no others."""
    combiner: int = 0
    all_write: bool = False
    timeout: float = 30.0
    line: str = ""
    """Where the script built the bus."""
    folder: str = ""
    """The run's folder as the script gave it. Ranks' buses find each other by this, or else by `line`."""
    may_be_alone: bool = False
    """Whether the scheduler's other tasks may be separate jobs. If so, only a process group joins them."""
    is_task: bool = False
    """Whether only a scheduler's variables say that this is a rank."""
    keeps_folder: threading.Event | None = None
    """For a task that found itself alone in its folder. It is cleared if the writer comes after all."""
    is_loose: bool = False
    """Whether the other ranks only send their vital signs. Then no rank waits for another."""

    @property
    def longest_block(self) -> float:
        """How long a rank may be kept in `result()` by one that is alive, and seems only busy."""
        return max(10 * self.timeout, 30)

    @property
    def writes(self) -> bool:
        has_own_folder = self.keeps_folder is not None and self.keeps_folder.is_set()
        return self.all_write or has_own_folder or self.rank == self.combiner


def is_local(ranks: str) -> bool:
    if ranks not in ("all", "local"):
        raise ValueError(f'ranks must be "all" or "local", not {ranks!r}')
    return ranks == "local"


def _process_group() -> Any:
    distributed: Any = sys.modules.get("torch.distributed")
    return distributed if getattr(distributed, "is_initialized", bool)() else None


def has_process_group(ranks: Ranks) -> bool:
    """Whether a process group exists. With `may_be_alone`, its size must also match `ranks.world`."""
    with suppress(RuntimeError, ValueError):  # Another thread is destroying it.
        return bool(group := _process_group()) and (
            group.get_world_size() == ranks.world or not ranks.may_be_alone
        )
    return False


def _launched_as() -> tuple[int, int, str]:
    """The rank, the world's size, and the variable that gave the rank."""
    if distributed := _process_group():
        return distributed.get_rank(), distributed.get_world_size(), ""
    for rank_variable, world_variable in _LAUNCHERS:
        rank, world = os.environ.get(rank_variable, ""), os.environ.get(world_variable, "")
        if rank.isdecimal() and world.isdecimal() and int(rank) < int(world):
            is_shell = rank_variable == "SLURM_PROCID" and rank == "0" and _is_slurms_own_shell()
            return (0, 1, "") if is_shell else (int(rank), int(world), rank_variable)
    return 0, 1, ""


def _is_slurms_own_shell() -> bool:
    """Whether this is a batch script or `salloc`'s shell, which has a job's variables but runs alone."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_unnumbered = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
    return not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP) if step else is_unnumbered


def find(rank: int | None, writer: int | Literal["all"], timeout: float) -> Ranks:
    if rank is not None and not (isinstance(rank, int) and rank >= 0):
        raise ValueError(f"rank must be a whole number from 0 up, not {rank!r}")
    if writer != "all" and not (isinstance(writer, int) and writer >= 0):
        raise ValueError(f'writer must be a rank or "all", not {writer!r}')
    if not timeout > 0:
        raise ValueError(f"rank_timeout must be a number of seconds above 0, not {timeout!r}")
    launched, world, source = _launched_as()
    combiner = 0 if writer == "all" else writer
    if rank is not None and rank != launched:
        return Ranks(rank, 1, combiner, writer == "all", timeout)
    if world == 1 and rank is None:
        combiner = 0  # A script written for many ranks may also be run alone.
    elif combiner >= world:
        raise ValueError(f"writer={writer} is not one of the job's {world} ranks")
    line = _callers_line() if world > 1 else ""
    # A shell from `srun --pty` looks like task 0, and so does a task that is started from such a shell.
    is_scheduled = source not in ("", "RANK")
    is_doubted = is_scheduled and (rank is not None or "SLURM_PTY_PORT" in os.environ)
    is_task = is_scheduled and world > 1 and rank is None and (launched != combiner or not is_doubted)
    return Ranks(launched, world, combiner, writer == "all", timeout, line, "", is_doubted, is_task)


def _callers_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("busylog."):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> None: ...
    def append(self, key: str, value: Any, /) -> None: ...
    def compare_set(self, key: str, expected: Any, desired: Any, /) -> bytes: ...
    def delete_key(self, key: str, /) -> bool: ...


class StoreFinder:
    """Gives a connection of our own, so that none of our calls waits behind the job's."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._connect: Callable[[], Store] | None = None
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            import torch.distributed  # noqa: F401  On the caller's thread, where a fork can't interrupt it.

            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._connect = lambda: _tcp_client(host, port)
        self._look_at_process_group()

    def _look_at_process_group(self) -> None:
        if self._connect is None and has_process_group(self._ranks) and (distributed := _process_group()):
            store = default_store(distributed)
            while hasattr(store, "underlying_store"):
                store = store.underlying_store
            # Holding `store` keeps a server in this process alive past `destroy_process_group`.
            is_tcp = isinstance(store, distributed.TCPStore)
            self._connect = lambda: _tcp_client(store.host, store.port) if is_tcp else store

    def connect(self) -> Store | None:
        """Returns None until there is a store, as the process group may be made after the bus."""
        self._look_at_process_group()
        return self._connect() if self._connect else None


def _tcp_client(host: str, port: int) -> Store:
    client: Store = sys.modules["torch.distributed"].TCPStore(
        host, port, is_master=False, timeout=timedelta(minutes=5), wait_for_workers=False
    )
    return client
