"""A drop-in replacement for torch's `SummaryWriter`."""

import itertools
import os
import re
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.utils import tensorboard as theirs
from torch.utils.tensorboard import summary

from busylog import (
    Audio,
    Bus,
    Event,
    Histogram,
    HParams,
    Image,
    JournalError,
    Metrics,
    Rewind,
    RunExistsError,
    RunLockedError,
    Status,
    Subscriber,
    Text,
    Video,
    read,
)
from busylog.integrations._grids import in_rows_of_eight, side_by_side
from busylog.integrations.boards._syncing import bus_to_join, sync_with_the_sdk
from busylog.subscribers import TensorBoard, TensorBoardRecord

_GROUPED = "grouped"


class _Board(TensorBoard):
    """Puts each series of `add_scalars` in a run of its own, as torch does, for TensorBoard to overlay."""

    name = "TensorBoard"
    takes_rows = True

    def __init__(self, folder: str, purge_step: int | None, suffix: str) -> None:
        super().__init__(folder, purge_step=purge_step, suffix=suffix)
        self._log_dir, self._file_suffix = folder, suffix
        self._groups: dict[str, theirs.FileWriter] = {}

    def _append(self, events: Sequence[Event]) -> None:
        super()._append([event for event in events if getattr(event, "axis", None) != _GROUPED])

    def write(self, events: Sequence[Event]) -> None:
        super().write(events)
        if (
            events
            and isinstance(first := events[0], Rewind)
            and (first.axis == _GROUPED or first.is_fresh or first.after)
        ):
            self._write_groups_again()
        else:
            self._write_groups(events)

    def _write_groups(self, events: Sequence[Any]) -> None:
        for event in events:
            if not isinstance(event, Event) and event.layout.axis == _GROUPED:
                for name, value in event.values.items():
                    main, _, tag = name.partition(": ")
                    self._group(main, tag).add_summary(summary.scalar(main, value), event.step, event.time)

    def _group(self, main: str, tag: str) -> theirs.FileWriter:
        run = re.sub(r"/\.\.(?=/|$)", "/__", f"{main.replace('/', '_')}_{tag}")
        if (folder := f"{self._log_dir}/{run}") not in self._groups:
            suffix = f".group-{self._owner}{self._file_suffix}"
            self._groups[folder] = theirs.FileWriter(folder, filename_suffix=suffix)
        return self._groups[folder]

    def _write_groups_again(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
        for path in Path(self._log_dir).rglob(f"*tfevents*.group-{self._owner}*"):
            path.unlink()
        for events in cast(Any, self._run.history()).since(0):
            self._write_groups(events)

    def flush(self) -> None:
        super().flush()
        for writer in self._groups.values():
            writer.flush()

    def close(self, status: Status) -> None:
        super().close(status)
        for writer in self._groups.values():
            writer.close()


class _IntoBus(theirs.FileWriter):
    """Sends the records from torch's own methods through the bus, so they reach the same file in order."""

    def __init__(self, bus: Bus, folder: str) -> None:
        self._bus, self._folder = bus, folder

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step = int(step)
        self._bus.emit(TensorBoardRecord(event.SerializeToString()))

    def flush(self) -> None:
        self._bus.flush()

    def close(self) -> None:
        self._bus.close()


_buses: weakref.WeakValueDictionary[Path, Bus] = weakref.WeakValueDictionary()


def _is_free(run_dir: Path) -> bool:
    if (bus := _buses.get(run_dir)) and bus._live and bus._live.state != "closed":
        return False  # Its journal may not show yet that it has been opened.
    try:
        return not run_dir.exists() or read(run_dir).status != "running"
    except JournalError:  # Another writer is just making it.
        return False


def _tensor(data: Any) -> torch.Tensor:
    return data.detach() if isinstance(data, torch.Tensor) else torch.from_numpy(np.array(data))


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, str) else value


def _range_of(data: Any) -> tuple[int, int]:
    return 0, 255 if str(getattr(data, "dtype", "")).endswith("uint8") else 1


