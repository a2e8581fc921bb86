"""What a bus says by itself of a loss, and what a watcher adds to that."""

import math

import numpy as np
import pytest
import torch
from support.device import on_device
from support.scripts import command
from support.waiting import wait_until
from support.watched import Net, loss_of, sgd, tokens, train

import busylog
from busylog import Alert, Bus, EventError, Metrics, Text
from busylog.subscribers import Console, Watch


def of(kind, run_dir):
    return [event for event in busylog.read(run_dir).events() if type(event) is kind]


@pytest.mark.parametrize("subscribers", [lambda: None, lambda: [Console(), Watch()]])
def test_a_much_worse_spike_is_no_repeat(run_dir, subscribers):
    losses = {100: 4, 150: 5, 220: 9000, 230: math.nan, 231: math.nan}
    with Bus(run_dir, subscribers()) as bus:
        for step in range(240):
            bus.emit(Metrics({"loss": losses.get(step, 1), "loss_scale": 2 ** (step // 50)}, step))
    assert [(each.title, each.step) for each in of(Alert, run_dir)] == [
        ("loss has spiked", 100),
        ("loss has spiked", 220),
        ("loss is not finite", 230),
    ]


def test_a_watch_can_turn_the_default_off(run_dir):
    with Bus(run_dir, [Console(), Watch(spike=None)]) as bus:
        for step in range(50):
            bus.emit(Metrics({"loss": 100 if step == 40 else 1}, step))
    assert not of(Alert, run_dir)


def test_a_loss_with_a_heavy_tail_is_not_nagged_about(run_dir):
    with Bus(run_dir) as bus:
        for step, value in enumerate(np.random.default_rng(0).normal(size=20_000) ** 2):
            bus.emit(Metrics({"loss": value}, step))
    assert not of(Alert, run_dir)


@pytest.mark.parametrize("subscribers", [lambda: None, lambda: [Watch()]])
def test_a_spike_tells_of_its_batch_and_of_the_layer_that_moved(run_dir, subscribers):
    model = Net(2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with Bus(run_dir, subscribers()) as bus:
        watcher = bus.watch(model, optimizer, recorder=20)
        for step in range(41):
            model.blocks[1].up.weight.data.mul_(100 if step == 40 else 1)
            (loss := loss_of(model(ids := tokens(step, 0)))).backward()
            bus.emit(Metrics({"loss": loss}, step))
            if step == 40:  # The bus sees the loss long before the step ends.
                wait_until(lambda: bus._live.loop.features and watcher._recorders._held)
            optimizer.step(), optimizer.zero_grad()
            watcher.emit(step, context={"ids": ids[0], "shard": f"part-{step}", "api_key": "hush-hush-hush"})
        wait_until(lambda: of(Alert, run_dir))
    (alert,), (contexts,) = of(Alert, run_dir), of(Text, run_dir)
    assert f"Its context: ids={ids[0].tolist()}, shard='part-40', api_key=" in alert.text
    assert "output_rms/blocks.1.up x100" in alert.text and "blocks.0" not in alert.text.partition("grad_")[0]
    assert "hush" not in alert.text + contexts.data and "\nstep 21: ids=[" in contexts.data
    assert [step for step, _ in busylog.read(run_dir).scalars("output_rms/head")] == [0, *range(21, 41)]
    shown = " ".join(command("why", run_dir).stdout.split())
    assert "part-40" in shown and "nothing was seen" not in shown


def test_a_context_is_bounded_copied_and_needs_no_recorder_and_no_wait(run_dir, device):
    model, ids = Net(0), torch.arange(1000)
    with Bus(run_dir, []) as bus:
        watcher = bus.watch(model, optimizer := sgd(model))
        train(model, optimizer, watcher, range(3))
        with pytest.raises(EventError, match="at most 32"):
            watcher.emit(3, context=dict.fromkeys(range(33)))
        device.paused = True
        watcher.emit(3, context={"ids": ids, "far": on_device(7.0), "files": ["a"] * 300, "model": model})
        ids.zero_()
        bus.emit(Metrics({"loss": math.nan}, 3))
        device.resume()
    (alert,) = of(Alert, run_dir)
    assert "ids=[0, 1, 2," in alert.text and "and 744 more, far=7.0, files=['a'," in alert.text
    assert len(alert.text) < 3500
