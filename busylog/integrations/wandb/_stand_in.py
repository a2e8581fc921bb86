"""A run of the real SDK's with no process behind it. What it would send, it journals.

So the SDK's own code makes the files and the JSON of its charts, artifacts and rarer media.
"""

import json
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from busylog.journal.format import ARTIFACTS_FOLDER
from busylog.subscribers import WandBCall
from busylog.subscribers.wandb import artifacts
from busylog.subscribers.wandb.starting import is_not_the_projects

if TYPE_CHECKING:
    sdk: Any
    sdk_utils: Any
else:
    import wandb as sdk
    from wandb.sdk.data_types import utils as sdk_utils

_LOOK_SECONDS = 0.1


class StandIn(sdk.sdk.wandb_run.Run):  # type: ignore[misc]
    def __init__(self, run: Any, program: str) -> None:
        self._ours = run
        given = {name: vars(run).get(name) for name in ("project", "entity", "sweep_id")}
        given |= {
            "run_name": vars(run).get("name"),
            "run_id": run.id,
            "resumed": run.resumed,
            "program_relpath": program,
        }
        super().__init__(sdk.Settings(mode="online" if run._is_online else "offline", **given))
        self._attach_id, self._api = None, None
        self.summary = run.summary
        self._paths: list[str] = []

    @property
    def dir(self) -> str:
        return str(self._ours.dir)

    def as_json(self, values: Mapping[str, Any], row: int | str) -> dict[str, Any]:
        """What the SDK would put in that row, or in the "summary". Any files are sent."""
        plain = self._serialize_custom_charts(dict(values))
        plain = sdk_utils.history_dict_to_json(self, plain, step=row)
        found = dict(json.loads(sdk.util.json_dumps_safer_history(plain)))
        if paths := [self._paths.pop() for _ in range(len(self._paths))]:
            self._ours.bus.emit(WandBCall("save", {"paths": paths}))
        return found

    def _publish_file(self, path: str) -> None:
        self._paths.append(str(path))

    def _pass_on(self, name: str, *arguments: Any) -> None:
        text = sdk.util.json_dumps_safer(arguments)
        self._ours.bus.emit(WandBCall("sdk", {"name": name, "text": text}))

    def _config_callback(self, key: Any = None, val: Any = None, data: Any = None) -> None:
        """Only the SDK's own part of the config comes here."""
        if key:
            self._pass_on("_config_callback", key, val)
        for name, value in (data or {}).get("_wandb", {}).items():
            self._pass_on("_config_callback", ("_wandb", name), value)

    def _add_singleton(self, data_type: str, key: str, value: Any) -> None:
        self._pass_on("_add_singleton", data_type, key, value)

    def _label(self, code: Any = None, repo: Any = None, code_version: Any = None, **others: Any) -> None:
        self._pass_on("_label", code, repo, code_version)

    def mark_preempting(self) -> None:
        self._pass_on("mark_preempting")

    def write_logs(self, text: str) -> None:
        self._pass_on("write_logs", text)

    def log_code(self, root: Any = ".", name: str | None = None, *filters: Any, **options: Any) -> Any:
        if len(filters) < 2:  # The SDK would take a virtual environment too.
            options.setdefault("exclude_fn", is_not_the_projects)
        return super().log_code(root, name, *filters, **options)

    def _get_path(self) -> str:
        return str(self._ours.path)

    def _public_api(self, overrides: Any = None) -> Any:
        if self._api is None:
            self._ours._answer("url")  # W&B must have the run before it can note what that uses.
            place = {"entity": self._ours.entity, "project": self._ours.project}
            self._settings.entity, self._settings.project = place.values()
            self._api = sdk.Api({name: each for name, each in place.items() if each} | {"run": self._ours.id})
        return self._api

    def _assert_can_log_artifact(self, artifact: Any) -> None:
        """That would wait for W&B. The subscriber's SDK checks it."""

    def _log_artifact(
        self,
        artifact_or_path: Any,
        name: Any = None,
        type: Any = None,
        aliases: Any = None,
        tags: Any = None,
        **ways: Any,
    ) -> Any:
        run = self._ours
        run._check_is_open()
        aliases, tags = ([each] if isinstance(each, str) else list(each or ()) for each in (aliases, tags))
        artifact = super()._log_artifact(artifact_or_path, name, type, aliases, tags, **ways)
        if run._folder is None:
            return artifact
        artifacts.take_apart(artifact, staged := run._folder / ARTIFACTS_FOLDER / token_hex(8), ways)
        described = {name: getattr(artifact, name) for name in ("name", "type", "description", "metadata")}
        run._commit()
        run._call_between_rows(
            WandBCall("log_artifact", {"folder": staged.name, "aliases": aliases, "tags": tags, **described})
        )
        if run._is_online:
            artifact.wait = partial(self._wait_for, artifact, staged)
            artifact._is_draft_save_started = lambda: True
        return artifact

    def _wait_for(self, artifact: Any, staged: Path, timeout: float | None = None) -> Any:
        began = time.monotonic()
        while (answer := artifacts.answer_for(staged)) is None:
            if self._ours._is_finished or not self._ours.url:
                raise sdk.Error(f"W&B doesn't have the artifact {artifact.name}. `busylog sync` can send it")
            if timeout is not None and time.monotonic() - began > timeout:
                raise sdk.sdk.artifacts.exceptions.WaitTimeoutError(f"W&B doesn't have {artifact.name} yet")
            time.sleep(_LOOK_SECONDS)
        if "error" in answer:
            raise ValueError(answer["error"])
        artifact.__dict__ = vars(self._public_api().artifact(answer["name"])).copy()
        return artifact
