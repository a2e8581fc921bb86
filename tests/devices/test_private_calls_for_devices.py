"""Each of torch's private calls still means what it is taken to, and has a fallback.

`test_self_check.py` has the fallback for the copy in one launch.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import busylog
from busylog.devices import torch_internals as internals


@pytest.fixture
def store():
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    yield store
    dist.destroy_process_group()


def test_no_other_file_uses_torchs_private_names():
    root = Path(busylog.__file__).parent
    private = re.compile(
        r"\b(torch|distributed)[\w.\"\]]*\._(?!_)"  # torch._C, and sys.modules["torch"]._C.
        r"|from torch\S* import .*\b_"
        r"|getattr\(torch[\w.]*, \"_(?!_)"
        r"|(?<!self)\._(modules|parameters|forward_hooks)\b"
    )
    found = [
        f"{path.relative_to(root)}: {line.strip()}"
        for folder in ("model", "devices", "capture", "reduce")
        for path in (root / folder).rglob("*.py")
        for line in path.read_text().splitlines()
        if path.name != "torch_internals.py" and private.search(line)
    ]
    assert found == []


def test_foreach_copy_widens_scalars_into_their_cells():
    memory = torch.zeros(3, dtype=torch.float64)
    slot = SimpleNamespace(cells=[], memory=SimpleNamespace(mapped=memory))
    internals.copy_in_one_launch(slot, [torch.tensor(0.5), torch.tensor(2.0)])
    assert memory.tolist() == [0.5, 2, 0]


@pytest.mark.cuda
def test_cuda_has_primary_context():
    torch.zeros((), device="cuda:0").add_(1)
    assert internals.gpu_use_test() is torch._C._cuda_hasPrimaryContext
    assert internals.gpu_use_test()(0) is True


def test_without_cuda_has_primary_context_a_gpu_is_in_use_if_it_has_memory(monkeypatch):
    monkeypatch.delattr(torch._C, "_cuda_hasPrimaryContext", raising=False)
    assert internals.gpu_use_test.__wrapped__() is torch.cuda.memory_reserved


def test_are_functorch_transforms_active(monkeypatch):
    seen = [internals.is_in_transform()]
    torch.vmap(lambda x: seen.append(internals.is_in_transform()) or x)(torch.ones(2))
    assert seen == [False, True]
    with monkeypatch.context() as patch:
        patch.delattr(torch._C, "_are_functorch_transforms_active")
        assert not internals.is_in_transform()


def test_get_sequence_number_for_group_counts_collectives(store, monkeypatch):
    before = internals.collectives_begun()
    dist.all_reduce(torch.ones(1))
    assert internals.collectives_begun() == before + 1
    monkeypatch.delattr(dist.ProcessGroup, "_get_sequence_number_for_group")
    assert internals.collectives_begun() == 0


def test_no_collectives_are_counted_without_a_group():
    assert internals.collectives_begun() == 0


@pytest.mark.parametrize("call", ["get_group_store", "_get_default_store"])
def test_the_default_store_wraps_the_one_that_the_job_gave(store, monkeypatch, call):
    if call == "_get_default_store":
        monkeypatch.delattr(dist.ProcessGroup, "get_group_store", raising=False)
    found = internals.default_store(dist)
    while hasattr(found, "underlying_store"):
        found = found.underlying_store
    store.set("key", "value")
    assert found.check(["key"])
