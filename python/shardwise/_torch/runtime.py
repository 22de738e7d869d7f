"""Runs plans on PyTorch's own tensors, in arenas that the plans of a process share."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from .. import _native
from .cache import Recent
from .context import REQUIREMENT

INDEX_CHECKS = "<index checks>"
# The engine's device for each of PyTorch's.
DEVICES = {"cpu": "cpu", "cuda": "cuda"}
# The sets of states for which a plan stays prepared. One graph may serve each layer of a model.
MOST_ATTACHMENTS = 128

_HUGE_PAGE = 2 << 20
_runtimes: weakref.WeakValueDictionary[Any, Runtime] = weakref.WeakValueDictionary()


def runtime_for(device: torch.device, team: _native.Team | None = None) -> Runtime:
    """It lives, with its memory, for as long as any compiled function uses it."""
    threads = (team and team.threads) or torch.get_num_threads()
    if os.getpid() != _process():
        threads = 1  # OpenMP's threads do not survive a fork, and would be waited for
    key = device, DEVICES[device.type], threads, team
    found = _runtimes.get(key) or Runtime(*key)
    _runtimes[key] = found
    return found


@cache
def _process() -> int:
    """The first that has run a plan."""
    return os.getpid()


@cache
def _openmp() -> int | None:
    """The entry to PyTorch's threads, if they are OpenMP's."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value


class Runtime:
    def __init__(self, device: torch.device, kind: str, threads: int, team: Any) -> None:
        self._free: list[Arena] = []
        self._lock = threading.RLock()
        # Arenas that a few outputs keep from use, with those outputs.
        self._lent: dict[Arena, Sequence[torch.Tensor]] = {}
        self._lends = device.type == "cpu"
        self.device, self.engine = device, _native.Engine(kind, threads, team, _openmp())
        self.rank = team.rank if team else 0

    def __del__(self) -> None:
        for arena, outputs in self._lent.items():
            arena.retire(outputs)

    def lease(self, size: int, is_brief: bool) -> Lease:
        """An arena of at least `size` bytes. A small graph must not hold a large one for long."""
        with self._lock:
            most = math.inf if is_brief else 4 * size + _HUGE_PAGE
            if fitting := [it for it in self._free if size <= it.size <= most]:
                arena = min(fitting, key=lambda it: it.size)
                self._free.remove(arena)
            else:
                # The new one serves for all that are smaller.
                self._free = [it for it in self._free if it.size > size]
                # A second arena would cost more than copies of the outputs do.
                for lent, outputs in list(self._lent.items()):
                    if size > sum(it.nbytes for it in outputs):
                        self._lends = False
                        lent.retire(outputs)
                arena = Arena(size, self.device)
        return Lease(self, arena)

    def lend(self, arena: Arena, outputs: Sequence[torch.Tensor]) -> bool:
        """Whether `outputs` may stay in the arena. They may until one has been in a run's way."""
        with self._lock:
            if self._lends:
                self._lent[arena] = outputs
            return self._lends

    def give_back(self, arena: Arena) -> None:
        with self._lock:
            self._lent.pop(arena, None)
            if not arena.is_retired:
                self._free.append(arena)


class Arena:
    """The memory for a run's inputs, outputs and all between."""

    @torch.inference_mode(False)
    def __init__(self, size: int, device: torch.device) -> None:
        self.attachments: weakref.WeakKeyDictionary[Executable, Recent[Attachment]]
        self.attachments = weakref.WeakKeyDictionary()
        self.is_retired = False
        if device.type != "cpu":
            self.bytes = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
        else:
            # Pages cost nothing until they are touched, so there is room for longer sequences.
            private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            self._pages = mmap.mmap(-1, 2 * size + _HUGE_PAGE, private)
            if size >= _HUGE_PAGE:
                with contextlib.suppress(AttributeError, OSError):
                    self._pages.madvise(mmap.MADV_HUGEPAGE)
            self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)
        self.size = len(self.bytes)

    def retire(self, kept: Sequence[torch.Tensor]) -> None:
        """Gives the system back all pages but those of `kept`. No run uses the arena again."""
        self.is_retired, start = True, 0
        spans = sorted((it.data_ptr() - self.bytes.data_ptr(), it.nbytes) for it in kept)
        for offset, size in [*spans, (self.size, 0)]:
            first, end = start + -start % mmap.PAGESIZE, offset - offset % mmap.PAGESIZE
            if first < end:
                self._pages.madvise(mmap.MADV_DONTNEED, first, end - first)
            start = max(start, offset + size)


