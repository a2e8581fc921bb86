import math
from functools import partial

import pytest
import torch
from support.watched import Net, Reference, assert_agree, logged, loss_of, sgd, tokens, train
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from busylog import Alert

pytestmark = pytest.mark.filterwarnings(
    "ignore:The .grad attribute"
)  # The compiler hides it, unless it raises.
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
SAME_SIZE = {"parts": (0, 2)}


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["whole", "blocks", "checkpointed", "checkpointed blocks", "autocast"])
def test_values_are_right_with_one_more_graph(bus, warned, how, backend):
    model, counter = Net(2), CompileCounterWithBackend(backend)
    options = SAME_SIZE | ({"context": partial(torch.autocast, "cpu")} if how == "autocast" else {})
    expected = Reference(model).trained(**options)
    if "checkpointed" in how:
        model.call = partial(checkpoint, use_reentrant=False)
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


def test_hooks_get_no_graphs_of_their_own_after_a_break(bus):
    model, counter = Net(), CompileCounterWithBackend("aot_eager")
    paths = ["embed", "head", "blocks.0", "blocks.1", "blocks.2"]
    expected = Reference(model, paths=paths).trained(**SAME_SIZE)
    model.call = lambda block, x: torch._dynamo.graph_break() or block(x)
    model.compile(backend=counter)
    train(model, optimizer := sgd(model), bus.watch(model, optimizer, every=3, modules=paths), **SAME_SIZE)
    assert_agree(logged(bus.recorded.events), expected, [0, 3])
    assert counter.graphs and all("weight" in graph.code for graph in counter.graphs)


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
    order = [
        "embed",
        *(f"blocks.{at}.{name}" for at in (0, 1) for name in ("norm", "up", "act", "down")),
        "head",
    ]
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
    for alert, name in zip(alerts, spoiled, strict=True):
        assert f"that of {order[order.index(name) - 1]} was finite" in alert.text
