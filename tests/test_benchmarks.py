"""The benchmarks run. Their figures are never judged here."""

import kills


def test_a_few_kills_lose_and_double_nothing():
    tally = kills.run(kills=10, seed=1)
    assert (tally.kills, tally.syncs >= 1) == (10, True)
