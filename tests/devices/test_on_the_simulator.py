"""The tests marked `cuda`, on a simulated GPU. That patches torch, so it needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripts import ENVIRONMENT


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_cuda_tests_pass_and_none_is_skipped():
    tests = ["-m", "pytest", "-m", "cuda", "tests/devices", "tests/cli/test_doctor.py"]
    result = subprocess.run(
        [sys.executable, "-m", "support.simulated_gpu", *tests],
        cwd=Path(__file__).parents[2],
        env=os.environ | ENVIRONMENT | {"PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert re.search(r"= \d+ passed, \d+ deselected in", result.stdout), result.stdout + result.stderr
