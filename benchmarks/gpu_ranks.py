"""Checks that another thread can read NCCL's count of collectives, even while the GPU is behind.

It is a group of one rank, so one GPU is enough. Without a GPU it checks gloo's.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import busylog

COUNT = 20


def main() -> None:
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend, device = ("nccl", "cuda") if has_nccl else ("gloo", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        dist.all_reduce(value := torch.ones(1, device=device))
        with busylog.Bus(Path(folder, "run"), []) as bus:

            def counted(at_least: int) -> int:
                deadline = time.monotonic() + 15
                while (count := busylog.read(bus.run_dir).why()["ranks"][0]["collectives"]) < at_least:
                    assert time.monotonic() < deadline, f"{backend} counted {count}, and not {at_least}"
                    time.sleep(0.1)
                return count

            before = counted(1)
            if has_nccl:
                torch.cuda._sleep(10**10)
            for _ in range(COUNT):
                dist.all_reduce(value)
            after = counted(before + COUNT)
        dist.destroy_process_group()
    assert after == before + COUNT, f"{backend} counted {after - before} of {COUNT} collectives"
    json.dump({"backend": backend, "counted": COUNT}, sys.stdout)


if __name__ == "__main__":
    main()
