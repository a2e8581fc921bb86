import math
from functools import partial

import pytest
import torch
from support.watched import Net, Reference, assert_agree, logged, loss_of, sgd, tokens, train
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from busylog import Alert

pytestmark = pytest.mark.filterwarnings(
    "ignore:The .grad attribute"
)  # The compiler hides it, unless it raises.
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
IS_OLD = torch.__version__ < "2.13"
SAME_SIZE = {"parts": (0, 2)}


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "how",
    [
        "whole",
        "checkpointed blocks",
        *(pytest.param(how, marks=pytest.mark.slow) for how in ("blocks", "selective", "autocast")),
    ],
)
@pytest.mark.slow
def test_values_are_right_with_one_more_graph(bus, warned, how, backend):
    if IS_OLD and "blocks" in how and backend != "inductor":
        pytest.skip("older torch needs inductor for several graphs")
    model, counter = Net(2), CompileCounterWithBackend(backend)
    options = SAME_SIZE | ({"context": partial(torch.autocast, "cpu")} if how == "autocast" else {})
    expected = Reference(model).trained(**options)
    if "checkpointed" in how:
        model.call = partial(checkpoint, use_reentrant=False)
    if how == "selective":
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        model.call = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    if "blocks" in how:
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, fullgraph=True, backend=counter)
    else:
        model = torch.compile(model, fullgraph=True, backend=counter)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3), **options)
    assert_agree(logged(bus.recorded.events), expected, [0, 3], 0.1 if how == "autocast" else 1e-4)
    assert (counter.frame_count, warned()) == (2, [])


def test_a_model_is_watched_after_it_has_run_compiled_and_is_then_left_alone(bus):
    model, counter = Net(1), CompileCounterWithBackend("aot_eager")
    expected, optimizer = Reference(model).trained(**SAME_SIZE), sgd(model)
    model.compile(fullgraph=True, backend=counter)
    train(model, optimizer, steps=[0], **SAME_SIZE)
    watcher = bus.watch(model, optimizer, every=1)
    for step in (1, 2):
        train(model, optimizer, watcher, [step], **SAME_SIZE)
        with torch.no_grad():
            model(tokens(99, 0))
    watcher.remove()
    train(model, optimizer, watcher, [3], **SAME_SIZE)
    assert_agree(logged(bus.recorded.events), expected, [1, 2])


@pytest.mark.skipif(IS_OLD, reason="older torch needs inductor for several graphs")
def test_hooks_get_no_graphs_of_their_own_after_a_break(bus):
    model, counter = Net(), CompileCounterWithBackend("aot_eager")
    paths = ["embed", "head", "blocks.0", "blocks.1", "blocks.2"]
    expected = Reference(model, paths=paths).trained(**SAME_SIZE)
    model.call = lambda block, x: torch._dynamo.graph_break() or block(x)
    model.compile(backend=counter)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3, modules=paths), **SAME_SIZE)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])
    assert counter.graphs and all("weight" in graph.code for graph in counter.graphs)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.skip, self.act = nn.Linear(4, 4), nn.Identity(), nn.ReLU(inplace=True)
        self.expert, self.idle = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        alias = self.skip(hidden := self.first(x))
        self.act(hidden)
        return alias.sum() + self.expert(hidden[x[:, 0] > 0]).sum() + self.idle(hidden[x[:, 0] > 9]).sum()


@pytest.mark.parametrize("backend", BACKENDS)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_aliases_and_sizes_that_depend_on_the_data(bus, backend):
    model, x = Awkward(), torch.linspace(-1, 1, 24).view(6, 4)
    outputs = []
    for step, each in enumerate([model, torch.compile(model, fullgraph=True, backend=backend)]):
        model.zero_grad()
        watcher = bus.watch(model)
        outputs.append(each(x))
        outputs[-1].backward()
        watcher.emit(step)
        watcher.remove()
    rows = logged(bus.recorded.events)
    assert outputs[1].item() == pytest.approx(outputs[0].item())
    assert rows[1] == pytest.approx(rows[0], rel=1e-5) and "output_grad_rms/skip" in rows[1]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it can't tell an export")
def test_exported_and_vmapped_code_is_not_measured(bus):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.ones(3, 4)
    nodes = len(torch.export.export(model, (x,)).graph.nodes)
    bus.watch(model)
    assert len(torch.export.export(model, (x,)).graph.nodes) == nodes
    assert torch.allclose(torch.compile(torch.vmap(model), fullgraph=True, backend="aot_eager")(x), model(x))


def test_a_compiled_optimizer_step(bus):
    model = torch.nn.Sequential(torch.nn.Embedding(11, 4))
    expected = Reference(model).trained(parts=[0])
    watcher = bus.watch(model, optimizer := sgd(model), every=3)

    @torch.compile(backend="aot_eager")
    def finish(step):
        optimizer.step()
        watcher.emit(step)

    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(tokens(step, 0))).backward()
        finish(step)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_first_bad_output_is_found_among_compiled_and_eager_parts(bus, backend):
    model = Net(2)
    for block in model.blocks:
        block.compile(fullgraph=True, backend=backend)
    watcher = bus.watch(model, recorder=2)
    spoiled = ["embed", "blocks.0.norm", "blocks.1.down", "head"]
    for step in range(11 * len(spoiled)):
        weight, is_bad = model.get_submodule(spoiled[step // 11]).weight.data, step % 11 == 0
        before = weight.clone()
        model(tokens(step, 0))
        weight.mul_(math.nan if is_bad else 1)
        model(tokens(step, 0))
        weight.copy_(before)
        watcher.emit(step)
    alerts = bus.recorded.of(Alert)
    assert [alert.title.split()[-1] for alert in alerts] == spoiled
    assert all("Its input was finite" in alert.text for alert in alerts[1:])


def test_a_model_that_is_compiled_between_measured_steps_is_still_measured(bus):
    model = Net(1)
    expected, optimizer = Reference(model).trained(**SAME_SIZE), sgd(model)
    train(model, optimizer, watcher := bus.watch(model, optimizer, every=3), [0], **SAME_SIZE)
    train(torch.compile(model, backend="aot_eager"), optimizer, watcher, range(1, 4), **SAME_SIZE)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])
