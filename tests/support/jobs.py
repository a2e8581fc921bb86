"""Starts real jobs of several ranks, on gloo and loopback."""

import json
import socket
import textwrap
from contextlib import ExitStack

from support import scripts

ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
START = """
import json, torch, torch.distributed as dist
def join():
    dist.init_process_group("gloo")
    return dist.get_rank(), dist.get_world_size()
def tell(value): Path(f"told{rank}.json").write_text(json.dumps(value))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(processes, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address, *options]


def torchrun(source, run_dir, processes=2, *options, **settings):
    source = START + textwrap.dedent(source)
    return scripts.run(source, run_dir, launcher=launcher(processes, *options), env=ENV, **settings)


def by_hand(source, run_dir, world, variables=("RANK", "WORLD_SIZE")):
    """With no launcher to end the job when one rank dies."""
    env = ENV | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), variables[1]: str(world)}
    source = START + textwrap.dedent(source)
    return [scripts.started(source, run_dir, env=env | {variables[0]: str(rank)}) for rank in range(world)]


def run_job(source, run_dir, world=2):
    """Saves the seconds that torchrun takes to start. Returns what the ranks wrote to standard error."""
    with ExitStack() as stack:
        processes = [stack.enter_context(started) for started in by_hand(source, run_dir, world)]
        return "".join(scripts.finished(process).stderr for process in processes)


def told(run_dir, world):
    return [json.loads((run_dir.parent / f"told{rank}.json").read_text()) for rank in range(world)]
