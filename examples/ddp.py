"""Data-parallel training with averages over all ranks, and no collective but DDP's own.

Run it alone with `python examples/ddp.py`, or with `torchrun --nproc-per-node 2 examples/ddp.py`.
"""

import os

import torch
import torch.distributed as dist

from busylog import Bus, Metrics, Vector

rank = int(os.environ.get("RANK", 0))
device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)).to(device)
names = [name for name, _ in model.named_parameters()]
if "RANK" in os.environ:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def loss_of(size: int) -> torch.Tensor:
    inputs = torch.randn(size, 16, device=device)
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


with Bus("runs/ddp") as bus:  # Every rank builds the same bus, and rank 0 writes.
    step, size = 0, 32 + 8 * rank  # Batches may differ in size.
    for epoch in range(10):
        train = bus.tracker("train", reduce={"samples_per_s": "rate"})
        for _ in range(20):
            loss = loss_of(size)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            train.update({"loss": loss, "samples_per_s": size}, weight=size)
            bus.emit(Metrics({"loss": loss}, step, reduce="mean", weight=size))
            norms = torch.stack([parameter.grad.norm() for parameter in model.parameters()])
            bus.emit(Vector(names, norms, prefix="grad_norm"))
            step += 1
        train.emit(epoch, axis="epoch")

        validation = bus.tracker("val")
        with torch.no_grad():
            validation.update({"loss": loss_of(256)})
        if validation.emit(epoch, axis="epoch").result()["loss"] < 0.05:
            break  # Every rank has the same result, so all stop together.

if dist.is_initialized():
    dist.destroy_process_group()
