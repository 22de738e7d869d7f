#!/usr/bin/env python3
"""DistributedDataParallel with shardwise's hook against the same with gloo.

    race_hook.py [MODEL [IMAGES_PER_RANK]]

Two ranks of one thread hold both, with the same weights and data, and take their steps in turns.
The package must be installed.
"""

import copy
import os
import statistics
import subprocess
import sys
import time

import shardwise
import torch
import torch.distributed as dist
import twins

TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
STEPS = 12


def run_rank(name: str = "alexnet", images: str = "4") -> None:
    dist.init_process_group("gloo")
    side, last = twins.WORKLOADS[name][1], torch.channels_last
    torch.manual_seed(0)
    first = twins.image_model(name, 3, side, 1000).to(memory_format=last)
    models = [
        torch.nn.parallel.DistributedDataParallel(it, gradient_as_bucket_view=True)
        for it in (first, copy.deepcopy(first))
    ]
    models[1].register_comm_hook(*shardwise.torch.comm_hook())
    optimizers = [torch.optim.SGD(it.parameters(), 1e-3, 0.9, fused=True) for it in models]
    seconds: list[list[float]] = [[], []]
    for step in range(STEPS):
        for model, optimizer, taken in zip(models, optimizers, seconds, strict=True):
            torch.manual_seed(2 * step + dist.get_rank())
            x = torch.randn(int(images), 3, side, side).contiguous(memory_format=last)
            y = torch.randint(1000, (len(x),))
            dist.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            twins.loss_of(model(x), y).backward()
            optimizer.step()
            taken.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        gloo, hook = (statistics.median(taken[3:]) for taken in seconds)
        pairs = zip(*(model.parameters() for model in models), strict=True)
        distance = max((a - b).abs().max().item() for a, b in pairs)
        print(f"{name}: hook {hook:.3f} s, gloo {gloo:.3f} s, {gloo / hook:.2f}x the peer")
        print(f"after {STEPS} steps the weights differ by at most {distance:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank(*sys.argv[1:])
    else:
        env = (
            os.environ
            | twins.warm_allocator()
            | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        )
        sys.exit(subprocess.run([sys.executable, *TORCHRUN.split(), *sys.argv], env=env).returncode)
