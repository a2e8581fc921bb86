"""A model's watcher, on a GPU or on the simulated one."""

import itertools
import math

import pytest
import torch
from support import simulated_gpu
from support.gpu import never_waits
from support.simulated_gpu import driver
from support.watched import Reference, assert_agree, logged, loss_of, train
from torch import nn

from busylog import Alert, EventError

pytestmark = pytest.mark.cuda
INPUTS = torch.linspace(-1, 1, 24).view(3, 8)


def layers(count=2):
    torch.manual_seed(0)
    return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(8, 8), nn.Tanh())))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def test_it_never_waits_and_its_values_are_right(bus, warned):
    model, inputs = layers(), INPUTS.cuda()
    expected = Reference(model, sgd).trained(steps=range(3), batch=lambda *_: INPUTS)
    watcher = bus.watch(model.cuda(), optimizer := sgd(model), every=1, recorder=2)
    never_waits(lambda step: train(model, optimizer, watcher, [step], batch=lambda *_: inputs))
    assert_agree(logged(bus.recorded.events), expected, range(3), 1e-3)
    assert not warned()


def test_a_captured_graph_is_measured_at_each_replay(bus, warned):
    model, inputs = layers(), INPUTS.cuda()
    expected = Reference(model, sgd).trained(steps=range(7), parts=[0], batch=lambda *_: INPUTS)
    watcher = bus.watch(model.cuda(), optimizer := sgd(model), every=3, recorder=0)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, optimizer, watcher, [0], parts=[0], batch=lambda *_: inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss_of(model(inputs)).backward()
        optimizer.step()
        with pytest.raises(EventError, match="captur"):
            watcher.emit(1)
    for step in range(1, 10):
        if step == 9:
            inputs.fill_(math.nan)
        graph.replay()
        watcher.emit(step)
    rows = logged(bus.recorded.events)
    del rows[9]
    assert_agree(rows, expected, [0, 3, 6], 1e-3)
    assert [alert.title for alert in bus.recorded.of(Alert)] == ["Not finite at step 9: the input of 0"]
    assert not warned()


def launches(work, monkeypatch):
    if simulated_gpu.is_installed():
        found, launch = [], driver.launch
        with monkeypatch.context() as patch:
            patch.setattr(driver, "launch", lambda *given: found.append(given) or launch(*given))
            work()
        return len(found)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def test_launches_for_weights_and_gradients_do_not_grow_with_each_parameter(bus, monkeypatch):
    names = itertools.count()

    def added(count):
        model = layers(count).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        alone = launches(optimizer.step, monkeypatch)
        watcher = bus.watch(model, optimizer, every=1, modules=[], prefix=f"m{next(names)}")
        return launches(lambda: (optimizer.step(), watcher.emit(0)), monkeypatch) - alone

    # One real launch takes some dozens of tensors.
    assert 0 < added(4) <= added(104) <= added(4) + (0 if simulated_gpu.is_installed() else 50)
