"""The processes that train one model together."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._communicator import DEFAULT_LIMIT

# The seconds for which a rank waits for another to start.
TIMEOUT = 600.0
# Larger gradients are summed where they lie, which is faster than copying them together.
_FUSION_LIMIT = 1 << 16


def join_group(group: Any, timeout: float, limit: int = DEFAULT_LIMIT) -> _native.World | None:
    """Shared memory on one machine, and else MPI if its launcher started just these ranks."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    launched = os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("PMI_SIZE"))
    has_mpi = launched == str(size) and "LOCAL_WORLD_SIZE" not in os.environ
    ranks: list[Any] = [None] * size
    own = _native.machine(), has_mpi, _native.random_group()
    dist.all_gather_object(ranks, own, group=group)
    machines, have_mpi, ids = zip(*ranks, strict=True)
    if machines[0] and len(set(machines)) == 1:
        return _native.World((rank, size, ids[0]), limit, timeout)
    return _native.World(None, limit, timeout) if all(have_mpi) else None


@cache
def team_by(transport: str | None) -> _native.Team | None:
    """The ranks of `torch.distributed`, or else of the launcher, unless there is just one."""
    if transport is None and dist.is_available() and dist.is_initialized():
        world = join_group(None, TIMEOUT, _FUSION_LIMIT)
        if world is None:
            raise _native.Error(
                "ranks on several machines talk through MPI; start them with mpirun or srun"
            )
    else:
        world = _native.World(None, _FUSION_LIMIT, TIMEOUT, transport)
    return _native.Team(world) if world.size > 1 else None


def exchange(team: _native.Team, own: Any) -> list[Any]:
    """Every rank's value. If any gives an exception, all raise, so that none waits for another."""
    is_failure = isinstance(own, Exception)
    message = {"failure": f"{type(own).__name__}: {own}"} if is_failure else {"value": own}
    messages = [json.loads(it) for it in team.gather(json.dumps(message).encode())]
    if is_failure:
        raise own
    for rank, it in enumerate(messages):
        if "failure" in it:
            raise _native.Error(f"rank {rank} has failed with {it['failure']}")
    return [it["value"] for it in messages]


def require_alike(values: Sequence[Any], what: str) -> None:
    for rank, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"rank {rank} differs from rank 0 in {what}")


def broadcast(team: _native.Team, tensors: Iterable[torch.Tensor]) -> None:
    """Gives all ranks the elements that rank 0 has."""
    tensors = list({id(it): it for it in tensors}.values())
    shapes = [(list(it.shape), str(it.dtype)) for it in tensors]
    require_alike(exchange(team, shapes), "its parameters or buffers")
    for tensor in tensors:
        copy_from(team, 0, tensor)


def copy_from(team: _native.Team, root: int, tensor: torch.Tensor) -> None:
    with torch.no_grad():
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
        if copy.numel():
            team.broadcast(copy.view(-1).view(torch.uint8).numpy(), root)
            tensor.copy_(copy)
