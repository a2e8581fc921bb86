"""What a watcher logs of an eager model."""

import copy
import math
from collections import OrderedDict
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.watched import Net, Reference, assert_agree, logged, loss_of, sgd, tokens, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from busylog import Alert, Bus, BusylogError, EventError, read
from busylog.model import folds


def watched_as_plain(bus, model, make_optimizer=sgd, tolerance=1e-4, **options):
    """Also checks that watching changes no bit of the training."""
    unwatched = Reference(model, make_optimizer, paths=["none"])
    expected = Reference(model, make_optimizer).trained(**options)
    optimizer = make_optimizer(model)
    train(model, optimizer, bus.watch(model, optimizer, every=3), **options)
    assert_agree(logged(bus.recorded.events), expected, [0, 3], tolerance)
    train(unwatched.model, unwatched.optimizer, **options)
    assert all(map(torch.equal, model.parameters(), unwatched.model.parameters()))
    return expected[3]


def floats(step, part):
    return torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(step * 10 + part))


def test_values_cover_all_micro_batches(bus, warned):
    row = watched_as_plain(bus, Net())
    assert len(row) == 21 * 3 + 1 + 14 * 4 and not warned()
    assert row["output_mean/blocks.0.up"] < row["output_mean/blocks.0.act"]  # Though the ReLU is in place.


def test_a_step_of_very_many_calls_takes_bounded_room(bus, monkeypatch):
    monkeypatch.setattr(folds, "_LONGEST_TAPE", 9)
    sizes, read = set(), folds.Folds.read

    def noting_size(self):
        tensors, taped = read(self)
        sizes.add(sum(each.numel() for each in tensors))
        return tensors, taped

    monkeypatch.setattr(folds.Folds, "read", noting_size)
    watched_as_plain(bus, Net(), parts=range(6))
    # Each of the 18 modules is called 6 times. A row has five numbers, and a taped call at most that.
    assert 5 * 2 * 18 < max(sizes) <= 5 * (2 * 18 + 9)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_parameters_of_a_scripted_part_are_measured(bus, warned):
    model = Net()
    model.head = torch.jit.script(model.head)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3))
    assert logged(bus.recorded.events)[3]["update_ratio/head.weight"] > 0
    assert ["of head, and any like it, has no statistics" in each for each in warned()] == [True]


def test_under_autocast(bus):
    watched_as_plain(bus, Net(), context=partial(torch.autocast, "cpu"))


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "wrapper"])
def test_a_recomputed_output_counts_once(bus, how):
    model = Net()
    expected = Reference(model).trained()
    if how == "wrapper":
        model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    else:
        model.call = partial(checkpoint, use_reentrant=how == "reentrant")
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3))
    assert_agree(logged(bus.recorded.events), expected, [0, 3])


def test_selective_checkpointing_gets_none_of_the_watchers_results(bus):
    model, saved = Net(), [torch.ops.aten.sum.default, torch.ops.aten.linalg_vector_norm.default]
    contexts = partial(create_selective_checkpoint_contexts, saved)
    model.call = lambda block, x: checkpoint(
        lambda x: (y := block(x)) / (y.abs().sum() + y.norm()), x, use_reentrant=False, context_fn=contexts
    )
    train(plain := copy.deepcopy(model), sgd(plain))
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=1))
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(x)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.twice, self.tied, self.frozen, self.unused = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.twice.weight
        self.frozen.requires_grad_(False)
        self.total = nn.Parameter(torch.tensor(2.0), requires_grad=False)
        self.lstm, self.sparse = nn.LSTM(8, 8), nn.Embedding(8, 8, sparse=True)
        self.integers = Returns(lambda x: x.argmax(-1))
        self.mixed = Returns(lambda x: {"a": x * 2, "b": [x.sin(), None, "text"], "c": x > 0})
        self.flat, self.nothing = nn.Flatten(), Returns(lambda x: None)

    def forward(self, x):
        x = self.tied(self.twice(self.twice(self.frozen(x)).relu_())) * self.total
        x, (hidden, _) = self.lstm(x + self.sparse(self.integers(x)))
        return self.mixed(self.flat(x)), hidden, self.nothing(x)


def test_odd_outputs_and_parameters(bus):
    row = watched_as_plain(bus, Odd(), lambda model: torch.optim.SGD(model.parameters(), 0.05), batch=floats)
    assert {"weight_norm/frozen.weight", "grad_norm/sparse.weight", "output_rms/mixed"} < row.keys()
    assert not {"grad_norm/frozen.weight", "weight_norm/tied.weight", "output_rms/integers"} & row.keys()


def test_a_lazy_module_is_measured_once_it_has_its_shape(bus):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyLinear(4), nn.Tanh())

    (plain := make())(floats(0, 0))
    expected, model = Reference(plain).trained(batch=floats), make()
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3), batch=floats)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])


def test_a_parameter_called_total_is_kept_apart_from_the_total(bus):
    model = nn.ParameterDict({"total": torch.ones(1), "other": torch.ones(1)})
    watcher = bus.watch(model, modules=[])
    (3 * model["total"] + 4 * model["other"]).backward()
    watcher.emit(0)
    row = logged(bus.recorded.events)[0]
    assert (row["grad_norm/total."], row["grad_norm/total"]) == (3, 5)


def test_patterns_choose_modules_at_any_depth(bus):
    model = Net()
    expected = Reference(model, paths=["blocks.0", "blocks.1", "blocks.2", "head"]).trained()
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3, modules=["blocks.?", "head"]))
    assert_agree(logged(bus.recorded.events), expected, [0, 3])


def test_with_no_optimizer_parameters_are_as_at_emit(bus):
    model = Net()
    watcher = bus.watch(model)
    loss_of(model(tokens(0, 0))).backward()
    sgd(model).step()
    watcher.emit(7)
    row, weight = logged(bus.recorded.events)[7], model.head.weight
    assert row["weight_norm/head.weight"] == pytest.approx(weight.norm().item())
    assert row["grad_norm/head.weight"] == pytest.approx(weight.grad.norm().item())
    assert not any(name.startswith("update_ratio") for name in row)


def test_two_optimizers_and_a_closure(bus):
    model = Net()
    expected = Reference(model).trained(steps=[0], parts=[0])
    first, second = sgd(model.head), sgd(nn.ModuleList([model.embed, model.blocks]))
    watcher = bus.watch(model, [first, second])
    first.step(lambda: loss_of(model(tokens(0, 0))).backward())
    second.step()
    model.zero_grad()
    watcher.emit(0)
    assert_agree(logged(bus.recorded.events), expected, [0])


def test_two_models_and_another_axis(bus, warned):
    for prefix, model in {"actor": Net(1), "critic": Net(1)}.items():
        watcher = bus.watch(model, prefix=prefix)
        model(tokens(0, 0))
        watcher.emit(5, axis="update")
    rows = [(row.axis, row.step, {name.split("/")[0] for name in row.values}) for row in bus.recorded.events]
    assert rows == [("update", 5, {"actor"}), ("update", 5, {"critic"})] and not warned()
    for expected in ("weight_norm", "model2"):
        bus.watch(Net(1)).emit(6)
        assert next(iter(bus.recorded.events[-1].values)).startswith(f"{expected}/")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_large_sums_are_accurate(bus, dtype):
    model = nn.Sequential(nn.Identity())
    model.weight = nn.Parameter(torch.full((4_000_000,), 60_000 / 7, dtype=dtype))
    watcher, value = bus.watch(model), model.weight[0].item()
    model(model.weight * 1).backward(model.weight.detach())
    watcher.emit(0)
    row = logged(bus.recorded.events)[0]
    assert len(row) == 7
    assert row == pytest.approx({name: value * (2000 if "norm" in name else 1) for name in row}, rel=1e-3)


def test_a_large_weights_update_is_sampled_from_every_row_and_column(bus):
    torch.manual_seed(0)
    model = nn.Linear(1024, 1024, bias=False)
    optimizer, before = torch.optim.SGD(model.parameters(), 1), model.weight.detach().clone()
    watcher = bus.watch(model, optimizer, modules=[])
    model.weight.grad = torch.randn(1024, 1024) * (torch.arange(1024) % 2)
    optimizer.step()
    watcher.emit(0)
    exact = ((model.weight - before).norm() / before.norm()).item()
    assert logged(bus.recorded.events)[0]["update_ratio/weight"] == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize("validating", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_validation_between_steps_does_not_count(bus, validating):
    model = Net()
    expected, optimizer = Reference(model).trained(), sgd(model)
    watcher = bus.watch(model, optimizer, every=1)
    for step in range(4):
        train(model, optimizer, watcher, [step])
        with validating():
            model.train((step % 2 and validating is not torch.enable_grad) or False)(tokens(99, 0))
        model.train()
    assert_agree(logged(bus.recorded.events), expected, range(4))


def test_a_model_that_trains_in_eval_mode_is_measured(bus):
    watched_as_plain(bus, Net().eval())


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_s_overflow_is_no_alert_and_its_scale_is_taken_out(bus, fused):
    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.05, fused=fused)

    model, scaler = Net(), torch.GradScaler("cpu", 2.0**20)
    expected = Reference(model, make_optimizer).trained(steps=[0, 2, 3], parts=[0])
    watcher = bus.watch(model, optimizer := make_optimizer(model), every=1, recorder=5)
    for step in range(4):
        scaler.scale(loss_of(model(tokens(step, 0))) * (1e35 if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        watcher.emit(step)
    rows = logged(bus.recorded.events)
    skipped = rows.pop(1)
    assert_agree(rows, expected, [0, 2, 3])
    assert {name.split("/")[0] for name in skipped} == {
        "weight_norm",
        "output_mean",
        "output_rms",
        "output_max",
    }
    assert all(map(math.isfinite, skipped.values())) and not bus.recorded.of(Alert)


def test_a_scaler_that_skips_for_ever_is_an_alert(bus):
    model, scaler = Net(1), torch.GradScaler("cpu")
    watcher = bus.watch(model, optimizer := sgd(model), recorder=5)
    for step in range(40):
        scaler.scale((model(tokens(step, 0)) * 0).sqrt().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        watcher.emit(step)
    (alert,) = bus.recorded.of(Alert)
    assert alert.step == 29 and "skipped 30 steps" in alert.text


def test_a_step_with_no_output_is_not_passed_over_in_silence(bus, warned):
    bus.watch(Net()).emit(0)
    bus.flush()
    assert "saw no module's output" in warned()[0]


def test_nor_is_an_optimizer_that_never_steps(bus, warned):
    model = Net(1)
    train(model, sgd(model), bus.watch(model, sgd(model), every=1))
    bus.flush()
    assert ["no step of its optimizer" in each for each in warned()] == [True]


def test_a_child_called_model_is_kept_apart_from_the_whole(bus):
    model = nn.Sequential(OrderedDict(model=nn.Identity(), act=nn.ReLU()))
    watcher = bus.watch(model, modules="*")
    model(-torch.ones(1))
    watcher.emit(0)
    row = logged(bus.recorded.events)[0]
    assert (row["output_mean/model"], row["output_mean/(model)"]) == (-1, 0)


def test_a_name_may_be_any_text(bus):
    model = nn.Sequential(OrderedDict({"a/b [0]*\n": nn.Linear(8, 8)}))
    watcher = bus.watch(model, modules="a/b [0]*\n")
    model(floats(0, 0))
    watcher.emit(0)
    assert "output_rms/a/b [0]*\n" in logged(bus.recorded.events)[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {}}, "takes a torch.nn.Module, not dict"),
        ({"optimizer": 100}, "takes a torch optimizer or a list of them, not int"),
        ({"every": 0}, "every must be a whole number from 1 up"),
        ({"recorder": True}, "recorder must be a number of steps"),
        ({"recorder": 10**6}, "up to 10,000"),
        ({"modules": "block.*"}, r"no module matches 'block\.\*'. The paths begin model, embed"),
        ({"modules": nn.Linear}, "modules must be patterns"),
    ],
)
def test_a_mistake_raises_and_hooks_nothing(bus, options, message):
    model = Net()
    with pytest.raises(EventError, match=message):
        bus.watch(**{"model": model} | options)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_model_with_flattened_parameters_is_refused(bus):
    with pytest.raises(BusylogError, match="use fully_shard"):
        bus.watch(nn.Sequential(OrderedDict(_fsdp_wrapped_module=Net())))


def test_a_disabled_bus_hooks_nothing():
    model = Net()
    train(model, optimizer := sgd(model), Bus(None, enabled=False).watch(model, optimizer))
    assert not any(module._forward_hooks for module in model.modules())


def test_no_hook_is_left_between_measured_steps(bus):
    model, hooked = Net(1), []
    watcher = bus.watch(model, optimizer := sgd(model), every=3)
    for step in range(5):
        hooked.append(any(each._forward_hooks or each._forward_pre_hooks for each in model.modules()))
        train(model, optimizer, watcher, [step])
    assert hooked == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (range(22), range(22, 45), [0, 10, 20, 30, 40]),
        (range(20), range(20, 35), [0, 10, 20, 30]),
        (range(0, 88, 4), range(88, 170, 4), [0, 40, 80, 120, 160]),
        ([], [step**2 for step in range(25)], [0, 100, 400]),
    ],
)
def test_a_resume_keeps_to_the_steps_of_an_unbroken_run(run_dir, before, after, expected):
    for steps in filter(None, (before, after)):
        with Bus(run_dir, []) as bus:
            model = Net(0)
            train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=10), steps)
    assert [step for step, _ in read(run_dir).scalars("output_rms/head")] == expected


@pytest.mark.parametrize("is_scaled", [False, True])
def test_two_optimizers_of_which_one_is_mostly_idle(bus, is_scaled):
    model, scaler = Net(0), torch.GradScaler("cpu", enabled=is_scaled)
    often, seldom = sgd(model.head), sgd(model.embed)
    watcher, norms = bus.watch(model, [often, seldom], every=1), []
    for step in range(7):
        model.zero_grad()
        scaler.scale(loss_of(model(tokens(step, 0)))).backward()
        for optimizer in (often, seldom) if step % 5 == 0 else (often,):
            scaler.step(optimizer)
        scaler.update()
        norms.append(model.head.weight.grad.norm().item())
        watcher.emit(step)
    rows = logged(bus.recorded.events).values()
    assert [row["grad_norm/head.weight"] for row in rows] == pytest.approx(norms)
    assert all(row["output_grad_rms/head"] < 1 for row in rows)
    assert ["grad_norm/embed.weight" in row for row in rows] == [step % 5 == 0 for step in range(7)]


class Fused(torch.autograd.Function):
    """As kernels for norms do, it returns a view, and overwrites the gradient behind autograd's back."""

    @staticmethod
    def forward(context, x):
        return (2 * x.reshape(-1, 8)).view(x.shape)

    @staticmethod
    def backward(context, gradient):
        gradient.data.mul_(2)
        return gradient


def test_a_fused_layer_has_its_gradient(bus, warned):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Returns(Fused.apply), nn.Linear(8, 8))
    assert "output_grad_rms/1" in watched_as_plain(bus, model, batch=floats) and not warned()


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (Returns(lambda x: SimpleNamespace(x=x)), "it is a SimpleNamespace"),
        (Returns(lambda x: x.to(torch.float8_e4m3fn)), "it is float8"),
        (nn.Sequential(nn.Flatten(), nn.ReLU(inplace=True)), "has no output_grad_rms"),
    ],
)
def test_a_statistic_that_cannot_be_taken_is_reported_once(bus, warned, last, reason):
    watcher = bus.watch(model := nn.Sequential(nn.Linear(8, 8), last), every=1)
    for step in range(3):
        output = model(floats(step, 0))
        getattr(output, "x", output).float().sum().backward()
        watcher.emit(step)
    bus.flush()
    assert [reason in each and "output of 1" in each for each in warned()] == [True]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

    def step(self, closure=None):
        return self.inner.step(closure)


def test_an_optimizer_that_skips_its_base_class_s_init(bus):
    watched_as_plain(bus, Net(), lambda model: Wrapper(sgd(model)))
    bus.watch(model := Net(), optimizer := Wrapper(sgd(model))).remove()
    assert "step" not in vars(optimizer)


def test_a_watch_that_fails_leaves_no_hook(bus):
    optimizer = sgd(model := Net())
    optimizer.register_step_pre_hook = None
    with pytest.raises(TypeError):
        bus.watch(model, optimizer)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
