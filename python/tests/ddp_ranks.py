"""What each rank of the hook's tests does: `ddp_ranks.py TRANSPORT`, under a launcher."""

import copy
import os
import sys
from unittest import mock

import numpy as np
import shardwise
import torch
import torch.distributed as dist
from ranks import assert_near_in_16_bits, drawn, sparsified
from shardwise._compressed import sum_over
from shardwise.torch import _ProcessGroup
from torch import nn


def trained(hook, steps=4, dtype=torch.float32, **options):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 200), nn.Tanh(), nn.Linear(200, 5)
    model = nn.Sequential(*layers).to(dtype, memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002, **options)
    if hook:
        model.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    with model.join():
        # Rank 0 runs out of data first.
        for _ in range(steps - (dist.get_rank() == 0)):
            optimizer.zero_grad()
            logits = model(torch.randn(4, 3, 8, 8, dtype=dtype))
            nn.functional.cross_entropy(logits, torch.randint(5, (4,))).backward()
            optimizer.step()
    return torch.cat([it.detach().flatten() for it in model.parameters()])


def check_hook(transport):
    states = []

    def hook(compress="none"):
        state, function = shardwise.torch.comm_hook(compress)
        assert (state.transport == "process group") == (transport == "process group")
        states.append(state)
        return state, function

    plain = trained(None)
    for compress, error in [("none", 1e-6), ("topk:1", 1e-6), ("f16", 1e-3), ("bf16", 1e-2)]:
        for is_view in (False, True):
            found = trained(hook(compress), gradient_as_bucket_view=is_view)
            assert (found - plain).abs().max() < error, compress
            assert compress not in ("f16", "bf16") or (found != plain).any()
    for dtype, error in [(torch.float64, 1e-14), (torch.bfloat16, 2e-2)]:
        assert (trained(hook(), dtype=dtype) - trained(None, dtype=dtype)).abs().max() < error

    assert transport == "process group" or states[0]._world.bytes_sent > 200_000

    # Buckets of several types, of which one is sparse, and a first step that has no last bucket.
    class Mixed(nn.Module):
        def __init__(self, sparse):
            super().__init__()
            self.table = nn.Embedding(3, 2, sparse=sparse)
            self.narrow, self.wide = (
                nn.Parameter(torch.ones(2, dtype=it)) for it in (torch.bfloat16, torch.float64)
            )

        def forward(self, x):
            return x * (self.table(torch.tensor([1])).sum() + self.narrow.sum() + self.wide.sum())

    for is_static in (False, True):
        model = nn.parallel.DistributedDataParallel(Mixed(not is_static), static_graph=is_static)
        model.register_comm_hook(*hook())
        for _ in range(3):
            model.zero_grad()
            model(torch.tensor(6.0 * dist.get_rank())).backward()
            assert all(
                it.grad.to_dense().max() == 3 * (dist.get_world_size() - 1)
                for it in model.parameters()
            )
        copy.deepcopy(model)

    # What is left out arrives later, though the buckets are rebuilt after the first step.
    class Weights(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterList(torch.zeros(n) for n in (600, 300, 900))

        def forward(self, slope):
            return torch.cat(list(self.parts)) @ slope

    slopes = [
        torch.rand(1800, generator=torch.manual_seed(it)) + 1 for it in range(dist.get_world_size())
    ]
    model, arrived = nn.parallel.DistributedDataParallel(Weights(), bucket_cap_mb=0.002), []
    model.register_comm_hook(*hook("topk:0.1"))
    for step in range(14):
        model.zero_grad()
        model(slopes[dist.get_rank()] * (step == 0)).backward()
        arrived.append(torch.cat([it.grad for it in model.parameters()]))
    assert arrived[0].count_nonzero() <= 180 * len(slopes)
    assert torch.allclose(sum(arrived), sum(slopes) / len(slopes))


def check_sums_in_pytorchs_operations():
    rank, wire = dist.get_rank(), _ProcessGroup(None)
    parts = [np.concatenate(drawn(it, 0, scale=6e4)) for it in range(wire.size)]
    for compression in ("f16", "bf16", "threshold:9e4", "threshold:1e30", "topk:0.013"):
        values, kept = torch.from_numpy(parts[rank] / 2), torch.from_numpy(parts[rank] / 2)
        sum_over(wire, values, compression, kept)
        kind, _, amount = compression.partition(":")
        if amount:
            sent = [sparsified(it, float(amount), kind == "topk") for it in parts]
            assert (values.numpy() == sum(sent)).all()
            assert (kept.numpy() == parts[rank] - sent[rank]).all()
        else:
            assert_near_in_16_bits(values.numpy(), parts, bits=11 if kind == "f16" else 8)
            assert 0 < kept.abs().max() < abs(parts[rank]).max() / 200
        assert (wire.gather(values) == values).all()


if __name__ == "__main__":
    transport = sys.argv[1]
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ["RANK"] = os.environ["OMPI_COMM_WORLD_RANK"]
        os.environ["WORLD_SIZE"] = os.environ["OMPI_COMM_WORLD_SIZE"]
    dist.init_process_group("gloo")
    machine = "one" if transport == "shm" else f"machine {dist.get_rank()}"
    with mock.patch("shardwise._native.machine", return_value=machine):
        check_hook(transport)
    if transport == "process group":
        check_sums_in_pytorchs_operations()
    sys.stdout.write(f"rank {dist.get_rank()} of {dist.get_world_size()} is right\n")
    dist.barrier()
    dist.destroy_process_group()
