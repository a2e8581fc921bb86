"""busylog and its peers behind one interface, each with its best settings and able to count its output."""

import contextlib
import os
import queue
import struct
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

import busylog
from busylog import Bus, Metrics
from busylog.subscribers import TensorBoard, WandB

# Nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
_PEERS_FOLDER = tempfile.TemporaryDirectory()

Values = dict[str, Any]


class Logger:
    """Logs nothing. `log` is a plain function, so that calling it costs every logger the same."""

    log: Callable[[Values, int], None]

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log = lambda values, step: None

    def drain(self) -> None:
        """Waits until the work that `log` put off is done."""

    def close(self) -> None:
        pass

    def is_whole(self, steps: int, keys: int) -> bool:
        """Reads the output back, after `close`."""
        return True


class BareEvent(msgspec.Struct):
    values: Values
    step: int


class Bare(Logger):
    """The least that any queueing logger must do: copy the dict, build a struct, append."""

    def __init__(self, folder: Path) -> None:
        entries: deque[BareEvent] = deque()
        self.log = lambda values, step: entries.append(BareEvent(values.copy(), step))
        self.drain = entries.clear


class Items(Logger):
    def __init__(self, folder: Path) -> None:
        self.log = lambda values, step: _floats(values)


class Busylog(Logger):
    """The journal and TensorBoard."""

    with_wandb = False
    thin: float | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        bus = self.bus = Bus(
            folder, [TensorBoard(), *([WandB(thin=self.thin)] if self.with_wandb else [])], strict=True
        )
        self.log = lambda values, step: bus.emit(Metrics(values, step))
        bus.flush()

    def drain(self) -> None:
        self.bus.flush(None)

    def close(self) -> None:
        self.bus.close(None)

    def is_whole(self, steps: int, keys: int) -> bool:
        in_journal = sum(len(event.values) for event in busylog.read(self.folder).events())
        in_wandb = wandb_rows(self.folder) if self.with_wandb else steps
        return in_journal == tensorboard_scalars(self.folder) == steps * keys and (
            in_wandb > 0 if self.thin else in_wandb == steps
        )


class BusylogWithWandB(Busylog):
    with_wandb = True


class BusylogWithThinWandB(BusylogWithWandB):
    thin = 1.0


class Writer(Logger):
    """torch's SummaryWriter, with a queue long enough that it seldom makes the caller wait."""

    every = 1

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder = folder
        writer, every = SummaryWriter(folder, max_queue=100_000), self.every

        def log(values: Values, step: int) -> None:
            if step % every == 0:
                for name, value in values.items():
                    writer.add_scalar(name, float(value), step)

        self.log, self._writer = log, writer

    def drain(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def is_whole(self, steps: int, keys: int) -> bool:
        return tensorboard_scalars(self.folder) == len(range(0, steps, self.every)) * keys


class SparseWriter(Writer):
    every = 50


class ThreadedWriter(Writer):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        jobs: queue.Queue[tuple[Values, int] | None] = queue.Queue()
        write, self._jobs = self.log, jobs

        def work() -> None:
            while job := jobs.get():
                write(*job)
                jobs.task_done()

        threading.Thread(target=work, daemon=True).start()
        self.log = lambda values, step: jobs.put((_floats(values), step))

    def drain(self) -> None:
        self._jobs.join()
        super().drain()

    def close(self) -> None:
        self.drain()
        self._jobs.put(None)
        super().close()


class Wandb(Logger):
    def __init__(self, folder: Path, reinit: str = "create_new") -> None:
        import wandb

        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
        run = self._run = wandb.init(dir=folder, reinit=reinit, settings=settings)
        self.log = lambda values, step: run.log(_floats(values))

    def drain(self) -> None:
        _ = self._run.step  # A round trip to its service, behind all that was logged.

    def close(self) -> None:
        self._run.finish()

    def is_whole(self, steps: int, keys: int) -> bool:
        return wandb_rows(self.folder) == steps


class Trackio(Logger):
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRACKIO_DIR", _PEERS_FOLDER.name)
        import trackio

        self._project = f"run{time.time_ns()}"
        with contextlib.redirect_stdout(None):
            options = {"embed": False, "auto_log_gpu": False, "auto_log_cpu": False, "capture_console": False}
            run = trackio.init(self._project, "run", **options)
        self.log, self._finish = lambda values, step: run.log(values, step), trackio.finish

    def drain(self) -> None:
        time.sleep(0.7)  # It has no flush, and writes every half second.

    def close(self) -> None:
        with contextlib.redirect_stdout(None):
            self._finish()

    def is_whole(self, steps: int, keys: int) -> bool:
        from trackio.sqlite_storage import SQLiteStorage

        return SQLiteStorage.get_log_count(self._project, "run") == steps


class Goggles(Logger):
    def __init__(self, folder: Path) -> None:
        os.environ.update(GOGGLES_CAPTURE_CALLER="0", GOGGLES_SOCKET=f"{_PEERS_FOLDER.name}/goggles.sock")
        import goggles

        self.folder, self.close = folder, goggles.finish
        goggles.attach(goggles.LocalStorageHandler(path=folder), scopes=["global"])
        push = goggles.get_logger("benchmark", with_metrics=True).push
        self.log = lambda values, step: push(values, step)

    def drain(self) -> None:
        time.sleep(0.2)  # It has no flush.

    def is_whole(self, steps: int, keys: int) -> bool:
        return (self.folder / "log.jsonl").read_text().count("train/metric") == steps * keys


LOGGERS: dict[str, type[Logger]] = {
    "nothing": Logger,
    "nothing, again": Logger,
    "bare append": Bare,
    ".item() alone": Items,
    "busylog": Busylog,
    "busylog + W&B": BusylogWithWandB,
    "busylog + W&B, thinned": BusylogWithThinWandB,
    "SummaryWriter": Writer,
    "SummaryWriter, 1 step in 50": SparseWriter,
    "SummaryWriter on a thread": ThreadedWriter,
    "wandb": Wandb,
    "trackio": Trackio,
    "robo-goggles": Goggles,
}
# These two come with `make bench`, and are left out where they aren't installed.
OPTIONAL_PEERS = [name for name in ("trackio", "robo-goggles") if find_spec(name.removeprefix("robo-"))]


def _floats(values: Values) -> Values:
    if type(next(iter(values.values()))) is float:
        return values
    return {name: value.item() for name, value in values.items()}


def tensorboard_scalars(folder: Path) -> int:
    from tensorboard.compat.proto.event_pb2 import Event

    count = 0
    for path in folder.rglob("*tfevents*"):
        with path.open("rb") as file:
            while header := file.read(12):
                record = file.read(int.from_bytes(header[:8], "little") + 4)
                count += len(Event.FromString(record[:-4]).summary.value)
    return count


def wandb_rows(folder: Path) -> int:
    return sum(
        record.HasField("history")
        for path in folder.glob("wandb/*run-*/*.wandb")
        for record in wandb_records(path)
    )


def wandb_records(path: Path) -> Iterator[Any]:
    """An offline run's file is 32 KiB blocks of chunks, which join up into records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, whole = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (left := 32768 - offset % 32768) < 7:
            offset += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        whole += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4) and offset <= len(data):
            yield Record.FromString(whole)
            whole = b""
