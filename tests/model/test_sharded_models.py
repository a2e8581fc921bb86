"""Real jobs of two ranks, against one process that sees both ranks' batches."""

from pathlib import Path

import pytest
import torch
from support import jobs
from support.watched import Net, Reference, assert_agree, logged
from torch import nn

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


STAGES = """
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    rank, world = join()

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    with Bus(run_dir / "pipeline", [], strict=True) as bus:
        optimizer = torch.optim.SGD((stage := layers()).parameters(), 0.1)
        watcher = bus.watch(stage, optimizer, recorder=2)
        for step in range(2):
            if rank == 0:
                stage[2].bias.data.add_(math.inf if step else 0)
                dist.send((output := stage[2](stage[:2](torch.ones(4)))).detach(), 1)
                dist.recv(gradient := torch.empty(4), 1)
                output.backward(gradient)
            else:
                dist.recv(given := torch.empty(4), 0)
                stage(given.requires_grad_()).sum().backward()
                dist.send(given.grad, 0)
            optimizer.step() if step == 0 else None
            watcher.emit(step)
    with Bus(run_dir / "tensors", [], strict=True) as bus:
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        watcher = bus.watch(model := parallelize_module(layers(), init_device_mesh("cpu", (2,)), plan))
        model(torch.ones(3, 4)).sum().backward()
        watcher.emit(0)
    dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its DTensor doesn't run on the CPU")
def test_pipeline_stages_are_kept_apart_and_split_layers_are_whole(run_dir):
    assert "busylog" not in jobs.run_job("    import math" + STAGES, run_dir)

    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    (whole := nn.Sequential(layers(), layers()))(torch.ones(4)).sum().backward()
    row = logged(events := list(busylog.read(run_dir / "pipeline").events()))[0]
    norms = {
        f"grad_norm/stage{name.replace('.', '/', 1)}": p.grad.norm() for name, p in whole.named_parameters()
    }
    norms["grad_norm/total"] = torch.stack([*norms.values()]).norm()
    assert {name: row[name] for name in norms} == pytest.approx(
        {name: each.item() for name, each in norms.items()}
    )
    assert [each.title for each in events if type(each) is Alert] == ["Not finite at step 1: the output of 2"]
    reference = Reference(layers())
    reference.model(torch.ones(3, 4)).sum().backward()
    reference.step(), reference.emit(0)
    row = logged(busylog.read(run_dir / "tensors").events())[0]
    assert row == pytest.approx(
        {name: each for name, each in reference.rows[0].items() if "update" not in name}, rel=1e-5
    )
