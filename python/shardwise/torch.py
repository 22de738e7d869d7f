"""Trains PyTorch models on shardwise's engine.

    step = shardwise.torch.compile_step(loss_of, model, optimizer)  # the whole step
    model = torch.compile(model, backend="shardwise")  # forward and backward, in any loop

It also has shardwise's all-reduce and compression for DistributedDataParallel:

    model.register_comm_hook(*shardwise.torch.comm_hook(compress="topk:0.01"))
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from . import _native
from ._compressed import sum_over
from ._torch.backend import backend
from ._torch.errors import UnsupportedError
from ._torch.explain import Explanation, explain
from ._torch.ranks import join_group
from ._torch.step import CompiledStep, compile_step

__all__ = [
    "CompiledStep",
    "Explanation",
    "HookState",
    "UnsupportedError",
    "backend",
    "comm_hook",
    "compile_step",
    "explain",
]


class HookState:
    """What one model's hook keeps between steps."""

    def __init__(self, compress: str, group: Any, timeout: float) -> None:
        self._compress, self._wire = compress, _ProcessGroup(group)
        has_cpu_backend = dist.get_backend(group) != "nccl"
        self._world = join_group(group, timeout) if has_cpu_backend else None
        self._started: list[tuple[_native.Pending, Callable[[], None]]] = []
        self._has_a_last_bucket = False
        self._feedback = _Feedback()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model sends through the default process group."""
        return vars(self) | {
            "_world": None,
            "_started": [],
            "_feedback": _Feedback(),
            "_wire": _ProcessGroup(None),
        }

    @property
    def transport(self) -> str:
        """What gradients on the CPU travel by: `shm`, `mpi`, `none` or `process group`."""
        return self._world.transport if self._world else "process group"

    def _average(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        gradients = bucket.buffer()
        is_native = self._world and gradients.is_cpu
        # The native sums are of float32, and float64 must not lose digits unasked.
        is_plain = self._compress == "none" and not (is_native and gradients.dtype != torch.float64)
        if is_plain or gradients.is_sparse:
            work = dist.all_reduce(
                gradients.div_(self._wire.size), group=self._wire.group, async_op=True
            )
            return work.get_future().then(lambda done: done.value()[0])

        values = gradients.float().div_(self._wire.size)
        kept = None if self._compress == "none" else self._feedback.of(bucket, values)
        future: Future[torch.Tensor] = Future(
            devices=[] if gradients.is_cpu else [gradients.device]
        )

        def finish() -> None:
            future.set_result(gradients.copy_(values))

        if not (self._world and is_native):
            sum_over(self._wire, values, self._compress, kept)
            finish()
            return future
        arrays = [values.numpy()], self._compress, None if kept is None else kept.numpy()
        self._started.append((self._world.start(*arrays), finish))
        return future

    def _follow(self, bucket: dist.GradBucket) -> None:
        """Waits only after the last bucket, which leaves the cores to the backward pass.

        A static graph's first step has no last bucket, nor has a model that skips it as unused.
        """
        if self._has_a_last_bucket and not bucket.is_last():
            return
        self._has_a_last_bucket = bucket.is_last()
        started, self._started = self._started, []
        for pending, finish in started:
            pending.wait()
            finish()


def comm_hook(
    compress: str = "none", *, process_group: Any = None, timeout: float = 600.0
) -> tuple[HookState, Callable[[HookState, dist.GradBucket], Future[torch.Tensor]]]:
    """The arguments of `register_comm_hook`. All ranks of `process_group` call this.

    `compress` is `none`, `f16`, `bf16`, `threshold:X` or `topk:FRACTION`. What it leaves out is
    added to the next step's gradients.
    """
    _native.check_compression(compress)
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before comm_hook")
    return HookState(compress, process_group, timeout), _hook


def _hook(state: HookState, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    future = state._average(bucket)
    state._follow(bucket)
    return future


class _Feedback:
    """What compression has left out. It follows a parameter when the buckets are rebuilt."""

    def __init__(self) -> None:
        self._of_bucket: dict[int, tuple[list[int], torch.Tensor]] = {}
        self._of_parameter: dict[int, torch.Tensor] = {}

    def of(self, bucket: dist.GradBucket, values: torch.Tensor) -> torch.Tensor:
        keys = [id(parameter) for parameter in bucket.parameters()]
        known = self._of_bucket.get(bucket.index())
        if known and known[0] == keys:
            return known[1]
        kept = torch.zeros_like(values)
        for key, gradient in zip(keys, bucket.gradients(), strict=True):
            start = gradient.storage_offset() - bucket.buffer().storage_offset()
            part = kept[start : start + gradient.numel()]
            self._of_parameter[key] = part.copy_(self._of_parameter.get(key, part))
        self._of_bucket[bucket.index()] = keys, kept
        return kept


class _ProcessGroup:
    def __init__(self, group: Any) -> None:
        self.group, self.size = group, dist.get_world_size(group)

    def wait(self) -> None:
        """The group has a watchdog of its own."""

    def sum(self, values: torch.Tensor) -> None:
        dist.all_reduce(values, group=self.group)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        rows = part.new_empty(self.size, len(part))
        dist.all_gather(list(rows), part, group=self.group)
        return rows

    def transpose(self, rows: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(rows)
        dist.all_to_all_single(result, rows, group=self.group)
        return result