class SummaryWriter(theirs.SummaryWriter):
    """A drop-in replacement for torch's `SummaryWriter`, whose common methods never wait for a device.

    It has every method of torch's writer. Scalars, text, images, video, audio, histograms and hparams go
    through a bus. The other methods go through torch, and into the same file. It writes on every rank, and
    writers may share a folder: each keeps its journal there in `.busylog/writer`, `writer-2` and so on.

    Args:
        log_dir: The folder to write to. A leading `~` is your home. As in torch, the default is
            `runs/<date and time>_<host name>`.
        comment: Text to add to the name of the default folder. It has no effect if `log_dir` is given.
        purge_step: The step from which TensorBoard hides what earlier writers logged in the folder. The
            default, None, hides nothing.
        max_queue: Has no effect. It is accepted because torch's writer takes it.
        flush_secs: Has no effect. It is accepted because torch's writer takes it.
        filename_suffix: Text to add to the end of each event file's name. By default there is none.
        subscribers: Subscribers to log to as well as TensorBoard, as in `[WandB()]`. By default there are
            none.
    """

    file_writer: Any
    all_writers: Any

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is SummaryWriter and not options.pop("subscribers", ()) and (bus := bus_to_join()):
            writer: Any = theirs.SummaryWriter(*arguments, **options)  # It has been patched to log there.
            writer.bus = bus
            return writer
        return super().__new__(cls)

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        subscribers: Iterable[Subscriber] = (),
    ) -> None:
        self._subscribers = list(subscribers)
        self._trial: SummaryWriter | None = None
        self._folder = ""
        if log_dir and os.fspath(log_dir).startswith("~"):
            log_dir = os.path.expanduser(log_dir)
        # A notebook's cell that runs again builds its new writer while the old one is still open.
        frame = sys._getframe(1)
        place = (frame.f_code.co_filename, frame.f_lineno, log_dir and os.path.abspath(log_dir))
        if (earlier := _by_place.get(place)) and earlier.file_writer and earlier._bus._producer().plans.last:
            earlier.close()
        super().__init__(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        _by_place[place] = self

    @property
    def bus(self) -> Bus:
        """The writer's `Bus`. As with torch's writer, using it after `close` opens a new one."""
        if self.file_writer is None:
            self._get_file_writer()
        return self._bus

    def _get_file_writer(self) -> theirs.FileWriter:
        if self.file_writer is None:
            given = os.fspath(self.log_dir)
            folder = self._folder = self._folder or (given if "://" in given else str(Path(given).absolute()))
            board = _Board(folder, self.purge_step, self.filename_suffix)
            if not isinstance(self, _Trial):
                board.accepts = tuple(kind for kind in board.accepts if kind is not HParams)
            home = Path(tempfile.mkdtemp(prefix="busylog-") if "://" in folder else folder)
            self._bus = self._open_bus(home / ".busylog", [board, *self._subscribers])
            sync_with_the_sdk(self._bus, folder, f"{Path(folder).name}/" if isinstance(self, _Trial) else "")
            if self.purge_step is not None:
                self._bus.rewind(self.purge_step)
                self._bus.set_step(0)
            # A sweep may drop many writers without closing them.
            self._finalizer = weakref.finalize(
                self, threading.Thread(target=self._bus.close, daemon=True).start
            )
            self._finalizer.atexit = False
            self.file_writer = _IntoBus(self._bus, folder)
            self.all_writers, self.purge_step = {folder: self.file_writer}, None
        writer: theirs.FileWriter = self.file_writer
        return writer

    def _open_bus(self, journals: Path, subscribers: list[Subscriber]) -> Bus:
        """Writers that are open together have a journal each. A restarted one finds its own again."""
        rank = Bus(None, enabled=False).rank
        first = f"writer-rank{rank}" if rank else "writer"
        for name in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
            with suppress(RunLockedError, RunExistsError):
                if_exists: Any = (
                    "resume" if _is_free(journals / name) and not isinstance(self, _Trial) else "error"
                )
                bus = _buses[journals / name] = Bus(
                    journals / name, subscribers, if_exists=if_exists, ranks="local"
                )
                return bus
        raise AssertionError("there is always a further name")

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        step = int(global_step or 0)
        if step < 0 or double_precision or not tag:
            super().add_scalar(tag, scalar_value, step, walltime, new_style, double_precision)
        else:
            self.bus.emit(Metrics({tag: _number(scalar_value)}, step, wall_time=walltime))

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: dict[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        step = int(global_step or 0)
        if step < 0 or ": " in main_tag:
            super().add_scalars(main_tag, tag_scalar_dict, step, walltime)
        else:
            values = {f"{main_tag}: {tag}": _number(value) for tag, value in tag_scalar_dict.items()}
            self.bus.emit(Metrics(values, step, axis=_GROUPED, wall_time=walltime))

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._emit(Text, f"{tag}/text_summary", text_string, global_step, walltime, markdown=True)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        layout = dataformats.upper()
        # Two channels are grey and alpha, which are left to torch.
        if "C" in layout and len(layout) == 3 and img_tensor.shape[layout.index("C")] == 2:
            super().add_image(tag, img_tensor, global_step, walltime, dataformats)
            return
        if len(layout) == 4:
            batch = _tensor(img_tensor).permute([layout.index(letter) for letter in "NCHW"])
            img_tensor, layout = in_rows_of_eight(batch), "CHW"
        self._emit(
            Image, tag, img_tensor, global_step, walltime, layout=layout, value_range=_range_of(img_tensor)
        )

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        frames = side_by_side(_tensor(vid_tensor))
        self._emit(
            Video, tag, frames, global_step, walltime, fps=fps, layout="TCHW", value_range=_range_of(frames)
        )

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        self._emit(
            Audio, tag, _tensor(snd_tensor).squeeze(), global_step, walltime, sample_rate=int(sample_rate)
        )

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        if isinstance(bins, str | int):
            count = min(bins if isinstance(bins, int) else 64, max_bins or 512, 512)
            self._emit(Histogram, tag, values, global_step, walltime, bins=count)
        else:
            super().add_histogram(tag, values, global_step, bins, walltime, max_bins)

    def add_hparams(
        self,
        hparam_dict: dict[str, Any],
        metric_dict: dict[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        results = {name: _number(value) for name, value in metric_dict.items()}
        hparam_dict = {
            name: value.squeeze() if isinstance(value, torch.Tensor) else value
            for name, value in hparam_dict.items()
        }
        self.bus.emit(HParams(hparam_dict, metrics=results))
        # As in torch, each call makes a run of its own, in a subfolder.
        if self._trial is not None:
            self._trial.close()
        self._trial = _Trial(os.path.join(self._folder, run_name or str(time.time())))
        self._trial.bus.emit(HParams(hparam_dict))
        self._trial.bus.emit(Metrics(results, max(int(global_step or 0), 0)))

    def flush(self) -> None:
        if self._trial is not None:
            self._trial.flush()
        super().flush()

    def close(self) -> None:
        if self._trial is not None:
            self._trial.close()
        super().close()
        if hasattr(self, "_bus"):
            self._finalizer.detach()
            del self._bus, self._finalizer

    def _emit(
        self, kind: Any, tag: str, data: Any, step: Any, walltime: float | None, **options: Any
    ) -> None:
        self.bus.emit(kind(tag, data, max(int(step or 0), 0), wall_time=walltime, **options))


_by_place: weakref.WeakValueDictionary[object, SummaryWriter] = weakref.WeakValueDictionary()


class _Trial(SummaryWriter):
    """The run of one `add_hparams` call."""


class _OnBus(SummaryWriter):
    """A writer that logs to an existing bus, for the `add_*` calls of `BusLogger.experiment`."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        super().__init__(str(bus.run_dir))

    def _get_file_writer(self) -> theirs.FileWriter:
        self._folder = self.log_dir = str(self._bus.run_dir)
        self.file_writer = writer = _IntoBus(self._bus, self._folder)
        return writer

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: dict[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step, walltime)
