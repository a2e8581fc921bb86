"""The first use of a GPU finds out whether the one-launch copy works."""

import threading

import pytest
import torch
from support.gpu import behind_busy_device, never_waits, simulated_only, syncs_refused
from support.waiting import wait_until

from busylog import EventError, Metrics, Vector
from busylog.devices import cuda, finding, slots
from busylog.devices.self_check import KNOWN_VALUES
from busylog.testing import RecordingBus

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("unused_gpu")]

foreach_copy = torch._foreach_copy_


def one_launch_fault():
    return finding.device_for(torch.device("cuda", 0)).one_launch_fault


def wrong_for_bfloat16(targets, sources):
    foreach_copy(targets, sources[::-1] if sources[0].dtype is torch.bfloat16 else sources)


FAULTS = {
    "does nothing": lambda patch: patch.setattr(torch, "_foreach_copy_", lambda targets, sources: None),
    "is missing": lambda patch: patch.delattr(torch, "_foreach_copy_"),
    "is wrong for one dtype": lambda patch: patch.setattr(torch, "_foreach_copy_", wrong_for_bfloat16),
    "goes through float32": lambda patch: patch.setattr(
        torch, "_foreach_copy_", lambda targets, sources: foreach_copy(targets, [s.float() for s in sources])
    ),
    "gets a copy of the memory": lambda patch: patch.setattr(
        torch, "as_tensor", lambda data, device: torch.empty(1 << 20, dtype=torch.uint8, device=device)
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_copy_gives_one_warning_and_right_values_with_no_wait(fault, monkeypatch, warned):
    given = {str(dtype): torch.ones((), dtype=dtype, device="cuda") for dtype in KNOWN_VALUES}
    FAULTS[fault](monkeypatch)
    with RecordingBus() as bus:
        never_waits(lambda step: bus.emit(Metrics(given, step)))
        assert [event.values for event in bus.recorded.events] == [dict.fromkeys(given, 1)] * 3
    [warning] = warned()
    assert "one-launch copy doesn't work on cuda:0" in warning


def test_a_broken_public_copy_is_warned_of_too(monkeypatch, warned):
    monkeypatch.setattr(slots, "_copy_array", lambda slot, tensor: None)
    with RecordingBus() as bus:
        bus.emit(Metrics({"a": torch.ones((), device="cuda")}))
    [warning] = warned()
    assert "may be wrong or lost" in warning


def test_after_the_first_use_no_common_dtype_waits(warned):
    given = [torch.ones(2, dtype=dtype, device="cuda") for dtype in KNOWN_VALUES]
    with RecordingBus() as bus:
        with syncs_refused(), bus.timer("the first use"):
            pass
        with behind_busy_device():
            for values in given:
                bus.emit(Metrics({"a": values[0]}))
                bus.emit(Vector(["a", "b"], values))
        assert bus.recorded.scalars("a") == [(0, 1)] * 2 * len(given)
    assert (one_launch_fault(), warned()) == (None, [])


def test_the_first_use_may_be_in_any_mode():
    value = torch.ones((), device="cuda")
    with RecordingBus() as bus, torch.inference_mode(), torch.device("meta"):
        torch.vmap(lambda each: bus.emit(Metrics({"a": value})) or each)(torch.ones(2))
        assert (bus.recorded.scalars("a"), one_launch_fault()) == ([(0, 1.0)], None)


def test_it_disturbs_no_random_stream():
    def draw(log):
        torch.manual_seed(0)
        log(torch.ones((), device="cuda"))
        return torch.rand(3, device="cuda").tolist(), torch.rand(3).tolist()

    with RecordingBus() as bus:
        assert draw(lambda value: bus.emit(Metrics({"a": value}))) == draw(lambda value: None)


def test_it_disturbs_no_graph_capture():
    value, other = torch.zeros((), device="cuda").add_(1), torch.ones((), device="cuda")
    with RecordingBus() as bus:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            value.add_(1)
            with pytest.raises(EventError, match="after replay"):
                bus.emit(Metrics({"refused": value}))
            (thread := threading.Thread(target=bus.emit, args=[Metrics({"other": other})])).start()
            thread.join()
        graph.replay()
        bus.emit(Metrics({"replayed": value}))
        assert [event.values for event in bus.recorded.events] == [{"other": 1.0}, {"replayed": 2.0}]
    assert one_launch_fault() is None


@simulated_only
def test_a_device_that_is_stuck_delays_the_first_emit_only_so_long(monkeypatch):
    value = torch.ones((), device="cuda")
    with RecordingBus() as bus:
        bus.emit(Metrics({"loads the kernels": value}))
        finding.known.clear()
        monkeypatch.setattr(cuda, "CHECK_SECONDS", 0.01)
        with behind_busy_device():
            bus.emit(Metrics({"a": value}))
            assert "not finished" in one_launch_fault()
        wait_until(lambda: one_launch_fault() is None)
        assert bus.recorded.scalars("a") == [(0, 1.0)]
