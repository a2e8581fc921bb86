"""A script's own word on how its run ended."""

import pytest
from support import scripts

import busylog
from busylog import Bus


def test_a_status_holds_whatever_closes_the_bus_until_it_is_taken_back(tmp_path):
    with pytest.raises(KeyError), Bus(tmp_path / "kept", []) as bus:
        bus.set_status("finished")
        raise KeyError
    with Bus(tmp_path / "taken back", []) as bus:
        bus.set_status("failed")
        bus.set_status(None)
        with pytest.raises(ValueError, match="not 'done'"):
            bus.set_status("done")
    with Bus(tmp_path / "failed", []) as bus:
        bus.set_status("failed")
    statuses = [busylog.read(tmp_path / name).status for name in ("kept", "taken back", "failed")]
    assert statuses == ["finished", "finished", "failed"]


def test_a_signal_that_the_script_swallows_turns_failed_into_interrupted(run_dir):
    source = """
        Bus(run_dir, []).set_status("failed")
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            wait_until(lambda: busylog.runtime.endings.requests_to_stop)
    """
    scripts.run(source, run_dir)
    assert busylog.read(run_dir).status == "interrupted"
