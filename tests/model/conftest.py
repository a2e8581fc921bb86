import pytest

from busylog.testing import RecordingBus


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus
