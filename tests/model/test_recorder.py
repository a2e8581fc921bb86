"""The flight recorder, and where a watcher's values go."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.backends import LOADERS, board_scalars, csv_rows, wandb_run
from support.waiting import wait_until
from support.watched import Net, Reference, assert_agree, logged, loss_of, sgd, tokens, train
from torch import nn

import busylog
from busylog import Alert, Bus, Metrics
from busylog.model import recorder
from busylog.subscribers import Console, Csv, TensorBoard, WandB, Watch

NAME = "output_rms/head"


def spoil(module, value=math.nan):
    return module.register_forward_hook(lambda _, __, output: output * value, prepend=True)


def steps_of(points):
    return [step for step, _ in points]


def test_the_first_nan_logs_the_last_steps_and_one_alert(bus):
    model = Net()
    expected = Reference(model).trained(steps=range(12))
    watcher = bus.watch(model, optimizer := sgd(model), every=5, recorder=4)
    train(model, optimizer, watcher, range(12))
    spoil(model.blocks[1].act, math.inf)
    train(model, optimizer, watcher, range(12, 40))
    rows, (alert,) = logged(bus.recorded.events), bus.recorded.of(Alert)
    assert list(rows) == [0, 5, 9, 10, 11, 12, 15, 20, 25, 30, 35]
    for step in (9, 11):  # The recorder keeps only norms.
        expected[step] = {
            name: each for name, each in expected[step].items() if re.search("(norm|rms)/", name)
        }
    assert_agree({step: rows[step] for step in (9, 10, 11)}, expected, [9, 10, 11])
    assert (alert.title, alert.level) == ("Not finite at step 12: the output of blocks.1.act", "error")
    assert (alert.axis, alert.step) == ("step", 12)
    rms = rows[12]["output_rms/blocks.1.up"]
    assert alert.text.startswith(
        f"It holds NaN. Its input was finite, with a root mean square of {rms:.3g}. "
    )
    assert alert.text.endswith("The steps that led up to it have been logged.")


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


def in_backward(model, optimizer):
    model.blocks[0].down.register_forward_hook(lambda _, __, output: Root()(output))


def in_a_gradient(model, optimizer):
    model.blocks[2].up.bias.register_hook(lambda gradient: gradient / 0)


def in_the_step(model, optimizer):
    optimizer.state[model.head.bias]["momentum_buffer"].fill_(math.inf)


def between_steps(model, optimizer):
    model.head.bias.data.fill_(math.nan)


def in_a_later_micro_batch(model, optimizer):
    """The head goes bad in the first, and the embedding only in the second."""
    factors = iter([1, math.nan])
    model.embed.register_forward_hook(lambda _, __, output: output * next(factors), prepend=True)
    spoil(model.head)


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (in_backward, "the backward pass of blocks.0"),
        (in_a_gradient, "the gradient of blocks.2.up.bias"),
        (in_the_step, "the weight head.bias, after the step"),
        (between_steps, "the weight head.bias, before the forward pass"),
        (in_a_later_micro_batch, "the output of head"),
    ],
)
def test_the_alert_names_the_first_place_in_the_order_of_execution(bus, fault, place):
    model = Net()
    watcher = bus.watch(model, optimizer := sgd(model), recorder=3)
    train(model, optimizer, watcher, range(2))
    fault(model, optimizer)
    train(model, optimizer, watcher, [2])
    assert [alert.title for alert in bus.recorded.of(Alert)] == [f"Not finite at step 2: {place}"]


def test_with_no_recorder_a_measured_step_still_alerts(bus):
    model = Net(1)
    spoil(model.embed)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=2, modules="embed"))
    (alert,) = bus.recorded.of(Alert)
    assert alert.step == 0 and "watch(recorder=50)" in alert.text


def test_masks_are_no_alert_and_hide_none(bus):
    model = Net(1)
    model.mask = nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    model.masked = nn.Identity()
    model.call = lambda block, x: [model.masked(torch.full((4,), torch.finfo().min)), block(x)][1]
    train(model, optimizer := sgd(model), watcher := bus.watch(model, optimizer, recorder=2))
    spoil(model.head)
    train(model, optimizer, watcher, [4])
    assert [alert.title for alert in bus.recorded.of(Alert)] == ["Not finite at step 4: the output of head"]


def test_a_step_that_the_loop_skips_for_its_gradients_is_an_alert(bus):
    model = Net(1)
    train(model, optimizer := sgd(model), watcher := bus.watch(model, optimizer, recorder=2))
    (loss_of(model(tokens(4, 0))) * math.nan).backward()
    optimizer.zero_grad()
    watcher.emit(4)
    (alert,) = bus.recorded.of(Alert)
    assert alert.title.endswith("the gradient of head's output") and "look at the loss" in alert.text


def test_a_bad_input_in_a_later_micro_batch_blames_no_other_layer(bus):
    watcher = bus.watch(model := nn.Sequential(nn.Linear(1, 1), nn.Tanh()))
    model(torch.ones(1)), model(torch.ones(1) * math.nan)
    watcher.emit(0)
    (alert,) = bus.recorded.of(Alert)
    assert alert.title.endswith("the input of 0") and "look at the data" in alert.text


def test_a_model_that_recovers_can_alert_again(bus):
    model = Net(1)
    watcher = bus.watch(model, recorder=2)
    for step in range(20):
        with spoil(model.head, math.nan if step in (2, 4, 18) else 1):
            model(tokens(step, 0))
        watcher.emit(step)
    assert [alert.step for alert in bus.recorded.of(Alert)] == [2, 18]


def test_curves_stay_in_order_in_every_backend_and_out_of_the_console_and_csv(run_dir, capsys):
    asked = Csv("asked.csv")
    subscribers = [TensorBoard(), WandB(), Csv(), Console(every=0), Watch()]
    with Bus(run_dir, subscribers, strict=True) as bus:
        bus.subscribe(asked, only=["grad_norm/total"])
        model = Net(1)
        watcher = bus.watch(model, optimizer := sgd(model), every=10, recorder=15)
        for step in range(45):
            train(model, optimizer, watcher, [step])
            bus.emit(Metrics({"loss": 100 if step == 33 else 1}, step))
    expected = [0, 10, *range(19, 34), 40]
    assert steps_of(busylog.read(run_dir).scalars(NAME)) == expected
    assert all(steps_of(board_scalars(run_dir, loader)[NAME]) == expected for loader in LOADERS)
    assert steps_of(wandb_run(run_dir).scalars(NAME)) == expected
    assert csv_rows(run_dir / "metrics.csv")[0] == ["step", "loss"]
    assert [row[0] for row in csv_rows(run_dir / "asked.csv")] == ["step", *map(str, expected)]
    shown = "".join(capsys.readouterr()) + (run_dir / "log.txt").read_text()
    assert "loss has spiked" in shown and "weight_norm" not in shown


def test_steps_behind_one_that_a_flush_has_logged_get_curves_of_their_own(bus):
    model = Net(1)
    watcher = bus.watch(model, optimizer := sgd(model), every=5, recorder=5)
    train(model, optimizer, watcher, range(7))
    assert steps_of(bus.recorded.scalars(NAME)) == [0, 5]
    spoil(model.head)
    train(model, optimizer, watcher, [7])
    assert steps_of(bus.recorded.scalars(NAME)) == [0, 5, 6, 7]
    assert steps_of(bus.recorded.scalars(f"recorder/{NAME}")) == [3, 4]
    assert "Those up to 4 are under recorder/" in bus.recorded.of(Alert)[0].text


def test_a_scripts_own_alert_asks_for_the_steps_up_to_its_own(bus):
    model = Net(1)
    watcher = bus.watch(model, optimizer := sgd(model), recorder=2)
    train(model, optimizer, watcher, range(6))
    bus.emit(Alert("about no step"))
    bus.emit(Alert("about a step to come", step=10**9))
    train(model, optimizer, watcher, range(6, 12))
    assert steps_of(bus.recorded.scalars(NAME)) == [0, 4, 5, 6, 7]
    bus.emit(Alert("about the present", step=1, axis="epoch"))
    assert steps_of(bus.recorded.scalars(NAME))[5:] == [10, 11]


def test_a_due_step_comes_out_by_itself_and_the_ring_is_bounded(bus, monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_SPARE_STEPS", 3)
    model = Net(1)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=5, recorder=2), range(20))
    wait_until(lambda: bus.stats().emitted == 3)
    bus.emit(Alert("too late for the steps before 15", step=13))
    assert steps_of(bus.recorded.scalars(NAME)) == [0, 5, 10, 15]


def test_going_back_to_a_checkpoint_forgets_the_steps_after_it(run_dir):
    with Bus(run_dir, [TensorBoard()], strict=True) as bus:
        model = Net(1)
        watcher = bus.watch(model, optimizer := sgd(model), every=4, recorder=6)
        train(model, optimizer, watcher, range(6))
        saved = bus.state_dict()
        train(model, optimizer, watcher, range(6, 10))
        bus.load_state_dict(saved)
        train(model, optimizer, watcher, [6])
        spoil(model.head)
        train(model, optimizer, watcher, [7])
    found = board_scalars(run_dir)
    assert sorted(steps_of(found[NAME] + found.get(f"recorder/{NAME}", []))) == [0, 2, 3, 4, 5, 6, 7]
    assert steps_of(found[NAME]) == sorted(steps_of(found[NAME]))
    assert math.isnan(found[NAME][-1][1])


def test_a_loop_that_raises_at_a_nan_before_it_emits_still_gets_the_alert(run_dir):
    model = Net(1)
    with pytest.raises(FloatingPointError), Bus(run_dir, []) as bus:
        train(model, optimizer := sgd(model), bus.watch(model, optimizer, recorder=3), range(5))
        spoil(model.blocks[0].up)
        if not torch.isfinite(loss_of(model(tokens(5, 0)))):
            raise FloatingPointError
    run = busylog.read(run_dir)
    titles = [event.title for event in run.events() if type(event) is Alert]
    assert titles == ["Not finite at step 5: the output of blocks.0.up"]
    assert steps_of(run.scalars(NAME)) == [0, 3, 4, 5]


def test_so_does_one_that_stops_at_a_gradient(bus):
    model = Net(1)
    train(model, optimizer := sgd(model), watcher := bus.watch(model, optimizer, recorder=3), range(2))
    model.head.bias.register_hook(lambda gradient: gradient / 0)
    loss_of(model(tokens(2, 0))).backward()
    watcher.remove()
    assert [alert.title for alert in bus.recorded.of(Alert)] == [
        "Not finite at step 2: the gradient of head.bias"
    ]


@pytest.mark.slow
def test_the_example_explains_its_nan(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "first_nan.py"
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "busylog:" in result.stderr) == (0, False), result.stderr
    found = re.search(
        r"Not finite at step (\d+): inside blocks\.\d\. .* the input of (\S+)\. Its context: starts=\[\d",
        result.stdout + result.stderr,
    )
    sizes = dict(board_scalars(tmp_path / "runs" / "first_nan")[f"output_rms/{found[2]}"])
    step = int(found[1])
    assert sizes[step] == math.inf and all(sizes[at] <= 65504 for at in range(step - 49, step))
