#!/usr/bin/env python3
"""Two shardwise workers against two ranks of a peer, alternating in one run.

race_workers.py openmpi BYTES    all-reduce against Open MPI
race_workers.py gloo BYTES       all-reduce against PyTorch's gloo
race_workers.py ddp MODEL        a step against DistributedDataParallel, one thread each
"""

import ctypes.util
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import twins

MPIRUN = "env MPI4PY_LIBMPI=libmpi.so.40 mpirun.openmpi --allow-run-as-root --oversubscribe -np 2"
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"


def ddp_step(name: str) -> Callable[[], object]:
    batch, side = twins.WORKLOADS[name]
    channels, classes = (1, 10) if name == "convnet" else (3, 1000)
    last = torch.channels_last
    model = twins.image_model(name, channels, side, classes).to(memory_format=last)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    x = torch.randn(batch // 2, channels, side, side).contiguous(memory_format=last)
    y = torch.randint(classes, (batch // 2,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        twins.loss_of(model(x), y).backward()
        optimizer.step()

    return step


def run_rank(peer: str, work: str) -> None:
    """Rank 0 prints the median seconds of one call."""
    torch.set_num_threads(1)
    x = torch.zeros(0 if peer == "ddp" else int(work) // 4)
    if peer == "openmpi":
        from mpi4py import MPI

        world, array = MPI.COMM_WORLD, x.numpy()
        assert world.size == 2, "the MPI library does not match its launcher"
        rank, barrier = world.rank, world.Barrier
        call: Callable[[], object] = partial(world.Allreduce, MPI.IN_PLACE, array)
    else:
        dist.init_process_group("gloo")
        rank, barrier = dist.get_rank(), dist.barrier
        call = ddp_step(work) if peer == "ddp" else lambda: dist.all_reduce(x)
    seconds = []
    for _ in range(6 if peer == "ddp" else 100):
        barrier()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        print(statistics.median(seconds[2:]))
    if dist.is_initialized():  # Or gloo's threads can abort the process as it exits.
        dist.destroy_process_group()


def peer_seconds(peer: str, work: str) -> float:
    mpi = peer == "openmpi"
    launcher = [*MPIRUN.split(), sys.executable] if mpi else [sys.executable, *TORCHRUN.split()]
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal") or ""
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "LD_PRELOAD": tcmalloc}
    command = [*launcher, __file__, peer, work, "rank"]
    return float(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def shardwise_seconds(peer: str, work: str) -> float:
    if peer != "ddp":
        return twins.shardwise("bench-comm", "--bytes", work, "--workers", 2)["seconds"]
    batch, side = twins.WORKLOADS[work]
    flags = "--model", work, "-b", batch, "--image-size", side, "--workers", 2, "--threads", 1
    return twins.shardwise("bench", *flags, "--steps", 4)["step_seconds"]


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in ("openmpi", "gloo", "ddp"):
        raise SystemExit(__doc__)
    peer, work, *is_rank = sys.argv[1:]
    if is_rank:
        return run_rank(peer, work)
    rounds = [(shardwise_seconds(peer, work), peer_seconds(peer, work)) for _ in range(3)]
    ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    print(f"{work}: shardwise {ours:.3g} s, {peer} {theirs:.3g} s, {theirs / ours:.2f}x the peer")


if __name__ == "__main__":
    main()
