"""Chooses the store, experiment and run from the arguments, then the script's calls, then variables."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from busylog.errors import SubscriberError


@dataclass(frozen=True)
class Place:
    uri: bytes
    """The tracking URI as given, or empty. It is bytes so that a path stays the same in another process."""
    experiment: str | None
    run_name: str | None
    working_folder: Path = field(default_factory=Path.cwd)
    experiment_id: str | None = None
    run_id: str | None = None
    is_active: bool = False
    """Whether the script started the MLflow run itself, and so will end it."""

    def in_context(self) -> Self:
        """Returns a copy that is filled in from the script's calls to mlflow and from `MLFLOW_*` variables.

        This runs in the trainer's process, so it never imports mlflow, which takes seconds.
        """
        uri, run_id, experiment_id = (
            os.environ.get(f"MLFLOW_{name}") for name in ("TRACKING_URI", "RUN_ID", "EXPERIMENT_ID")
        )
        active = None
        if (fluent := sys.modules.get("mlflow.tracking.fluent")) is not None:
            mlflow, active = sys.modules["mlflow"], fluent.active_run()
            chosen = getattr(fluent, "_active_experiment_id", None)  # `set_experiment` sets this.
            if active or chosen or mlflow.is_tracking_uri_set():
                uri, experiment_id = mlflow.get_tracking_uri(), chosen or experiment_id
                run_id = active.info.run_id if active else run_id
        found = os.fsencode(uri or "")
        if self.uri and found and self.uri.rstrip(b"/") != found.rstrip(b"/"):
            return self  # The ids that were found belong to another store.
        return replace(
            self, uri=self.uri or found, experiment_id=experiment_id, run_id=run_id, is_active=bool(active)
        )

    # The methods below run in the child process.

    def tracking_uri(self, folder: Path) -> str:
        if not (uri := os.fsdecode(self.uri)):
            return _sqlite_uri(folder / "mlflow.db")
        if uri.startswith("sqlite:///"):
            from sqlalchemy.engine import make_url

            path = make_url(uri).database
            if not path or path.startswith(("/", ":memory:", "file:")):
                return uri
            whole, query = _sqlite_uri(self._located(path)), uri.partition("?")[2]
            return f"{whole}{'&' if '?' in whole else '?'}{query}" if query else whole
        if (parts := urlsplit(uri)).scheme == "file" and not parts.netloc:
            return self._located(unquote(parts.path)).as_uri()
        return uri if parts.scheme or uri.startswith("databricks") else self._located(uri).as_uri()

    def _located(self, path: str) -> Path:
        return self.working_folder / os.path.expanduser(path)

    def url_of(self, run: Any) -> str | None:
        if (parts := urlsplit(os.fsdecode(self.uri))).scheme not in ("http", "https"):
            return None
        server = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        return f"{server}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"

    def run_to_join(self, client: Any) -> str | None:
        """Returns the id of the active run or `MLFLOW_RUN_ID`, unless an argument asks for another run."""
        if not self.run_id:
            return None
        run = live_run(client, self.run_id, "start_run()" if self.is_active else "MLFLOW_RUN_ID")
        experiment = self.experiment and client.get_experiment(run.info.experiment_id).name
        is_wanted = self.experiment == experiment and self.run_name in (None, run.info.run_name)
        return self.run_id if is_wanted else None

    def new_run(self, client: Any, folder: Path) -> str:
        if self.experiment_id and not self.experiment:
            found = _fetched(client.get_experiment, self.experiment_id, "experiment", "MLFLOW_EXPERIMENT_ID")
        else:
            name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "busylog"
            artifacts = None if self.uri else (folder / "mlflow").as_uri()
            found = client.get_experiment_by_name(name)
            found = found or client.get_experiment(client.create_experiment(name, artifacts))
        if found.lifecycle_stage == "deleted":
            raise SubscriberError(
                f"the experiment {found.name!r} has been deleted. Choose another, or run "
                f"`mlflow experiments restore -x {found.experiment_id}`"
            )
        return str(client.create_run(found.experiment_id, run_name=self.run_name or folder.name).info.run_id)


def live_run(client: Any, run_id: str, source: str) -> Any:
    run = _fetched(client.get_run, run_id, "run", source)
    if run.info.lifecycle_stage == "deleted":
        raise SubscriberError(
            f"the run {run_id}, from {source}, has been deleted: run `mlflow runs restore --run-id {run_id}`"
        )
    return run


def _fetched(get: Any, key: str, kind: str, source: str) -> Any:
    try:
        return get(key)
    except Exception as error:
        if getattr(error, "error_code", None) not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise
    raise SubscriberError(
        f"there is no {kind} with the id {key!r}, from {source}. Check that `tracking_uri` or "
        "MLFLOW_TRACKING_URI names the store that has it"
    )


def _sqlite_uri(path: Path) -> str:
    from sqlalchemy.engine import URL, make_url

    path.parent.mkdir(parents=True, exist_ok=True)
    uri = URL.create("sqlite", database=str(path)).render_as_string()
    # Before 2.1, SQLAlchemy can't escape a "?". SQLite's own URIs can.
    return uri if make_url(uri).database == str(path) else f"sqlite:///{path.as_uri()}?uri=true"
