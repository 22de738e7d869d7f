"""Sums of arrays between processes, in place and in the background."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from . import _native

if TYPE_CHECKING:
    import torch as _torch

    from ._nccl import Nccl

    _Tensor: TypeAlias = NDArray[np.float32] | _torch.Tensor

DEFAULT_LIMIT = 1 << 20


@dataclass(frozen=True)
class IdHolder:
    """The name by which the processes of one machine meet. Make one, and hand it to them all."""

    id: str = field(default_factory=_native.random_group)


class Communicator:
    """One rank's end of a group.

    Every call sums float32 arrays or tensors over all ranks, in place. They must be left alone
    until `wait`. All ranks make the same calls in the same order.
    """

    @overload
    def __init__(self, limit: int = ..., *, timeout: float = ...) -> None: ...

    @overload
    def __init__(
        self,
        local_rank: int,
        world_size: int,
        holder: IdHolder,
        limit: int = ...,
        *,
        timeout: float = ...,
    ) -> None: ...

    def __init__(self, *given: Any, timeout: float = 600.0, **named: Any) -> None:
        """Joins the ranks of `mpirun`, `srun` or `torchrun`, or those that share `holder`.

        Arrays of one call that together hold up to `limit` values travel as one. `timeout` is the
        seconds to wait for a rank that hangs.
        """
        has_place = len(given) > 1 or "holder" in named
        place, limit = (_given_place if has_place else _launchers_place)(*given, **named)
        if limit < 0:
            raise ValueError(f"limit is a number of values, not {limit}")
        self._world = _native.World(place, limit, timeout)
        self._started: list[_native.Pending] = []
        self._collected: list[Any] = []
        self._nccl: Nccl | None = None

    @property
    def global_rank(self) -> int:
        return self._world.rank

    @property
    def local_rank(self) -> int:
        """This rank's number among those on its machine."""
        return self._world.local_rank

    @property
    def world_size(self) -> int:
        return self._world.size

    @property
    def transport(self) -> str:
        """What arrays on the CPU travel by: `shm`, `mpi`, or `none` for one rank."""
        return self._world.transport

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent that way."""
        return self._world.bytes_sent

    def synch(self, tensor: _Tensor) -> None:
        """Sums one array."""
        self._start([_checked(tensor)], "none")

    def fused_synch(self, tensors: Iterable[_Tensor], send: bool = True) -> None:
        """Sums several. Without `send`, they are only collected for the next fused call."""
        self._fuse(tensors, "none", send)

    def synch_half(self, tensor: _Tensor) -> None:
        """Sums one array, which travels as f16. Scaling keeps the sum from overflowing."""
        self._start([_checked(tensor)], "f16")

    def fused_synch_half(self, tensors: Iterable[_Tensor], send: bool = True) -> None:
        """The same for several."""
        self._fuse(tensors, "f16", send)

    @overload
    def sparsification(self, tensor: _Tensor, /, threshold: float, top_k: bool = ...) -> None: ...

    @overload
    def sparsification(
        self, tensor: _Tensor, /, accumulation: _Tensor, threshold: float, top_k: bool = ...
    ) -> None: ...

    def sparsification(self, tensor: _Tensor, /, *given: Any, **named: Any) -> None:
        """Sums only each rank's values of at least `threshold` in size; with `top_k`, that fraction
        of its largest. `accumulation` is added first, and then takes what was left out.
        """
        self._start([_checked(tensor)], *_sparsity(given, named))

    @overload
    def fused_sparsification(
        self, tensors: Iterable[_Tensor], /, threshold: float, top_k: bool = ...
    ) -> None: ...

    @overload
    def fused_sparsification(
        self,
        tensors: Iterable[_Tensor],
        /,
        accumulation: _Tensor,
        threshold: float,
        top_k: bool = ...,
    ) -> None: ...

    def fused_sparsification(
        self, tensors: Iterable[_Tensor], /, *given: Any, **named: Any
    ) -> None:
        """The same for several arrays as if they were one, which `accumulation` is as long as."""
        compression, accumulation = _sparsity(given, named)
        self._fuse(tensors, compression, True, accumulation)

    def wait(self) -> None:
        """Completes all the sums that have been started, and raises the first one's error."""
        failures = []
        while self._started:
            try:
                self._started[0].wait()
            except (ValueError, _native.Error) as failure:
                failures.append(failure)
            del self._started[0]
        if self._nccl:
            self._nccl.wait()
        if failures:
            raise failures[0]

    def close(self) -> None:
        """Waits, and leaves the group."""
        try:
            self.wait()
        finally:
            self._nccl = None
            self._world.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        # After an exception the others may never make the calls that a wait would need.
        if raised is None:
            self.close()
        else:
            self._world.cancel()

    # Apache SINGA's spellings.
    fusedSynch = fused_synch
    synchHalf = synch_half
    fusedSynchHalf = fused_synch_half
    fusedSparsification = fused_sparsification

    def _fuse(
        self, tensors: Iterable[_Tensor], compression: str, send: bool, accumulation: Any = None
    ) -> None:
        if hasattr(tensors, "shape"):
            raise TypeError("a fused call takes a list of arrays, not one array")
        # SINGA's optimiser collects each gradient, and then names them all again to send them.
        known = {_span(it) for it in self._collected}
        self._collected += [it for it in map(_checked, tensors) if _span(it) not in known]
        if send:
            collected, self._collected = self._collected, []
            self._start(collected, compression, accumulation)

    def _start(self, tensors: list[Any], compression: str, accumulation: Any = None) -> None:
        everything = [*tensors, *([] if accumulation is None else [accumulation])]
        values = sum(_span(it)[1] for it in tensors)
        if accumulation is not None and (kept := _span(accumulation)[1]) != values:
            raise ValueError(f"the accumulation has {kept} values, and the arrays {values}")
        places = {"cpu" if isinstance(it, np.ndarray) else str(it.device) for it in everything}
        if len(places) > 1:
            raise ValueError(f"the arrays of a call must be on one device, not on {sorted(places)}")
        if places <= {"cpu"}:
            self._started.append(self._world.start(tensors, compression, accumulation))
            return
        from ._nccl import Nccl

        self._nccl = self._nccl or Nccl(self._world, everything[0].device)
        self._nccl.start(tensors, compression, accumulation)


