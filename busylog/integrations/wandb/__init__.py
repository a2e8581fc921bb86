"""A drop-in for `import wandb`, whose `log` never waits and whose runs have a journal.

`log`, `define_metric`, `watch`, `unwatch`, `alert`, `save` and `log_artifact` are those of the current `Run`.
Every other name, such as `Artifact`, `plot`, `login` and `Api`, is the real SDK's.
"""

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from busylog import BusylogError, Subscriber
from busylog._base import intercepting
from busylog.integrations import boards
from busylog.integrations.wandb import _globals, _gym
from busylog.integrations.wandb._errors import NotCoveredError, also_the_sdks, as_the_sdks
from busylog.integrations.wandb._mappings import Config, Summary, settings_in
from busylog.integrations.wandb._media import Audio, Histogram, Image, Video
from busylog.integrations.wandb._opening import logger, open_run
from busylog.integrations.wandb._run import Run
from busylog.subscribers.wandb.options import INIT_OPTIONS, chosen, given_in, variable

if TYPE_CHECKING:
    from busylog.integrations.wandb._table import Table

__all__ = [
    "Audio",
    "Config",
    "Histogram",
    "Image",
    "NotCoveredError",
    "Run",
    "Summary",
    "Table",
    "Video",
    "agent",
    "finish",
    "init",
]

_PASSED_ON = set(INIT_OPTIONS) - {"config", "config_exclude_keys", "config_include_keys", "allow_val_change"}
"""The arguments of `init` that go to the SDK. The config reaches it through the journal."""

_set_up: dict[str, Any] = {}
"""The settings that `setup` was given, which hold for each run until `teardown`."""

run: Run | None = None
"""The current run, or None before `init` and after `finish`."""


@as_the_sdks()
def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Sequence[str] | None = None,
    config: Any = None,
    *,
    config_exclude_keys: Sequence[str] | None = None,
    config_include_keys: Sequence[str] | None = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    resume_from: str | None = None,
    fork_from: str | None = None,
    save_code: bool | None = None,
    sync_tensorboard: bool | None = None,
    monitor_gym: bool | None = None,
    settings: Any = None,
    subscribers: Iterable[Subscriber] = (),
    **others: Any,
) -> Run:
    """Starts a run. Each argument but `subscribers` is the SDK's, and the `WANDB_*` variables work too.

    Args:
        entity: The W&B user or team.
        project: The W&B project.
        dir: The folder in which each run gets one of its own, `NAME@ID`. By default `runs`, in `WANDB_DIR` if
            that is set.
        id: The run's id, by default a random one.
        name: The run's name in W&B.
        notes: Shown in W&B.
        tags: Shown in W&B.
        config: The settings: a dict, a Namespace, a dataclass, or a YAML file in W&B's form.
        config_exclude_keys: Settings to leave out.
        config_include_keys: The only settings to keep.
        allow_val_change: Has no effect, as a change is always allowed.
        group: Groups runs in W&B.
        job_type: Tells a group's runs apart in W&B.
        mode: "online" or "offline". "local" writes TensorBoard's files in W&B's place, and "disabled"
            nothing.
        force: Passed to the SDK.
        reinit: While a run is open: True or "finish_previous" ends it, and "create_new" starts another
            beside it. By default that run is returned, or in a notebook finished.
        resume: "allow", "must" or "never", for the run with that `id`. "auto" continues the newest run in
            `dir` if it didn't finish.
        resume_from: "ID?_step=200" continues that run after step 200, and drops its later steps.
        fork_from: "ID?_step=200" starts a new run that has that run's history up to step 200.
        save_code: Sends the script to W&B.
        sync_tensorboard: Makes the writers of torch and tensorboardX that are built from now on log to this
            run.
        monitor_gym: Logs the videos that Gymnasium records.
        settings: The SDK's `Settings`, or a dict of them.
        subscribers: Other backends, such as `[TensorBoard(), Console()]`.
        **others: Arguments that older SDKs had. Any but `tensorboard` and `anonymous` raises
            `NotCoveredError`, unless it is None or False.

    Returns:
        The run, which is also `wandb.run`.
    """
    global run
    if _set_up:
        settings = _set_up | given_in(settings)
    reinit = chosen("reinit", {"reinit": reinit, "settings": settings}) or reinit
    options = {key: each for key, each in locals().items() if key in _PASSED_ON and each is not None}
    asked = {"sync_tensorboard": sync_tensorboard or others.pop("tensorboard", None), "settings": settings}
    for unknown in (key for key, each in others.items() if each and key not in ("anonymous", "tensorboard")):
        raise NotCoveredError(f"init's {unknown} needs the real SDK")
    if run is not None and run._pid == os.getpid() and reinit != "create_new":
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        is_in_a_notebook = hasattr(shell, "kernel") and reinit in (None, "default")
        if str(reinit).lower() not in ("true", "finish_previous") and not is_in_a_notebook:
            logger.warning("busylog: init returned the run that is still open. Call finish() for a new one")
            return run
        run.finish()
    values = {
        key: value
        for key, value in settings_in(config).items()
        if key not in (config_exclude_keys or ()) and key in (config_include_keys or [key])
    }
    new = open_run(options, values, subscribers, _forget)
    is_patched = getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard")
    new._syncs_boards = bool(is_patched) or str(chosen("sync_tensorboard", asked)).lower() in ("true", "1")
    if reinit != "create_new":
        run = new
        _globals.show(new)
        boards.follow(new)
        if monitor_gym:
            _gym.monitor()
        globals().update(config=new.config, summary=new.summary, log=new.log)  # `log` is spared a call.
    return new


