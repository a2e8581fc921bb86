"""Finds and builds subscribers by name, for configs and for `busylog sync`."""

import inspect
from collections.abc import Mapping
from typing import Any

from busylog._base.text import did_you_mean
from busylog.errors import ConfigError
from busylog.subscribers.base import Subscriber
from busylog.subscribers.console import Console
from busylog.subscribers.console.text_log import TextLog
from busylog.subscribers.csv import Csv
from busylog.subscribers.jsonl import Jsonl
from busylog.subscribers.mlflow import MLflow
from busylog.subscribers.system import SystemMetrics
from busylog.subscribers.tensorboard import TensorBoard
from busylog.subscribers.tensorboard.board import Board
from busylog.subscribers.wandb import INIT_OPTIONS, WandB
from busylog.subscribers.watch import Watch
from busylog.subscribers.webhook import Webhook

BUILT_IN: dict[str, type[Subscriber]] = {
    "tensorboard": TensorBoard,
    "board": Board,
    "wandb": WandB,
    "csv": Csv,
    "jsonl": Jsonl,
    "mlflow": MLflow,
    "console": Console,
    "text_log": TextLog,
    "system": SystemMetrics,
    "watch": Watch,
    "webhook": Webhook,
}


def defaults(run_dir: object) -> list[Subscriber]:
    return [Console()] if run_dir is None else [TensorBoard(), Csv(), Console()]


def find(name: object) -> type[Subscriber]:
    """Returns the class with this name. Only that plugin is imported, so a broken one affects no other."""
    wanted = str(name).lower().replace("textlog", "text_log")
    if wanted in BUILT_IN:
        return BUILT_IN[wanted]
    from importlib.metadata import entry_points

    plugins = {plugin.name.lower(): plugin for plugin in entry_points(group="busylog.subscribers")}
    if wanted not in plugins:
        raise ConfigError(f"there is no subscriber {name!r}. {did_you_mean(wanted, [*BUILT_IN, *plugins])}")
    try:
        kind = plugins[wanted].load()
    except Exception as error:
        raise ConfigError(
            f"the plugin {name!r} ({plugins[wanted].value}) can't be loaded: {error!r}"
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Subscriber)):
        raise ConfigError(f"the plugin {name!r} ({plugins[wanted].value}) is not a subclass of Subscriber")
    return kind


def build(name: object, options: Mapping[str, Any]) -> Subscriber:
    kind, own = find(name), {key: value for key, value in options.items() if key not in ("enabled", "only")}
    check_options(str(name), options, kind, ("enabled", "only"))
    subscriber = kind(**own)
    if "only" in options:
        subscriber.only = options["only"]
    return subscriber


def check_options(what: str, options: Mapping[str, Any], function: Any, also: tuple[str, ...] = ()) -> None:
    parameters = inspect.signature(function).parameters.values()
    valid = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_any = function is not WandB and any(each.kind is each.VAR_KEYWORD for each in parameters)
    valid += [*(INIT_OPTIONS if function is WandB else ()), *also]
    for option in options:
        if option not in valid and not takes_any:
            raise ConfigError(f"{what} has no option {option!r}. {did_you_mean(option, valid)}")


def from_config(given: Any) -> list[Subscriber]:
    """Builds subscribers from a mapping of names to options, or from a list of names and such mappings."""
    subscribers = []
    for entry in given if isinstance(given, list | tuple) else [given]:
        if isinstance(entry, Subscriber):
            subscribers.append(entry)
            continue
        for name, options in (entry if isinstance(entry, Mapping) else {str(entry): None}).items():
            options = {"enabled": options is not False} if isinstance(options, bool | None) else options
            if not isinstance(options, Mapping) or not isinstance(options.get("enabled", True), bool):
                raise ConfigError(
                    f"{name} must have options, with `enabled` true or false, not a {type(options).__name__}"
                )
            if options.get("enabled", True):
                subscribers.append(build(name, options))
            elif str(name).lower() in BUILT_IN:
                check_options(name, options, find(name), ("enabled", "only"))
    return subscribers
