"""Shows the drop-in's run as the real package's, so that a library which imports `wandb` logs to it too."""

import sys
from functools import cache, wraps
from typing import Any

from busylog._base.startup.sitecustomize import when_imported

METHODS = (
    "alert", "define_metric", "link_model", "log", "log_artifact", "log_model", "mark_preempting",
    "pin_config_keys", "save", "unwatch", "use_artifact", "use_model", "watch",
)  # fmt: skip
"""Those of the current run that the module has too."""

_shown: Any = None
_hidden: dict[str, Any] = {}


def show(run: Any) -> None:
    global _shown
    _shown = run
    _watch_for_the_sdk()
    if sdk := sys.modules.get("wandb"):
        _show_in(sdk)


def hide(run: Any) -> None:
    global _shown
    _shown = None if _shown is run else _shown
    if getattr(sys.modules.get("wandb"), "run", None) is run:
        vars(sys.modules["wandb"]).update(_hidden)
        _hidden.clear()


@cache
def _watch_for_the_sdk() -> None:
    when_imported("wandb", _save_artifacts_to_the_run)
    when_imported("wandb", _show_in)


def _show_in(sdk: Any) -> None:
    if (run := _shown) is None or not (sdk.run is None or type(sdk.run) is type(run)):
        return

    def method(name: str) -> Any:
        return lambda *arguments, **options: getattr(run, name)(*arguments, **options)

    shown = {name: method(name) for name in METHODS if hasattr(sdk, name)}
    shown |= {"run": run, "config": run.config, "summary": run.summary, "log": run.log}
    if sdk.run is None:
        _hidden.update({name: getattr(sdk, name) for name in shown})
    vars(sdk).update(shown)


def _save_artifacts_to_the_run(sdk: Any) -> None:
    """The SDK looks for the run in a list of its own, and would start another."""
    original = sdk.Artifact.save

    @wraps(original)
    def save(artifact: Any, *arguments: Any, **options: Any) -> Any:
        if _shown is None or sdk.run is not _shown or not artifact.is_draft():
            return original(artifact, *arguments, **options)
        _shown.log_artifact(artifact)
        return None

    sdk.Artifact.save = save
