"""Logs to MLflow through its own client, in a child process."""

import io
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from zlib import crc32

from busylog._base import masking
from busylog.errors import SubscriberError, needs_extra
from busylog.events import CHARTED, File, Histogram, HParams, Image, Metrics, Rewind, Status, Table, Text
from busylog.reading import hparams
from busylog.reading.json_lines import line_of
from busylog.subscribers.base import Run, Subscriber
from busylog.subscribers.labels import Labels
from busylog.subscribers.mlflow.place import Place, live_run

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
    """Logs metrics, params and media to MLflow, from a child process. It needs the `mlflow` extra.

    Each setting comes from its argument, or else from the script's own calls to `mlflow`, or else from an
    `MLFLOW_*` variable. The calls and variables are read when the bus takes the subscriber. Its name in a
    config is `mlflow`.

    It joins the script's active run, or the run in `MLFLOW_RUN_ID`, unless an argument names another store,
    experiment or run name. It leaves ending an active run to you, so close the bus first. It ends any other
    run with the bus's status.

    In a name, each character that MLflow refuses becomes `_`. A param can't change in MLflow, so the first
    value stays and the newest is kept as the tag `changed.<name>`. Text and media become the artifacts
    `<name>/<axis>-<step>`. MLflow can't drop points, so a rewind only gives a warning.

    Args:
        tracking_uri: The store to log to. By default it comes from `mlflow.set_tracking_uri`, or else from
            `MLFLOW_TRACKING_URI`, or else it is `mlflow.db` in the run's folder. It may hold a password, so
            it is never stored.
        experiment: The experiment's name. An experiment with a new name is created. By default it comes from
            `mlflow.set_experiment`, or else from `MLFLOW_EXPERIMENT_ID` or then `MLFLOW_EXPERIMENT_NAME`, or
            else it is "busylog".
        run_name: The name for a new MLflow run. The default is the name of the run's folder. If there is no
            run to join, a folder that has logged to MLflow before continues its earlier run.
    """

    accepts = (*CHARTED, File)
    process = separates_curves = starts_anew = True

    def __init__(
        self, *, tracking_uri: str | None = None, experiment: str | None = None, run_name: str | None = None
    ) -> None:
        if find_spec("mlflow") is None:
            raise SubscriberError(needs_extra("MLflow", "mlflow"))
        self._given = Place(os.fsencode(tracking_uri or ""), experiment, run_name)
        self._place = self._given.in_context()

    def declare_output(self) -> tuple[str, dict[str, Any]]:
        # The bus calls this when it takes the subscriber. Look again, as `start_run` may have come since.
        self._place = self._given.in_context()
        uri = os.fsdecode(self._place.uri)
        named = {"id": self._place.run_id} if self._place.run_id else {}
        return "mlflow", {"address": masking.fingerprint(uri) if uri else None, **named}

    def open(self, run: Run) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"  # Data must be stored when a call returns.
        from mlflow import MlflowClient

        place, folder = self._place, run.dir or self._place.working_folder
        self._run, self._client = run, MlflowClient(place.tracking_uri(folder))
        is_first = run.group is None or not run.rank  # Only rank 0 joins, or the ranks' curves would mix.
        joined = place.run_to_join(self._client) if is_first else None
        self._id: str = joined or run.state.get("id") or place.new_run(self._client, folder)
        run.state["id"] = self._id
        run.save_state()
        found = live_run(self._client, self._id, "this folder's earlier attempt")
        self._is_ours = not (joined and place.is_active)
        if self._is_ours:
            self._client.update_run(self._id, "RUNNING")
        run.url = place.url_of(found)
        is_quiet = os.environ.get("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "").lower() in ("1", "true")
        if run.url and not is_quiet:
            with suppress(OSError):
                print(f"mlflow: View run at {run.url}", file=sys.stderr, flush=True)
        self._params: dict[str, str] = dict(found.data.params)
        self._labels = Labels(run.state.setdefault("labels", {}))
        self._param_labels = Labels(run.state.setdefault("params", {}))

    def write(self, events: Sequence[Any]) -> None:
        metrics: list[Any] = []
        for event in events:
            if isinstance(event, Metrics):
                metrics += self._points(event.values, event.axis, event.step or 0, event.wall_time)
            elif isinstance(event, HParams):
                self._log_params(event)
                metrics += self._points(hparams.split_results(event)[0], "final", 0, event.wall_time)
            elif isinstance(event, Rewind):
                self._run.warn("the rewound points stay in MLflow, which can't drop any")
            else:
                self._log_media(event)
        for start in range(0, len(metrics), _MOST_METRICS):
            self._client.log_batch(self._id, metrics[start : start + _MOST_METRICS])

    def close(self, status: Status) -> None:
        if self._is_ours:
            # The client would print or log the URL again, with any password in it.
            logging.getLogger("mlflow.tracking._tracking_service.client").setLevel(logging.WARNING)
            with redirect_stdout(io.StringIO()):
                self._client.set_terminated(self._id, _STATUSES[status])

    def _points(self, values: Mapping[str, float], axis: str, step: int, wall_time: float) -> Iterator[Any]:
        from mlflow.entities import Metric

        for name, value in values.items():
            label = self._labels.of(name, _allowed(axis), wanted=_allowed(name))
            yield Metric(label, float(value), int(wall_time * 1000), step)

    def _log_params(self, event: HParams) -> None:
        from mlflow.entities import Param

        new = []
        for name, value in hparams.flattened(hparams.merged({}, event)).items():
            label = self._param_labels.of(name, "param", wanted=_allowed(name))
            text = str(value)[:_LONGEST_VALUE]
            if label not in self._params:
                new.append(Param(label, text))
            elif self._params[label] != text:
                self._client.set_tag(self._id, f"changed.{label}", text)
        for name, text in hparams.split_results(event)[1].items():
            self._client.set_tag(self._id, f"final.{_allowed(name)}", text[:_LONGEST_VALUE])
        for start in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=(batch := new[start : start + _MOST_PARAMS]))
            self._params |= {param.key: param.value for param in batch}

    def _log_media(self, event: Any) -> None:
        """Logs text, media or a file as the artifact `<name>/<axis>-<step>`."""
        folder, stem = _allowed(event.name), f"{_allowed(event.axis).replace('/', '_')}-{event.step}"
        if isinstance(event, Table) and event.append:  # A step may have several.
            stem += f"-{crc32(line_of(event)):08x}"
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
