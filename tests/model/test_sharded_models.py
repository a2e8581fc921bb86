"""Real jobs of two ranks, against one process that sees both ranks' batches."""

from pathlib import Path

import pytest
import torch
from support import jobs
from support.watched import Net, Reference, assert_agree, logged

import busylog
from busylog import Alert

JOB = """
    sys.path.append({tests!r})
    from support.watched import Net, sgd, train
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils._python_dispatch import TorchDispatchMode
    rank, world = join()

    def sharded(model):
        mesh = init_device_mesh("cpu", (2,))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
        return model

    class Collectives(TorchDispatchMode):
        count = 0
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(each.__name__ == "DTensor" for each in types):
                return NotImplemented
            self.count += "c10d" in str(op)
            return op(*args, **kwargs or {{}})

    for name, wrap in {{"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": sharded}}.items():
        with Bus(run_dir / name, [], strict=True) as bus:
            counts, weights = [], []
            for is_watched in (False, True):
                optimizer = sgd(model := wrap(net := Net()))
                watcher = is_watched and bus.watch(model, optimizer, every=3, recorder=2)
                with Collectives() as collectives:
                    train(model, optimizer, watcher, parts=[rank])
                counts.append(collectives.count)
                weights.append([getattr(p, "_local_tensor", p).clone() for p in model.parameters()])
            assert counts[0] == counts[1] > 0 and all(map(torch.equal, *weights)), counts
            net.blocks[2 - rank].up.register_forward_hook(lambda *given: given[2] / 0, prepend=True)
            train(model, optimizer, watcher, [4], parts=[rank])
    dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 doesn't run on the CPU")
def test_values_are_those_of_whole_tensors_and_all_batches_with_no_collective(run_dir):
    errors = jobs.run_job(JOB.format(tests=str(Path(__file__).parents[1])), run_dir)
    assert "busylog" not in errors
    reference = Reference(Net())
    for parameter in reference.model.parameters():
        parameter.register_hook(lambda gradient: gradient / 2)  # The ranks take the mean.
    expected = reference.trained()
    for name in ("ddp", "fsdp"):
        events = list(busylog.read(run_dir / name).events())
        rows, (alert,) = logged(events), [event for event in events if type(event) is Alert]
        del rows[4]
        assert_agree(rows, expected, [0, 3])
        assert alert.title == "Not finite at step 4: the output of blocks.1.up"
        assert alert.text.startswith("On rank 1, it holds infinity")
