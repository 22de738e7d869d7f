#!/usr/bin/env python3
"""A model of the zoo through `compile_step` and under DistributedDataParallel, in turns.

    torchrun --nproc-per-node 2 peers/zoo_ranks.py llama
    peers/slow-link 500 2 python peers/zoo_ranks.py llama --transport mpi

Each rank has one thread and its share of the zoo's batch. The peer sends through gloo.
With --alone, the peer is `compile_step` on the whole batch, on one rank while the others sleep.
"""

import argparse
import copy
import dataclasses
import os
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
import zoo
from zoo_steps import Step, make_optimizer, make_step


def join() -> None:
    if "RANK" in os.environ:
        return dist.init_process_group("gloo")
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        raise SystemExit("start this under torchrun or Open MPI's mpirun")
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{it}"]) for it in ("RANK", "SIZE"))
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=size)


def seconds_of(step: Step, batch: list[torch.Tensor]) -> float:
    dist.barrier()
    start = time.perf_counter()
    step(*batch).item()
    dist.barrier()
    return time.perf_counter() - start


def distributed(case: zoo.Case) -> Step:
    model = torch.nn.parallel.DistributedDataParallel(case.model, gradient_as_bucket_view=True)
    case = dataclasses.replace(case, model=model)
    return make_step("eager", case, make_optimizer(case, 1e-5), "f32")


def alone(case: zoo.Case, whole: list[torch.Tensor]) -> Step:
    if dist.get_rank():
        return lambda *_: torch.zeros(())
    # `compile_step` itself would join the launcher's ranks.
    with mock.patch("shardwise._torch.ranks.team_by", return_value=None):
        step = make_step("step", case, make_optimizer(case, 1e-5), "f32")
    return lambda *_: step(*whole)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=zoo.CASES)
    parser.add_argument("--strategy", default="data")
    parser.add_argument("--compress", default="none")
    parser.add_argument("--transport")
    parser.add_argument("--batches", type=int, default=1, help="of the zoo, which make one here")
    parser.add_argument("--alone", action="store_true")
    options = vars(parser.parse_args())
    is_alone, batches = options.pop("alone"), options.pop("batches")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    join()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    case = zoo.CASES[name := options.pop("model")](False)
    whole = [torch.cat(it) for it in zip(*(case.batch() for _ in range(batches)), strict=True)]
    batch = [it.tensor_split(dist.get_world_size())[dist.get_rank()] for it in whole]
    peer = dataclasses.replace(case, model=copy.deepcopy(case.model))
    step = make_step("step", case, make_optimizer(case, 1e-5), "f32", **options)
    steps = [step, alone(peer, whole) if is_alone else distributed(peer)]
    # The peer arranges its buckets anew in its second step.
    rounds = [[seconds_of(step, batch) for step in steps] for _ in range(5)][2:]
    ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
    if dist.get_rank() == 0:
        print(f"{name}: shardwise {ours:.2f} s, the peer {theirs:.2f} s, {theirs / ours:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