Joining = tuple[tuple[int, int, str] | None, int]


def _launchers_place(limit: int = DEFAULT_LIMIT) -> Joining:
    return None, limit


def _given_place(
    local_rank: int, world_size: int, holder: IdHolder, limit: int = DEFAULT_LIMIT
) -> Joining:
    if not isinstance(holder, IdHolder):
        raise TypeError(f"holder is a shardwise.IdHolder, not {type(holder).__name__}")
    if not 0 <= local_rank < world_size:
        raise ValueError(f"there is no rank {local_rank} among {world_size}")
    return (local_rank, world_size, holder.id), limit


def _sparsity(given: tuple[Any, ...], named: dict[str, Any]) -> tuple[str, Any]:
    """The compression and the accumulation, which comes first or not at all."""

    def sparsification(accumulation: Any, threshold: float, top_k: bool = False) -> tuple[str, Any]:
        compression = f"{'topk' if top_k else 'threshold'}:{float(threshold)}"
        _native.check_compression(compression)
        return compression, None if accumulation is None else _checked(accumulation)

    if given and (given[0] is None or np.ndim(given[0]) > 0):
        return sparsification(*given, **named)
    return sparsification(named.pop("accumulation", None), *given, **named)


def _checked(tensor: Any) -> Any:
    """A flat view of the same memory: a tensor if it is on a GPU, and otherwise an array."""
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
            raise TypeError(f"a tensor must be dense float32, not {tensor.layout} {tensor.dtype}")
        if not tensor.is_contiguous():
            raise ValueError("the tensor is not contiguous, so it cannot be summed in place")
        if tensor.is_cuda:
            return tensor.detach().view(-1)
        if not tensor.is_cpu:
            raise ValueError(f"a tensor must be on the CPU or on CUDA, not on {tensor.device}")
        tensor = tensor.detach().numpy()
    if not isinstance(tensor, np.ndarray):
        raise TypeError(f"expected a NumPy array or a PyTorch tensor, not {type(tensor).__name__}")
    if tensor.dtype != np.float32:
        raise TypeError(f"an array must be float32, not {tensor.dtype}")
    if not tensor.flags.writeable:
        raise ValueError("the array is read-only, so it cannot be summed in place")
    if not (tensor.flags.c_contiguous and tensor.flags.aligned):
        raise ValueError("the array is not contiguous and aligned, so it cannot be summed in place")
    return np.asarray(tensor).reshape(-1)


def _span(flat: Any) -> tuple[int, int]:
    return flat.ctypes.data if isinstance(flat, np.ndarray) else flat.data_ptr(), len(flat)
