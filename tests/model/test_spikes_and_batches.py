"""What a bus says by itself of a loss, and what a watcher adds to that."""

import math
import re

import numpy as np
import pytest
import torch
from support import jobs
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
    assert (
        re.search(r"before it: output_rms/blocks.1.up x(9\d|1\d0),", alert.text)
        and "blocks.0" not in alert.text.partition("grad_")[0]
    )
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


@pytest.mark.parametrize(
    ("name", "values", "step"),
    [
        ("Loss/train", [1, math.nan], 1),
        ("multiscale_loss", [1] * 10 + [9000], 10),
        ("loss", [1, 1e4] + [1] * 498 + [1000], 500),
        ("loss", [2] * 100 + [2 + 0.45 * at for at in range(1, 21)], 101),
    ],
)
def test_a_spike_is_seen_early_after_a_blip_and_as_a_climb(run_dir, name, values, step):
    with Bus(run_dir, [Console()]) as bus:
        for at, value in enumerate(values):
            bus.emit(Metrics({name: value}, at))
    assert of(Alert, run_dir)[0].step == step


def test_a_nan_after_a_rewind_is_no_repeat(run_dir):
    with Bus(run_dir, [Console()]) as bus:
        bus.emit(Metrics({"loss": math.nan}, 49))
        bus.rewind(30)
        bus.emit(Metrics({"loss": math.nan}, 70))
    assert [each.step for each in of(Alert, run_dir)] == [49, 70]


JOB = """
    rank, world = join()
    with Bus(run_dir, [], strict=True) as bus:
        watcher = bus.watch(model := torch.nn.Identity(), recorder=5)
        for step in range(31):
            loss = model(torch.tensor(100.0 if (rank, step) == (1, 30) else 1.0))
            bus.emit(Metrics({"loss": loss}, step, reduce="mean"))
            watcher.emit(step, context={"ids": torch.arange(4000).view(2, -1) + rank})
    dist.destroy_process_group()
"""


def test_a_spike_has_the_start_of_each_sample_of_each_rank(run_dir):
    jobs.run_job(JOB, run_dir)
    (alert,) = of(Alert, run_dir)
    assert re.search(
        r"Rank 0's context: ids=\[\[0, 1, .*\[2000, .*Rank 1's context: ids=\[\[1, 2, ", alert.text
    )
