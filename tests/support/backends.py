"""Reads each backend's output back, as its own tools do."""

import csv
import json
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import tensorboard_data_server
from loggers import wandb_records
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.data import grpc_provider
from tensorboard.plugins.hparams import metadata

from support.waiting import wait_until

LOADERS = ["python", "rust"]
_ALL = 10**7


class Board:
    """One of TensorBoard's loaders, on one folder."""

    def __init__(self, provider, reload):
        self._provider, self._reload = provider, reload

    def _ask(self, method, plugin, **options):
        self._reload()
        found = getattr(self._provider, method)(
            context.RequestContext(), experiment_id="", plugin_name=plugin, **options
        )
        return found.get(".", {})

    def runs(self):
        self._reload()
        return [run.run_name for run in self._provider.list_runs(context.RequestContext(), experiment_id="")]

    def scalars(self):
        series = self._ask("read_scalars", "scalars", downsample=_ALL)
        return {
            tag: [(point.step, point.value) for point in points] for tag, points in series.items() if points
        }

    def texts(self):
        series = self._ask("read_tensors", "text", downsample=_ALL)
        return {
            tag: [(p.step, p.numpy[0].decode()) for p in points] for tag, points in series.items() if points
        }

    def images(self):
        series = self._ask("read_blob_sequences", "images", downsample=_ALL)

        def read(point):
            return self._provider.read_blob(context.RequestContext(), blob_key=point.values[2].blob_key)

        return {
            tag: [(point.step, read(point)) for point in points] for tag, points in series.items() if points
        }

    def hparams(self):
        series = self._ask("list_tensors", "hparams")[metadata.SESSION_START_INFO_TAG]
        start = metadata.parse_session_start_info_plugin_data(series.plugin_content)
        return {name: getattr(value, value.WhichOneof("kind")) for name, value in start.hparams.items()}


@contextmanager
def board(folder, loader="python"):
    if loader == "python":
        sizes = dict.fromkeys(("scalars", "images", "text"), 0)
        runs = plugin_event_multiplexer.EventMultiplexer(tensor_size_guidance=sizes)
        provider = data_provider.MultiplexerDataProvider(runs, str(folder))
        yield Board(provider, lambda: runs.AddRunsFromDirectory(str(folder)).Reload())
        return
    with tempfile.TemporaryDirectory() as scratch:
        port_file, log = Path(scratch, "port"), Path(scratch, "log")
        command = [
            tensorboard_data_server.server_binary(),
            *("--logdir", folder, "--host", "127.0.0.1", "--port", "0", "--port-file", port_file),
            *("--reload", "1", "--verbose", "--checksum", "--die-after-stdin"),
            *("--samples-per-plugin", "scalars=all,images=all,text=all"),
        ]
        with log.open("wb") as errors, subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors):
            wait_until(lambda: port_file.exists() and port_file.read_text().endswith("\n"))
            wait_until(lambda: "Finished load cycle" in log.read_text())
            address = f"127.0.0.1:{port_file.read_text().strip()}"
            options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
            with grpc.insecure_channel(address, options) as channel:
                yield Board(
                    grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel)), lambda: None
                )


def board_scalars(folder, loader="python"):
    with board(folder, loader) as loaded:
        return loaded.scalars()


def float32(points):
    return [(step, struct.unpack("f", struct.pack("f", value))[0]) for step, value in points]


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def csv_scalars(path):
    header, *rows = csv_rows(path)
    assert all(len(row) == len(header) for row in rows)
    columns = {
        name: [(int(row[0]), float(row[i])) for row in rows if row[i]] for i, name in enumerate(header)
    }
    del columns[header[0]]
    return columns


@dataclass
class WandBRun:
    """All of a folder's offline runs, oldest first, taken as one."""

    ids: list = field(default_factory=list)
    rows: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    step_metrics: dict = field(default_factory=dict)
    exit_code: int | None = None
    info: object = None
    files: Path | None = None

    def scalars(self, key):
        return [(row[self.step_metrics[key]], row[key]) for row in self.rows if key in row]


def _wandb_items(items):
    found = {}
    for item in items:
        *outer, last = item.nested_key or [item.key]
        target = found
        for key in outer:
            target = target.setdefault(key, {})
        target[last] = json.loads(item.value_json)
    return found


def wandb_run(run_dir):
    run = WandBRun()
    for path in sorted(Path(run_dir).glob("wandb/*run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        run.files = path.parent / "files"
        for record in wandb_records(path):
            kind = record.WhichOneof("record_type")
            if kind == "run":
                run.ids.append(record.run.run_id)
                run.info = record.run
                run.config.update(_wandb_items(record.run.config.update))
            elif kind == "history":
                run.rows.append(_wandb_items(record.history.item))
            elif kind == "config":
                run.config.update(_wandb_items(record.config.update))
            elif kind == "summary":
                run.summary.update(_wandb_items(record.summary.update))
                for item in record.summary.remove:
                    run.summary.pop(item.key or item.nested_key[0], None)
            elif kind == "metric" and record.metric.step_metric:
                run.step_metrics[record.metric.name] = record.metric.step_metric
            elif kind == "exit":
                run.exit_code = record.exit.exit_code
    run.config.pop("_wandb", None)
    return run


def records(run_dir):
    return [record for path in run_dir.glob("wandb/*run-*/*.wandb") for record in wandb_records(path)]
