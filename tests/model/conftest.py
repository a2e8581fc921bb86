import pytest

pytest.register_assert_rewrite("support.watched")

from busylog.testing import RecordingBus  # noqa: E402


@pytest.fixture
def bus():
    with RecordingBus() as bus:
        yield bus
