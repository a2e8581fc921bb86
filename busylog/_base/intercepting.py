"""Whether what a script gives to other loggers goes through busylog. Children learn it from variables."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from busylog._base.startup.sitecustomize import FOLDER, VARIABLE


class Terms(NamedTuple):
    is_local: bool
    home: Path
    """Where it was asked for. `runs` lies there, wherever the script has gone since."""


def variables(*, is_local: bool) -> dict[str, str]:
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", FOLDER)]
    return {VARIABLE: json.dumps([is_local, os.getcwd()]), "PYTHONPATH": os.pathsep.join([FOLDER, *paths])}


def terms() -> Terms | None:
    if not (given := os.environ.get(VARIABLE)):
        return None
    is_local, home = json.loads(given)
    return Terms(is_local, Path(home if os.path.isdir(home) else os.getcwd()))
