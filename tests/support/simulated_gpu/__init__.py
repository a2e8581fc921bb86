"""Two asynchronous CUDA devices, on a CPU build of torch. They show faults, and say nothing about speed.

`install` patches torch for good, so it needs a process of its own:

    python -m support.simulated_gpu -m pytest -m cuda
    python -m support.simulated_gpu script.py

- `driver.py` has streams, events, graphs, contexts and pinned memory. A stream is a thread, so work really
  happens later, and in order.
- `tensors.py` has a tensor that keeps its data in a CPU tensor, and queues each operation on a stream.
- `patches.py` puts both in the place of torch's own.

It behaves as a GPU does in these ways:

| On a GPU | Here |
| --- | --- |
| Memory is junk until the device writes it | Filled with 0x7F |
| `.item()`, a mask, and a blocking or pageable copy wait | They do, and sync debug mode sees them |
| The first use of a kernel waits | It does, and sync debug mode doesn't see it |
| Another thread's query or pinning breaks a graph capture | Unless that thread is in relaxed mode |
| Using a GPU, or destroying an event while it is current, makes a context on it | `driver.state.contexts` |
| After a failed kernel every call raises, and freeing pinned memory aborts | Try a bad index |
| MPS has no float64, and busylog has no fences for it | `tensor.to("mps")` |

It doesn't model the launch queue's limit, kernels that lack a dtype, or the caching allocator.
"""

import sys

LAUNCHER = ("-m", __name__)


def is_installed():
    return f"{__name__}.patches" in sys.modules


def launcher():
    """The arguments that give another Python the same kind of GPU as this one."""
    return LAUNCHER if is_installed() else ()


def install():
    from support.simulated_gpu import patches  # noqa: F401
