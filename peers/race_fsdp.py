#!/usr/bin/env python3
"""A GPT-2 step of two shardwise workers against two ranks of PyTorch's FSDP, in one run.

Every worker has one thread. The peer shards each block over gloo, with a warm allocator (tcmalloc
where installed) and a fused optimiser. Its fastest variant is tried with torch.compile too, and the
faster counts. The two sides then alternate, and the median ratio counts. Memory is the largest
resident size that a worker has had. Flags after `--` go to `shardwise bench`.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import twins

WORKERS = 2
# Whether a variant frees a block's whole weights after its forward pass, or keeps them (ZeRO-2).
RESHARDS = {"fsdp2": True, "fsdp2-keep": False, "fsdp1": True, "fsdp1-keep": False}
COMPILED = "-compiled"
WARM_UP_STEPS = 2


class Sample(NamedTuple):
    seconds: float
    peak_bytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.peak_bytes / 1e9:.2f} GB a worker"


def shard(model: torch.nn.Module, variant: str) -> torch.nn.Module:
    from torch.distributed import fsdp

    blocks, reshards = list(model.transformer.h), RESHARDS[variant.removesuffix(COMPILED)]
    if variant.startswith("fsdp2"):
        mesh = dist.init_device_mesh("cpu", (WORKERS,))
        for block in blocks:
            fsdp.fully_shard(block, mesh=mesh, reshard_after_forward=reshards)
        # The backward pass needs the root's weights first, so freeing them would save nothing.
        return fsdp.fully_shard(model, mesh=mesh, reshard_after_forward=False)
    strategies = fsdp.ShardingStrategy
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(blocks[0])}),
        sharding_strategy=strategies.FULL_SHARD if reshards else strategies.SHARD_GRAD_OP,
        device_id=torch.device("cpu"),
        use_orig_params=variant.endswith(COMPILED),
    )


def fsdp_step(a: argparse.Namespace) -> Callable[[], None]:
    torch.manual_seed(0)  # FSDP takes each rank's shard from that rank's own copy.
    model, loss_of = twins.gpt2(), twins.loss_of
    if a.rank_of.endswith(COMPILED):
        # Block by block, which leaves FSDP's messages outside the graphs.
        for block in model.transformer.h:
            block.forward = torch.compile(block.forward)
        loss_of = torch.compile(loss_of)
    model = shard(model, a.rank_of)
    x, y = torch.randint(50257, (2, a.batch_size, a.seq_len)).chunk(WORKERS, 1)[dist.get_rank()]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(x).logits, y).backward()
        optimizer.step()

    return step


def peak_bytes() -> int:
    """As shardwise measures it. `getrusage` would start from the launcher's peak."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def run_rank(a: argparse.Namespace) -> None:
    """Rank 0 prints a sample. As in `bench`, a step lasts as long as on its slowest worker."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    step, seconds = fsdp_step(a), []
    for _ in range(WARM_UP_STEPS + a.steps):
        dist.barrier()
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    largest = torch.tensor([peak_bytes(), *seconds[WARM_UP_STEPS:]], dtype=torch.float64)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        peak, *seconds = largest.tolist()
        print(json.dumps(Sample(statistics.median(seconds), peak)), flush=True)
    dist.barrier()
    os._exit(0)  # In an orderly exit, gloo's threads can abort the process.


def peer_sample(a: argparse.Namespace, variant: str) -> Sample:
    env = os.environ | twins.warm_allocator() | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", WORKERS,
        "--master-addr", "127.0.0.1", __file__, "--rank-of", variant,
        "--batch-size", a.batch_size, "--seq-len", a.seq_len, "--steps", a.steps,
    ]  # fmt: skip
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{done.stderr}\nthe {variant} peer failed")
    return Sample(*json.loads(done.stdout))


def shardwise_sample(a: argparse.Namespace) -> Sample:
    result = twins.shardwise(
        "bench", "--model", "gpt2", "--batch-size", a.batch_size, "--seq-len", a.seq_len,
        "--workers", WORKERS, "--threads", 1, "--steps", a.steps, *a.flags,
    )  # fmt: skip
    return Sample(result["step_seconds"], result["peak_memory_bytes"])


def median(samples: tuple[Sample, ...]) -> Sample:
    return Sample(*map(statistics.median, zip(*samples, strict=True)))


def fastest_variant(a: argparse.Namespace) -> str:
    def seconds(variant: str) -> float:
        sample = peer_sample(a, variant)
        print(f"trial of {variant}: {sample}", flush=True)
        return sample.seconds

    least, eager = min((seconds(it), it) for it in a.variants)
    return eager if a.no_compile or least < seconds(eager + COMPILED) else eager + COMPILED


def race(a: argparse.Namespace) -> None:
    title, fastest = f"gpt2 {a.batch_size}x{a.seq_len}", fastest_variant(a)
    rounds = [(shardwise_sample(a), peer_sample(a, fastest)) for _ in range(a.rounds)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratios = [peer.seconds / own.seconds for own, peer in rounds]
    print(f"{title}: shardwise {ours}; {fastest} {theirs}")
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: {statistics.median(ratios):.2f}x the peer ({spread})")


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    batch_size, seq_len = twins.WORKLOADS["gpt2"]
    p.add_argument("-b", "--batch-size", type=int, default=batch_size, help="of both workers")
    p.add_argument("--seq-len", type=int, default=seq_len)
    p.add_argument("--steps", type=int, default=4, help="to time in each round")
    p.add_argument("--rounds", type=int, default=3)
    p.add_argument("--variants", nargs="+", choices=RESHARDS, default=list(RESHARDS))
    p.add_argument("--no-compile", action="store_true", help="skip torch.compile: quick, not final")
    p.add_argument("--rank-of", help=argparse.SUPPRESS)
    p.add_argument("flags", nargs="*", help="for shardwise, after --")
    a = p.parse_args()
    if min(a.batch_size, a.seq_len, a.steps, a.rounds) < 1 or a.batch_size % WORKERS:
        p.error(f"all numbers must be positive, and the batch size a multiple of {WORKERS}")
    if a.rank_of:
        return run_rank(a)
    # gloo's own threads would otherwise use cores that shardwise does not.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    race(a)


if __name__ == "__main__":
    main()
