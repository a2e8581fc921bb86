"""Runs `-m module ...` or `script.py ...` with the simulated GPUs."""

import runpy
import sys
from pathlib import Path

from support.simulated_gpu import install

install()
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
