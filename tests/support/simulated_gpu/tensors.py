"""A tensor that claims to be on a device, and runs its operations later, on the device's stream."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support.simulated_gpu import driver

aten = torch.ops.aten
_SHAPED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ALLOCATIONS = (aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory, place):
        self = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device=place
        )
        self.memory = memory
        return self

    def data_ptr(self):
        return self.memory.data_ptr()

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        places = [each.device for each in tree_leaves((args, kwargs)) if isinstance(each, cls)]
        if len(set(places)) > 1 and op is not aten.copy_.default:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {set(places)}")
        place, target = places[0], kwargs.get("device") or places[0]
        host_args, host_kwargs = tree_map_only(cls, lambda each: each.memory, (args, _on("cpu", kwargs)))

        def run():
            if op is aten.native_layer_norm_backward.default:  # The CPU's can't mix dtypes.
                return op(*tree_map_only(torch.Tensor, torch.Tensor.float, host_args))
            return op(*host_args, **host_kwargs)

        def wrapped(result):
            return tree_map_only(torch.Tensor, lambda memory: cls(memory, driver.place_of(target)), result)

        if op.is_view or op is aten._unsafe_view.default:
            with torch.inference_mode(args[0].is_inference()):
                return wrapped(run())
        if op in _ALLOCATIONS and target.type == "cpu":
            return run()
        if _waits(op, args, kwargs):
            driver.wait(place, str(op))
            result = run()
            return (
                args[0] if op is aten.copy_.default else result if target.type == "cpu" else wrapped(result)
            )
        kernel = (
            str(op),
            *{each.dtype: None for each in tree_leaves(args) if isinstance(each, torch.Tensor)},
        )
        if op._schema.is_mutable:
            driver.launch(place, kernel, run)
            return kwargs.get("out", args[0]) if op._schema.returns else None
        outputs = _outputs(op, host_args, host_kwargs, driver.place_of(target))
        if op not in _ALLOCATIONS:
            driver.launch(place, kernel, lambda: tree_map(_fill, outputs, run()))
        return wrapped(outputs)


def _on(device, kwargs):
    return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs


def _waits(op, args, kwargs):
    if op is aten._to_copy.default:
        return str(kwargs.get("device")) == "cpu"
    if op is aten.copy_.default:
        on_host = [each for each in args[:2] if not isinstance(each, DeviceTensor)]
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        return bool(on_host) and not (non_blocking and driver.is_pinned(on_host[0]))
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return not _SHAPED_BY_VALUES.isdisjoint(op.tags)


def _outputs(op, args, kwargs, place):
    """Empty tensors of the shapes that the operation will give."""
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda each: torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta"),
        (args, _on("meta", kwargs)),
    )
    return tree_map_only(
        torch.Tensor,
        lambda each: driver.allocate(place, each.shape, each.stride(), each.dtype),
        op(*args, **kwargs),
    )


def _fill(output, result):
    if output is not None:
        output.copy_(result)


@torch.no_grad()
def backward(loss, *_, **__):
    """Calls autograd's nodes, newest first. Its own engine wants a real accelerator's streams."""
    gradients = {loss.grad_fn: {0: torch.ones_like(loss)}}
    while gradients:
        node = max(gradients, key=lambda each: -1 if hasattr(each, "variable") else each._sequence_nr())
        given = gradients.pop(node)
        results = node(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        for (earlier, index), result in zip(node.next_functions, results, strict=False):
            if earlier is not None and result is not None:
                result = result.sum_to_size(earlier._input_metadata[index].shape)
                sums = gradients.setdefault(earlier, {})
                sums[index] = sums[index] + result if index in sums else result
