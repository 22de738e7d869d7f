"""Compressed sums in PyTorch's operations, for tensors that travel by NCCL or a process group.

Like the native ones, they add in float32 and give every rank the same bits.
"""

import math
from typing import Protocol

import torch

F16_BLOCK = 1 << 12
# A block's largest value is scaled to below 2 to this power.
F16_TOP_EXPONENT = 15


class Wire(Protocol):
    """Collectives on contiguous tensors."""

    size: int

    def wait(self) -> None:
        """Comes before a result is read on the host, which would wait for a dead rank for ever."""

    def sum(self, values: torch.Tensor) -> None:
        """Sums float32 values in place."""

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """A row of bytes from each rank."""

    def transpose(self, rows: torch.Tensor) -> torch.Tensor:
        """Sends each rank its row of bytes, and returns one from each."""


def sum_over(wire: Wire, values: torch.Tensor, compression: str, kept: torch.Tensor | None) -> None:
    """Sums flat `values` in place. `kept` is added first, and then takes what was not sent."""
    if len(values) == 0:
        return
    if kept is not None:
        values += kept
    kind, _, amount = compression.partition(":")
    if kind in ("f16", "bf16"):
        _sum_narrow(wire, values, kind, kept)
    elif kind in ("threshold", "topk"):
        _sum_sparse(wire, values, kind, float(amount), kept)
    else:
        wire.sum(values)


def _narrow(rows: torch.Tensor, kind: str) -> torch.Tensor:
    """Rows of whole blocks as bytes: each block's scale, and then 16 bits for each value."""
    blocks = rows.view(len(rows), -1, F16_BLOCK)
    scales = torch.ones_like(blocks[..., :1])
    if kind == "f16":
        largest = blocks.abs().nan_to_num(0, 0, 0).amax(2, keepdim=True)
        scales = torch.ldexp(
            scales, (torch.frexp(largest).exponent - F16_TOP_EXPONENT).clamp(min=-126)
        )
    halves = (blocks / scales).to(torch.float16 if kind == "f16" else torch.bfloat16)
    return torch.cat([it.flatten(1).view(torch.uint8) for it in (scales, halves)], 1)


def _widen(rows: torch.Tensor, kind: str) -> torch.Tensor:
    blocks = rows.shape[1] // (4 + 2 * F16_BLOCK)
    scales = rows[:, : 4 * blocks].view(torch.float32)
    halves = rows[:, 4 * blocks :].view(torch.float16 if kind == "f16" else torch.bfloat16)
    return (halves.reshape(len(rows), blocks, F16_BLOCK) * scales[..., None]).flatten(1)


def _sum_narrow(wire: Wire, values: torch.Tensor, kind: str, kept: torch.Tensor | None) -> None:
    """Each rank adds up one part in f32, and the totals go back as 16 bits too."""
    padded = torch.nn.functional.pad(values, (0, -len(values) % (wire.size * F16_BLOCK)))
    sent = _narrow(padded.view(wire.size, -1), kind)
    if kept is not None:
        kept.copy_((values - _widen(sent, kind).flatten()[: len(values)]).nan_to_num(0, 0, 0))
    total = _widen(wire.transpose(sent), kind).sum(0, keepdim=True)
    values.copy_(_widen(wire.gather(_narrow(total, kind)[0]), kind).flatten()[: len(values)])


def _sum_sparse(
    wire: Wire, values: torch.Tensor, kind: str, amount: float, kept: torch.Tensor | None
) -> None:
    if len(values) >= 2**31:
        raise ValueError(f"a sparsified tensor has fewer than 2³¹ values, not {len(values)}")
    if kind == "topk":
        places = values.abs().topk(math.ceil(amount * len(values)), sorted=False).indices
    else:
        wire.wait()
        # NaN is sent, so that every rank sees it.
        places = (~(values.abs() < amount)).nonzero()[:, 0]
    own = torch.full([1], len(places), device=values.device)
    everyones = wire.gather(own.view(torch.uint8))
    wire.wait()
    counts = everyones.view(own.dtype)[:, 0].tolist()
    pairs = torch.zeros(max(*counts, 1), 2, dtype=torch.int32, device=values.device)
    pairs[: len(places)] = torch.stack([places.int(), values[places].view(torch.int32)], 1)
    if kept is not None:
        # One overflowed step must not spoil all later ones.
        kept.copy_(values).index_fill_(0, places, 0).nan_to_num_(0, 0, 0)

    gathered = wire.gather(pairs.view(torch.uint8).flatten()).view(torch.int32)
    values.zero_()
    for theirs, count in zip(gathered.view(wire.size, -1, 2), counts, strict=True):
        values.index_add_(0, theirs[:count, 0], theirs.view(torch.float32)[:count, 1])
