"""The options that several commands have."""

from pathlib import Path
from typing import Any

import click

from busylog.tools.comparing import Test


def _tests(context: Any, option: Any, given: tuple[str, ...]) -> list[Test]:
    try:
        return [Test(each) for each in given]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


RUNS: dict[str, Any] = {
    "nargs": -1,
    "required": True,
    "type": click.Path(path_type=Path),
    "metavar": "RUN_OR_ROOT...",
}
WHERE = click.option(
    "--where",
    multiple=True,
    callback=_tests,
    metavar="TEST",
    help="Keep the runs that pass a test, such as optim.lr=0.1, status!=failed, tag=baseline, "
    "run='wide-*' or 'val/loss:min<0.5'.",
)
GROUP_OVER = click.option(
    "--group-over",
    multiple=True,
    metavar="HPARAM",
    help="Average the runs that differ only in this hparam, such as seed.",
)
