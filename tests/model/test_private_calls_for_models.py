"""Each of torch's private calls still means what the hooks take it to. A failure here names the call."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_sharded_data_parallel
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from busylog import BusylogError
from busylog.model import torch_internals as internals


def test_none_that_is_needed_is_missing():
    assert internals._missing == []


def test_a_missing_call_is_named_to_the_user_unless_it_can_be_done_without(bus, monkeypatch):
    monkeypatch.setattr(internals, "_missing", [])
    internals._found("torch._dynamo.gone", is_needed=False)(1, guard=False)
    bus.watch(nn.Linear(1, 1)).remove()
    internals._found("torch._C._gone")
    internals._found("torch._gone.call")
    with pytest.raises(BusylogError, match=r"watch needs torch._C._gone, torch._gone.call, which torch 2"):
        bus.watch(nn.Linear(1, 1))


def test_wrappers_hold_their_module_under_the_known_names():
    for wrapper in (torch.compile(nn.ReLU(), backend="eager"), checkpoint_wrapper(nn.ReLU())):
        [(name, _)] = wrapper.named_children()
        assert name in internals.WRAPPED_CHILDREN
    assert internals.FSDP_CHILD == fully_sharded_data_parallel.FSDP_WRAPPED_MODULE


def test_forward_hooks_are_in_a_modules_state():
    module = nn.ReLU()
    after, before = (
        module.register_forward_hook(print),
        module.register_forward_pre_hook(print, with_kwargs=True),
    )
    assert [list(module.__getstate__()[name]) for name in internals.HOOKS] == [
        [after.id],
        [before.id],
        [before.id],
    ]
    assert internals.OPTIMIZER_HOOKS in vars(torch.optim.SGD([torch.ones(1)]))


def test_nodes_are_numbered_in_order_and_versions_rise():
    first, tensor = internals.next_node_number(), torch.ones(1, requires_grad=True) * 2
    numbers = [internals.number_of(each) for each in (tensor.grad_fn, tensor.grad_fn.next_functions[0][0])]
    assert numbers == [first, internals.NUMBER_OF_A_LEAF]
    assert [internals.version_of(tensor), internals.version_of(tensor.relu_())] == [0, 1]


def test_the_compiler_counts_its_graphs_and_can_be_swapped_out():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def outer(x):
        compiler = internals.swap_compiler(None)
        eager = inner(x)
        internals.swap_compiler(compiler)
        return eager, inner(x)

    before = internals.count_compiled_graphs()
    internals.never_compile_alone(outer.__code__)
    assert torch.compile(outer, backend="eager")(torch.zeros(())) == (0, 1)
    assert internals.count_compiled_graphs() == before + 1


def test_len_torch_dispatch_stack_and_disable_current_modes():
    assert internals.count_dispatch_modes() == 0
    with FlopCounterMode(display=False):
        assert internals.count_dispatch_modes() == 1
        with internals.without_dispatch_modes():
            assert internals.count_dispatch_modes() == 0


def test_are_functorch_transforms_active():
    seen = [internals.is_in_transform()]
    torch.vmap(lambda x: seen.append(internals.is_in_transform()) or x)(torch.ones(2))
    assert seen == [False, True]


def test_is_fwd_grad_enabled_tells_reentrant_checkpointing_from_no_grad():
    with torch.no_grad():
        seen = [internals.is_forward_grad_enabled()]
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(internals.is_forward_grad_enabled()) or x * 2, x, use_reentrant=True)
    assert seen == [True, False]


def test_current_graph_task_id():
    seen = [internals.backward_pass_id()]
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(internals.backward_pass_id()))
    x.backward()
    assert seen[0] == -1 != seen[1]


def test_tree_leaves():
    assert internals.leaves_of({"a": (1, [2]), "b": 3}) == [1, 2, 3]


def test_foreach_norm_sums_in_the_given_dtype():
    [norm] = internals.norm_of_each([torch.full((4,), 60_000.0, dtype=torch.float16)], 2, torch.float32)
    assert (norm.item(), norm.dtype) == (120_000, torch.float32)


def test_foreach_zero_clears_nan():
    internals.zero_each(tensors := [torch.ones(1), torch.full((1,), torch.nan)])
    assert torch.cat(tensors).tolist() == [0, 0]


def test_reset_code_caches():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    internals.forget_compiled_code()
    compiled(torch.ones(1))
    assert len(graphs) == 2


def test_mark_static_address():
    internals.mark_static_address(tensor := torch.ones(1), guard=False)
    assert tensor._dynamo_static_input_type == "unguarded"


def test_skip_code_leaves_a_function_uncompiled_unless_its_caller_is_traced():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    def skipped_caller(x):
        return inner(x)

    for function in (inner, skipped_caller):
        internals.never_compile_alone(function.__code__)
    assert torch.compile(skipped_caller, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: inner(x), backend="eager")(torch.zeros(())) == 1


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch may lack it")
def test_get_proxies():
    graph = make_fx(lambda x: internals.skip_version_check(x) or x + 1)(torch.ones(1)).graph
    assert next(iter(graph.nodes)).meta["saved_tensor_with_no_vc_check"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it can't tell an export")
def test_is_exporting_flag():
    class Model(nn.Module):
        def forward(self, x):
            return x + int(internals.is_exporting())

    zero = torch.zeros(())
    assert torch.compile(Model(), backend="eager")(zero) == 0
    assert torch.export.export(Model(), (zero,), strict=True).module()(zero) == 1


def test_a_views_base():
    tensor = torch.ones(4)
    assert internals.base_of(tensor.view(2, 2)) is tensor
    assert internals.base_of(tensor) is None


def test_a_modules_parameters():
    module = nn.Linear(1, 1)
    assert internals.parameter_of(module, "weight") is module.weight
    assert internals.parameter_of(nn.utils.parametrizations.weight_norm(module), "weight") is None
