"""Importing this puts the simulated GPUs in the place of torch's own."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import torch
import torch._dynamo  # These two would be confused by the patches.
import torch._meta_registrations

from support.simulated_gpu import driver
from support.simulated_gpu.driver import place_of, state, thread
from support.simulated_gpu.tensors import DeviceTensor, backward

_empty, _tensor, _as_tensor, _to, _CDLL = (
    torch.empty,
    torch.tensor,
    torch.as_tensor,
    torch.Tensor.to,
    ctypes.CDLL,
)

# Indexing needs a guard for the tensor's kind of device, and a CPU build has none. The CPU's does nothing.
_c10 = next(word for word in Path("/proc/self/maps").read_text().split() if word.endswith("libc10.so"))
_guards = (ctypes.c_void_p * 21).in_dll(_CDLL(_c10), "_ZN3c104impl26device_guard_impl_registryE")
for _kind in (torch._C._autograd.DeviceType.CUDA, torch._C._autograd.DeviceType.MPS):
    _guards[_kind.value] = _guards[0]


def _empty_strided(size, stride, dtype=None, device=None, **_):
    place = place_of(device)
    return DeviceTensor(driver.allocate(place, size, stride, dtype), place)


def _empty_contiguous(size, **options):
    return _empty_strided(size, _empty(size, device="meta").stride(), **options)


def _arange(end, dtype=None, device=None, **_):
    return torch.arange(end, dtype=dtype).to(device)


# torch builds `zeros`, `full`, `rand` and the rest from these.
_library = torch.library.Library("aten", "IMPL")
for _key in ("CUDA", "MPS"):
    _library.impl("empty.memory_format", _empty_contiguous, _key)
    _library.impl("empty_strided", _empty_strided, _key)
    _library.impl("arange", _arange, _key)


def to(self, *arguments, **options):
    """torch would ask the guard for a missing index, and be told of the CPU."""

    def indexed(given):
        is_device = isinstance(given, str | torch.device) and torch.device(given).type in ("cuda", "mps")
        return place_of(given) if is_device else given

    return _to(self, *map(indexed, arguments), **{name: indexed(each) for name, each in options.items()})


def empty(*arguments, pin_memory=False, **options):
    made = _empty(*arguments, **options)
    return driver.pin(made) if pin_memory else made


def tensor(data, *, device=None, **options):
    return _tensor(data, **options).to(device)


def as_tensor(data, dtype=None, device=None):
    if isinstance(data, torch.Tensor) or not hasattr(data, "__cuda_array_interface__"):
        return _as_tensor(data, dtype=dtype).to(device)
    [size], (address, _) = data.__cuda_array_interface__["shape"], data.__cuda_array_interface__["data"]
    memory = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    return DeviceTensor(memory, place_of(device))


class CDLL(_CDLL):
    def __new__(cls, name, *arguments, **options):
        if name == "libcuda.so.1":
            return SimpleNamespace(cuThreadExchangeStreamCaptureMode=driver.exchange_capture_mode)
        return _CDLL(name, *arguments, **options)


def set_device(device):
    thread.device = place_of(device).index
    state.contexts.add(thread.device)


def properties(device=None):
    index = place_of(device).index
    return SimpleNamespace(name="Simulated GPU", uuid=f"{index}0000000-simulated", total_memory=1 << 30)


torch.empty, torch.tensor, torch.as_tensor, torch.Event = empty, tensor, as_tensor, driver.Event
torch.Tensor.to, torch.Tensor.cuda = to, lambda self, device=None: self.to(place_of(device))
torch.autograd.backward = backward
torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` can't change a tensor's class.
ctypes.CDLL = CDLL
torch.version.cuda = "simulated"
torch._C._cuda_set_sync_debug_mode = lambda mode: setattr(state, "sync_debug_mode", mode)
torch._C._cuda_hasPrimaryContext = lambda index: index in state.contexts
vars(torch.cuda).update(
    CUDAGraph=driver.Graph,
    Event=driver.Event,
    Stream=driver.Stream,
    _lazy_call=lambda call, **_: call.__module__.startswith("busylog") and call(),
    _lazy_init=lambda: None,
    _sleep=driver.sleep,
    current_device=lambda: thread.device,
    current_stream=driver.current_stream,
    device=driver.on_device,
    device_count=lambda: driver.GPUS,
    get_device_name=lambda device=None: properties(device).name,
    get_device_properties=properties,
    graph=driver.capturing,
    is_available=lambda: True,
    is_current_stream_capturing=lambda: driver.current_stream().graph is not None,
    is_initialized=lambda: bool(state.contexts),
    max_memory_allocated=lambda device=None: state.peak[place_of(device)],
    memory_allocated=lambda device=None: state.allocated[place_of(device)],
    memory_reserved=lambda device=None: state.peak[place_of(device)],
    set_device=set_device,
    set_sync_debug_mode=torch._C._cuda_set_sync_debug_mode,
    stream=driver.on_stream,
    synchronize=driver.synchronize,
)
