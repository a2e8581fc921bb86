import logging
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.device import FAKE_PLACE, FakeDevice

from busylog.delivery import retry
from busylog.devices import finding
from busylog.runtime import endings, surroundings

pytest.register_assert_rewrite("support.watched")
for variable in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[variable]
# Nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and idle threads of torch spin.
torch.set_num_threads(1)
paths = [str(Path(__file__).parent / "support" / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

with suppress(ImportError):  # `make gpu` runs without it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest first, so that no core is left waiting for one at the end."""
    items.sort(key=lambda item: not item.path.name.startswith(("test_benchmarks", "test_on_the_simulator")))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def close_open_buses():
    yield
    for session in list(endings.sessions):
        session.begin_closing("finished", 1)
        session.finish_closing()


@pytest.fixture(autouse=True)
def outside_any_repository(monkeypatch):
    """Else each of thousands of buses would ask git about this checkout."""
    monkeypatch.setattr(surroundings, "_repository", lambda folder: None)


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def warned(caplog):
    """Gives the warnings so far."""
    caplog.set_level(logging.WARNING, "busylog")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "busylog"]


@pytest.fixture
def impatient(monkeypatch):
    """For a subscriber that never recovers, so that `flush` and `close` give up on it sooner."""
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(retry, "BLAME_SECONDS", 0.1)


@pytest.fixture
def patient(monkeypatch):
    """For a subscriber that does recover, however slow this machine is."""
    monkeypatch.setattr(retry, "PATIENCE_SECONDS", 1000)


@pytest.fixture
def in_miniature(monkeypatch):
    """A few events do what a long run does: each has a frame, and marks and indexes come often."""
    for name, value in {
        "runtime.dispatch._FRAME_BYTES": 1,
        "journal.format.STRETCH_BYTES": 300,
        "journal.format._STRETCH_OVER_DECLARATIONS": 1,
        "journal.outline.STRETCH_BYTES": 300,
        "journal.history._BATCH_BYTES": 100,
        "journal.index.WORTH_STORING_BYTES": 500,
        "journal.summary._MOST_CHUNKS": 4,
        "runtime.indexer._WORTH_STORING_AT_CLOSE_BYTES": 1,
        "runtime.indexer._CLOSE_SECONDS": 100,
        "subscribers.view._MARK_SPACING": 1,
    }.items():
        monkeypatch.setattr(f"busylog.{name}", value)


@pytest.fixture
def device(monkeypatch):
    fake = FakeDevice()
    monkeypatch.setitem(finding.known, FAKE_PLACE, fake)
    return fake
