"""The retry policy, on a clock that the test moves."""

import io
from types import SimpleNamespace
from urllib.error import HTTPError

import aiohttp
import httpx
import pytest
import requests

from busylog._base.failures import Failure
from busylog.delivery.retry import MAX_BATCH, WriteRetries

BAD, OUTAGE = Failure.of(ValueError("bad")), Failure.of(ConnectionError())


@pytest.fixture
def clock():
    return SimpleNamespace(now=0.0)


@pytest.fixture
def retries(clock):
    return WriteRetries(lambda: clock.now)


def fail(retries, failure, times=1, position=0):
    """Returns how many later events the last failure calls for trying."""
    for _ in range(times):
        probes = retries.write_failed(failure, position)
        retries.failed(failure)
    return probes


def answer(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return Failure.of(HTTPError("", status, "", headers, io.BytesIO()))


def test_delays_double_up_to_a_limit_that_is_lower_while_someone_waits(retries):
    delays = []
    for _ in range(2000):
        fail(retries, OUTAGE)
        delays.append(retries.delay(awaited=False))
    assert (delays[:3], delays[-1], retries.delay(awaited=True)) == ([0.02, 0.04, 0.08], 30, 0.25)


@pytest.mark.parametrize(("failure", "seconds"), [(OUTAGE, 3), (BAD, 8)])
def test_waiting_is_hopeless_after_a_while_with_no_success(retries, clock, failure, seconds):
    fail(retries, failure)
    clock.now = seconds - 0.1
    assert not retries.is_hopeless
    clock.now = seconds
    assert retries.is_hopeless
    retries.wrote(0)
    fail(retries, failure)
    assert not retries.is_hopeless


@pytest.mark.parametrize(
    ("headers", "delay", "is_hopeless"),
    [
        ({"Retry_After": "5"}, 5, False),
        ({"Retry_After": "Thu, 01 Jan 1970 00:00:09 GMT", "Date": "Thu, 01 Jan 1970 00:00:02 GMT"}, 7, False),
        ({"Retry_After": "1e9"}, 3600, True),
        ({"Retry_After": "soon"}, 0.02, False),
        ({"Retry_After": "nan"}, 0.02, False),
    ],
)
def test_retry_after_holds_even_while_someone_waits(retries, headers, delay, is_hopeless):
    fail(retries, answer(429, **headers))
    assert (retries.delay(awaited=True), retries.is_hopeless) == (delay, is_hopeless)


def test_the_answer_is_found_in_each_clients_error_behind_another():
    headers = {"Retry-After": "2"}
    (response := requests.Response()).status_code, response.headers = 503, headers
    for cause in (
        requests.HTTPError(response=response),
        httpx.HTTPStatusError("", request=None, response=httpx.Response(503, headers=headers)),
        aiohttp.ClientResponseError(None, (), status=503, headers=headers),
    ):
        (error := RuntimeError()).__cause__ = cause
        assert (Failure.of(error).is_outage, Failure.of(error).retry_after) == (True, 2)


@pytest.mark.parametrize("failure", [OUTAGE, answer(429), answer(500), answer(401)], ids=range(4))
def test_a_bad_hour_never_cuts_a_batch_or_suspects_an_event(retries, clock, failure):
    for clock.now in range(3600):
        assert fail(retries, failure) == 0
    assert (retries.batch, retries.strikes) == (MAX_BATCH, {})


def test_an_event_is_suspected_after_ten_tries_and_five_seconds(retries, clock):
    assert (fail(retries, BAD, 100), retries.batch) == (0, 1)
    retries.succeeded()
    fail(retries, BAD)
    clock.now = 5
    assert fail(retries, BAD, 8) == 0
    assert [fail(retries, BAD) for _ in range(11)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 0, 0]


def test_an_error_that_has_gone_away_by_itself_is_never_blamed(retries, clock):
    fail(retries, Failure.of(RuntimeError("request 17 failed")))
    retries.wrote(0)
    for clock.now in range(100):
        assert fail(retries, Failure.of(RuntimeError("request 912 failed")), position=1) == 0
    assert retries.batch == MAX_BATCH


def test_a_refusal_strikes_out_the_event_once_it_is_alone(retries):
    fail(retries, answer(400))
    assert (retries.batch, retries.strikes[0]) == (1, 0)
    fail(retries, answer(400))
    assert retries.strikes[0] == 3
