"""What the drop-in doesn't do, and the way round each."""

from functools import partial

from busylog import BusylogError

_OWN_RUN = (
    "Start the run with the real SDK, call it there, and log through "
    "busylog.Bus(folder, [WandB(run=wandb.init())])"
)
_API = "Use the real SDK's wandb.Api(), which this module passes on"
_AN_IMAGE = "Draw it with Matplotlib and log it as a wandb.Image, or log its data as a wandb.Table"
_TENSORBOARD = (
    "Remove it, and write through busylog.integrations.summary_writer.SummaryWriter(folder, "
    "subscribers=[WandB(project=...)]), which feeds both TensorBoard and W&B"
)
_WAYS_ROUND = {
    **dict.fromkeys(["use_artifact", "use_model", "restore"], _API),
    **dict.fromkeys(["plot", "plot_table", "Plotly", "boxes", "masks", "classes"], _AN_IMAGE),
    **dict.fromkeys(["sync_tensorboard", "tensorboard"], _TENSORBOARD),
    "monitor_gym": "Remove it, and log each recording as wandb.Video(path)",
    "log_code": "Pass save_code=True to init, or give log_artifact a folder of your code",
    "log_model": 'Call log_artifact(path, name, type="model")',
    "resume_from": "It needs the run's folder, in `runs` or the `dir` that you pass",
    "shared": "In the other processes, log through busylog.Bus.attach(folder)",
    "wait": "Call finish(), which waits for all uploads",
    "this media in a table": "A cell may hold one Image. Log other media beside the table",
    "if_exists": "Each id has a folder of its own: pass another id, or none",
    "media inside a list of lists or dicts": "Give each a key of its own, or log a flat list",
    "media in the summary": "Log it with wandb.log",
    "deleting from the summary": "Set it to None",
    "a sharded model": "Call wandb.run.bus.watch(model, optimizer)",
}


class NotCoveredError(BusylogError, NotImplementedError, AttributeError):
    """The script uses a part of W&B's SDK that the drop-in lacks. The message names the way round."""


def not_covered(what: str, of: str = "") -> NotCoveredError:
    return NotCoveredError(f"busylog's wandb doesn't cover {of}{what}. {_WAYS_ROUND.get(what, _OWN_RUN)}")


def refuse_any(options: dict[str, object], of: str) -> None:
    """An option that is switched off asks for nothing."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise not_covered(name, of)


class RestOfARun:
    """Raises for the SDK's other members. A `__getattr__` would cover any, but slows `log` by a tenth."""


def _refuse(name: str, run: object) -> None:
    raise not_covered(name, "Run.")


for _name in (
    "config_static", "display", "finish_artifact", "link_artifact", "link_model", "log_code", "log_model",
    "mark_preempting", "pin_config_keys", "project_url", "restore", "settings", "starting_step", "status",
    "sweep_url", "sync_dir", "to_html", "upsert_artifact", "use_artifact", "use_model", "write_logs",
):  # fmt: skip
    setattr(RestOfARun, _name, property(partial(_refuse, _name)))
