"""Logs to MLflow through its own client, in a child process."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from busylog import hparams, masking
from busylog.errors import SubscriberError, needs_extra
from busylog.events import (
    CHARTED,
    Event,
    File,
    Histogram,
    HParams,
    Image,
    Metrics,
    Rewind,
    Status,
    Table,
    Text,
)
from busylog.json_lines import line_of
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.labels import Labels

_MOST_METRICS, _MOST_PARAMS, _LONGEST_NAME, _LONGEST_VALUE = 1000, 100, 200, 6000
_STATUSES: dict[Status, str] = {
    "finished": "FINISHED",
    "failed": "FAILED",
    "crashed": "FAILED",
    "interrupted": "KILLED",
}


def _allowed(name: str) -> str:
    parts = re.sub(r"[^\w./ -]", "_", name).encode()[:_LONGEST_NAME].decode(errors="ignore").split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


class MLflow(Subscriber):
    """`tracking_uri` is `MLFLOW_TRACKING_URI` by default, or else an SQLite file in the run's folder.

    In a name, each character that MLflow refuses becomes "_". A param can't change in MLflow, so a later
    value is kept as the tag `changed.<name>`.
    """

    accepts = (*CHARTED, File)
    process = True

    def __init__(
        self, *, tracking_uri: str | None = None, experiment: str = "busylog", run_name: str | None = None
    ) -> None:
        if find_spec("mlflow") is None:
            raise SubscriberError(needs_extra("MLflow", "mlflow"))
        self._uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._experiment, self._run_name = experiment, run_name

    def declare_output(self) -> tuple[str, dict[str, Any]]:
        return "mlflow", {"address": self._uri and masking.fingerprint(self._uri)}

    def open(self, run: Run) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"  # A call that returns has to have arrived.
        from mlflow import MlflowClient

        folder = run.dir or Path.cwd()
        self._run, self._client = run, MlflowClient(self._uri or f"sqlite:///{folder / 'mlflow.db'}")
        if "id" not in run.state:
            known = self._client.get_experiment_by_name(self._experiment)
            artifacts = None if self._uri else (folder / "mlflow").as_uri()
            experiment = (
                known.experiment_id if known else self._client.create_experiment(self._experiment, artifacts)
            )
            run.state["id"] = self._client.create_run(
                experiment, run_name=self._run_name or folder.name
            ).info.run_id
            run.save_state()
        self._id: str = run.state["id"]
        self._client.update_run(self._id, "RUNNING")
        self._params: dict[str, str] = dict(self._client.get_run(self._id).data.params)
        self._labels, self._param_labels = (
            Labels(run.state.setdefault(key, {})) for key in ("labels", "params")
        )

    def write(self, events: Sequence[Any]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for event in events:
            if isinstance(event, Rewind):
                self._run.warn("the rewound points stay in MLflow, which can't drop any")
            elif isinstance(event, HParams):
                self._log_params(event)
            elif not isinstance(event, Metrics):
                self._log_media(event)
            for name, axis, step, value in _scalars(event):
                label = self._labels.of(name, _allowed(axis), wanted=_allowed(name))
                metrics.append(Metric(label, float(value), int(event.wall_time * 1000), step))
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._id, metrics[start : start + _MOST_METRICS])

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])

    def _log_params(self, event: HParams) -> None:
        from mlflow.entities import Param

        new = []
        for name, value in hparams.flattened(hparams.merged({}, event)).items():
            label, text = (
                self._param_labels.of(name, "param", wanted=_allowed(name)),
                str(value)[:_LONGEST_VALUE],
            )
            if label not in self._params:
                new.append(Param(label, text))
            elif self._params[label] != text:
                self._client.set_tag(self._id, f"changed.{label}", text)
        for start in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=(batch := new[start : start + _MOST_PARAMS]))
            self._params |= {param.key: param.value for param in batch}

    def _log_media(self, event: Any) -> None:
        """As the artifacts `<name>/<axis>-<step>`."""
        folder, stem = _allowed(event.name), f"{_allowed(event.axis).replace('/', '_')}-{event.step}"
        if isinstance(event, File):
            if event.data is None:
                self._run.warn(f"the file {event.name!r} was changed or removed before it could be sent")
            else:
                self._client.log_artifact(self._id, str(event.data), f"{folder}/{stem}")
            return
        with tempfile.TemporaryDirectory() as scratch:
            if isinstance(event, Text):
                Path(scratch, f"{stem}.{'md' if event.markdown else 'txt'}").write_text(event.data, "utf-8")
            elif isinstance(event, Table | Histogram):
                Path(scratch, f"{stem}.json").write_bytes(line_of(event))
            else:
                for index, path in enumerate(event.data if isinstance(event, Image) else [event.data]):
                    shutil.copyfile(path, Path(scratch, f"{stem}{f'-{index}' if index else ''}{path.suffix}"))
            self._client.log_artifacts(self._id, scratch, folder)


def _scalars(event: Event) -> Iterator[tuple[str, str, int, float]]:
    if isinstance(event, Metrics):
        yield from ((name, event.axis, event.step or 0, value) for name, value in event.values.items())
    elif isinstance(event, HParams):
        yield from ((name, "final", 0, value) for name, value in (event.metrics or {}).items())
