"""Makes the real package's `init` open the drop-in's run. Its classes and its submodules stay as they are."""

import inspect
import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from busylog._base import intercepting
from busylog._base.threads import BusThread
from busylog._base.warner import logger
from busylog.integrations import wandb as ours
from busylog.subscribers.wandb.options import chosen, given_in


def patch(sdk: Any) -> None:
    if hasattr(sdk.init, "_is_busylogs"):
        return
    sdks_init, sdks_attach = sdk.init, sdk._attach

    @wraps(sdks_init)
    def init(*arguments: Any, **given: Any) -> Any:
        options = inspect.signature(sdks_init).bind(*arguments, **given).arguments
        options["settings"] = ours._set_up | given_in(options.get("settings")) or None
        terms = intercepting.terms()
        if terms is None or _is_a_subscribers() or chosen("mode", options) == "disabled":
            return sdks_init(*arguments, **given)
        try:
            _check_is_covered(options)
            options["dir"] = os.path.join(chosen("dir", options) or terms.home, "runs")
            return ours.init(**options)
        except ours.NotCoveredError as error:
            if terms.is_local:
                raise
            logger.warning("busylog: this run goes straight to W&B, as %s", error)
        return sdks_init(*arguments, **given)

    @wraps(sdks_attach)
    def attach(attach_id: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(attach_id, bytes):
            return sdks_attach(attach_id, *arguments, **options)
        ours._globals.show(run := pickle.loads(attach_id))
        return run

    vars(init)["_is_busylogs"] = True
    vars(sdk).update(init=init, _attach=attach, attach=attach)
    vars(sdk).update(
        {name: _ours_for_the_script(getattr(sdk, name)) for name in ("login", "setup", "teardown")}
    )


def _is_a_subscribers() -> bool:
    return isinstance(threading.current_thread(), BusThread)


def _ours_for_the_script(sdks: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sdks)
    def call(*arguments: Any, **options: Any) -> Any:
        return (sdks if _is_a_subscribers() else getattr(ours, sdks.__name__))(*arguments, **options)

    return call


def _check_is_covered(options: dict[str, Any]) -> None:
    is_synced = chosen("sync_tensorboard", options) or options.get("tensorboard")
    if is_synced and "tensorflow" in sys.modules and "torch" not in sys.modules:
        raise ours.NotCoveredError("TensorFlow's writers need the real SDK")
