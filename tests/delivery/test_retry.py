"""The retry policy, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from busylog.delivery.retry import MAX_BATCH, WriteRetries
from busylog.failures import Failure

BAD, OUTAGE = Failure.of(ValueError("bad")), Failure.of(ConnectionError())


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def retries(clock):
    return WriteRetries(lambda: clock.now)


def fail(retries, failure, times=1):
    for _ in range(times):
        retries.write_failed(failure, 0)
        retries.failed(failure)


def test_delays_double_up_to_a_limit_that_is_lower_while_someone_waits(retries):
    delays = []
    for _ in range(2000):
        fail(retries, OUTAGE)
        delays.append(retries.delay(awaited=False))
    assert (delays[:3], delays[-1], retries.delay(awaited=True)) == ([0.02, 0.04, 0.08], 30, 0.25)


def test_waiting_is_hopeless_after_three_seconds_with_no_success(retries, clock):
    fail(retries, OUTAGE)
    clock.now = 2.9
    assert not retries.is_hopeless
    clock.now = 3
    assert retries.is_hopeless
    retries.wrote()
    fail(retries, OUTAGE)
    assert not retries.is_hopeless


def test_an_outage_never_cuts_a_batch_or_suspects_an_event(retries):
    fail(retries, OUTAGE, 100)
    assert (retries.batch, retries.suspects_event) == (MAX_BATCH, False)


def test_a_batch_that_keeps_failing_is_cut_to_one_event_which_is_then_suspected(retries):
    fail(retries, BAD, 3)
    assert (retries.batch, retries.suspects_event) == (1, False)
    fail(retries, BAD, 3)
    assert retries.suspects_event


def test_an_error_that_has_passed_before_gets_more_tries(retries):
    fail(retries, BAD)
    retries.wrote()
    fail(retries, BAD, 11)
    assert retries.batch == MAX_BATCH