class Lease:
    """The use of an arena, which ends with the last reference to this."""

    BY_ADDRESS: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()

    def __init__(self, runtime: Runtime, arena: Arena) -> None:
        # A gradient that its user keeps must not keep the other arenas.
        self._runtime, self.arena = weakref.ref(runtime), arena
        self.BY_ADDRESS[arena.bytes.data_ptr()] = self

    def __del__(self) -> None:
        if runtime := self._runtime():
            runtime.give_back(self.arena)

    def lend(self, outputs: Sequence[torch.Tensor]) -> bool:
        """As `Runtime.lend`. Nothing else in the arena is needed any more."""
        runtime = self._runtime()
        return runtime is not None and runtime.lend(self.arena, outputs)

    def shared(self, view: torch.Tensor) -> torch.Tensor:
        """A dense view of a CPU's arena, with a storage of its own that holds this lease."""
        memory: Any = (ctypes.c_char * view.nbytes).from_address(view.data_ptr())
        memory.lease = self
        return torch.frombuffer(memory, dtype=view.dtype).view(view.shape)


class Executable:
    """One plan, or two with a pause between them."""

    def __init__(self, runtime: Runtime, plans: Sequence[_native.Plan]) -> None:
        self.runtime, self.plans = runtime, plans
        self.size = max(plan.arena_bytes for plan in plans)
        self.inputs, self.outputs = plans[0].inputs, plans[0].outputs
        self.states = dict(plans[0].states)

    def lease(self) -> Lease:
        return self.runtime.lease(self.size, is_brief=len(self.plans) == 1)

    def attachments(self, lease: Lease) -> Recent[Attachment]:
        """Those to the leased arena, by the addresses of the states."""
        known = lease.arena.attachments
        return known[self] if self in known else known.setdefault(self, Recent(MOST_ATTACHMENTS))

    def attach(self, lease: Lease, addresses: tuple[int, ...]) -> Attachment:
        """This comes before anything is written to the arena."""
        known = self.attachments(lease)
        return known.get(addresses) or known.put(
            addresses, Attachment(self, lease.arena, addresses)
        )


class Attachment:
    """An executable on one arena and one set of states, with views of its inputs and outputs."""

    @torch.inference_mode(False)
    def __init__(self, executable: Executable, arena: Arena, addresses: tuple[int, ...]) -> None:
        self._engine, self._plan = executable.runtime.engine, executable.plans[0]
        self._device, self.size = executable.runtime.device, executable.size
        self._wait_for_pytorch()
        start = arena.bytes.data_ptr()
        self._parts = [self._engine.attach(plan, start, addresses) for plan in executable.plans]

        def view(offset: int, shape: list[int], name: str) -> torch.Tensor:
            dtype = getattr(torch, name)
            return (
                arena.bytes[offset : offset + math.prod(shape) * dtype.itemsize]
                .view(dtype)
                .view(shape)
            )

        self.inputs = {name: view(*port) for name, port in executable.inputs.items()}
        self.outputs = {name: view(*port) for name, port in executable.outputs.items()}

    def run(self, part: int = 0) -> None:
        self._wait_for_pytorch()
        self._engine.run(self._parts[part])
        if part == 0 and INDEX_CHECKS in self.outputs:
            if failure := self._plan.bad_index(self.outputs[INDEX_CHECKS].tolist()):
                raise _error(*failure)

    def _wait_for_pytorch(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _error(layer: str, index: int, limit: int) -> Exception:
    if not layer.startswith(REQUIREMENT):
        place = f" in `{layer}`" if layer else ""
        return IndexError(f"index {index} is out of range{place}: it must be from 0 to {limit - 1}")
    kind, _, message = layer.removeprefix(REQUIREMENT).partition(" ")
    return getattr(builtins, kind)(message)


def can_borrow(tensor: torch.Tensor, layout: Sequence[int], device: torch.device) -> bool:
    """Whether the engine can work on `tensor` where it lies."""
    alignment = 4 if DEVICES[device.type] == "cpu" else 64
    return (
        tensor.device == device
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and tensor.permute(tuple(layout)).is_contiguous()
        and tensor.data_ptr() != 0
        and tensor.nbytes % 4 == tensor.data_ptr() % alignment == 0
    )


def overlap(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Whether any of `written` may share memory with another of them, or with one of `others`."""
    spans = []
    for tensors, is_written in ((written, True), (others, False)):
        for it in tensors:
            if it.is_contiguous():
                size = it.nbytes
            else:
                steps = zip(it.shape, it.stride(), strict=True)
                size = (1 + sum((size - 1) * step for size, step in steps)) * it.itemsize
            if size:
                spans.append((it.data_ptr(), it.data_ptr() + size, is_written))
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any, end_of_written = max(end_of_any, end), max(end_of_written, end * is_written)
    return False