def _forget(finished: Run) -> None:
    global run
    _globals.hide(finished)
    if run is finished:
        run = None
        del globals()["config"], globals()["summary"]
        globals()["log"] = _forwarder("log")


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """Ends the current run, if there is one.

    Args:
        exit_code: Any but 0 makes the run "failed".
        quiet: Has no effect.
    """
    if run is not None:
        run.finish(exit_code)


def agent(sweep_id: str, function: Callable[[], object] | None = None, *args: Any, **options: Any) -> None:
    """Runs the SDK's agent for a sweep, and ends each trial's run when its function does.

    Args:
        sweep_id: As `wandb.sweep` returns it.
        function: A trial, which calls `init`.
        *args: Passed to the SDK.
        **options: Passed to the SDK, such as `count`.
    """

    def trial() -> None:
        try:
            function and function()
        except BaseException as error:
            if run is not None:
                run.__exit__(type(error), error, error.__traceback__)
            raise
        finish()

    importlib.import_module("wandb").agent(sweep_id, function and trial, *args, **options)


def _current(wanted: str) -> Run:
    if run is None:
        raise also_the_sdks(_NoRunError)(f"call wandb.init() before wandb.{wanted}")
    return run


class _NoRunError(BusylogError, AttributeError):
    """Also an `AttributeError`, for tools that look at each of a module's names."""


def _forwarder(method: str) -> Callable[..., Any]:
    """A script may import it by name before there is a run."""
    return lambda *args, **options: getattr(_current(method), method)(*args, **options)


def login(*args: Any, **options: Any) -> bool:
    """Logs in as the SDK does, unless runs are local and so need no account."""
    is_local = variable("mode") == "local" or getattr(intercepting.terms(), "is_local", False)
    return is_local or bool(importlib.import_module("wandb").sdk.login(*args, **options))


def setup(settings: Any = None) -> Any:
    """Gives the settings of the runs to come."""
    _set_up.update(given_in(settings))
    return importlib.import_module("wandb").sdk.setup(settings)


def teardown(exit_code: int | None = None) -> None:
    """Ends the current run, and undoes `setup`."""
    finish(exit_code)
    _set_up.clear()
    importlib.import_module("wandb").sdk.teardown(exit_code)


globals().update({name: _forwarder(name) for name in _globals.METHODS}, join=finish)


def __getattr__(name: str) -> Any:
    if name in ("config", "summary"):
        _current(name)
    if name == "Table":
        return importlib.import_module(f"{__name__}._table").Table
    if name.startswith("_") and name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("wandb"), name)
