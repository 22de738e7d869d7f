"""Views, copies, casts, joins and padding."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, concat, where
from .registry import rule

_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}

rule("alias clone contiguous lift_fresh_copy")(lambda _, x, **__: x)
rule("detach")(lambda _, x: x.detach())
rule("view reshape _unsafe_view")(lambda _, x, shape: x.reshape(shape))
rule("unsqueeze")(lambda _, x, dim: x.unsqueeze(dim))
rule("permute")(lambda _, x, dims: x.permute([x.axis(it) for it in dims]))
rule("transpose.int")(lambda _, x, first, second: x.transpose(first, second))
rule("t")(lambda _, x: x.transpose(0, -1))


@rule("to.dtype to.device to.dtype_layout to.other type_as _to_copy", True)
def convert(cx: Context, x: Any, *_: Any, **__: Any) -> Any:
    """Under mixed precision the engine itself chooses what is stored in 16 bits."""
    if isinstance(x, Tensor) and cx.dtype in _HALVES and cx.precision == "f32":
        return x.cast(_HALVES[cx.dtype]).float()
    if isinstance(x, Tensor) and cx.dtype == torch.int64 and x.dtype == "float32":
        cx.within(31, x.detach())
    return x


@rule("copy")
def copy(cx: Context, target: Tensor, source: Any, _: bool = False) -> Tensor:
    return convert(cx, cx.tensor(source)).expand(target.shape)


@rule("flatten.using_ints")
def flatten(_: Context, x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return x.reshape([*x.shape[: x.axis(start_dim)], -1, *x.shape[x.axis(end_dim) + 1 :]])


@rule("squeeze squeeze.dim squeeze.dims")
def squeeze(_: Context, x: Tensor, dim: Any = None) -> Tensor:
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze(*(x.axis(it) for it in dims if x.ndim and x.shape[it] == 1))


@rule("expand")
def expand(_: Context, x: Tensor, size: Sequence[int], **__: Any) -> Tensor:
    own = (1,) * (len(size) - x.ndim) + x.shape
    return x.expand([old if new == -1 else new for old, new in zip(own, size, strict=True)])


@rule("repeat")
def repeat(_: Context, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.with_rank(len(repeats))
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = x.expand((*before, count, *after))
        elif count != 1:
            x = (
                x.unsqueeze(axis)
                .expand((*before, count, size, *after))
                .reshape((*before, -1, *after))
            )
    return x


@rule("slice.Tensor")
def part(
    _: Context, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    axis = x.axis(dim)
    taken = range(x.shape[axis])[start:end:step]
    if not taken:
        return torch.empty([0 if it == axis else size for it, size in enumerate(x.shape)])
    return x.slice(axis, taken[0], taken[-1] + 1, step)


@rule("select.int")
def select(_: Context, x: Tensor, dim: int, index: int) -> Tensor:
    if not -x.shape[dim] <= index < x.shape[dim]:
        raise Refusal(f"an axis of size {x.shape[dim]} has no position {index}")
    return x.select(x.axis(dim), index % x.shape[dim])


@rule("unbind.int")
def unbind(_: Context, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(x.axis(dim), index) for index in range(x.shape[dim])]


@rule("split_with_sizes split.Tensor split.sizes")
def split(cx: Context, x: Tensor, sizes: Any, dim: int = 0) -> list[Any]:
    if isinstance(sizes, int):
        return [part(cx, x, dim, at, at + sizes) for at in range(0, x.shape[dim], sizes)]
    if sum(sizes) != x.shape[dim]:
        raise Refusal(f"{sizes} do not add up to {x.shape[dim]}")
    return [
        part(cx, x, dim, end - size, end)
        for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@rule("cat", takes_constants=True)
def cat(cx: Context, tensors: Sequence[Any], dim: int = 0) -> Tensor:
    parts = [cx.tensor(it) for it in tensors if math.prod(it.shape)]
    return concat(parts, parts[0].axis(dim))


@rule("stack")
def stack(cx: Context, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(cx, [it.unsqueeze(dim) for it in tensors], dim)


@rule("flip")
def flip(cx: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = x.take(x.axis(dim), cx.tensor(torch.arange(x.shape[dim]).flip(0)))
    return x


@rule("roll")
def roll(cx: Context, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(cx, x.reshape([-1]), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        x = cat(cx, [part(cx, x, dim, cut), part(cx, x, dim, 0, cut)], dim)
    return x


def _triangle(cx: Context, x: Tensor, kept: torch.Tensor) -> Tensor:
    return where(cx.tensor(kept), x, cx.tensor(0).cast(x.dtype))


rule("tril")(lambda cx, x, k=0: _triangle(cx, x, torch.ones(x.shape[-2:]).tril(k).bool()))
rule("triu")(lambda cx, x, k=0: _triangle(cx, x, torch.ones(x.shape[-2:]).triu(k).bool()))


@rule("unfold")
def unfold(cx: Context, x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape([size])
    axis = x.axis(dimension)
    ids = torch.arange(x.shape[axis]).unfold(0, size, step)
    windows = x.take(axis, cx.tensor(ids.flatten()))
    windows = windows.reshape((*x.shape[:axis], *ids.shape, *x.shape[axis + 1 :]))
    return windows.permute([*(it for it in range(windows.ndim) if it != axis + 1), axis + 1])


@rule("diagonal")
def diagonal(cx: Context, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    pair = [x.axis(dim1), x.axis(dim2)]
    x = x.permute([*(axis for axis in range(x.ndim) if axis not in pair), *pair])
    ids = torch.arange(math.prod(x.shape[-2:])).view(x.shape[-2:]).diagonal(offset)
    return x.reshape((*x.shape[:-2], -1)).take(x.ndim - 2, cx.tensor(ids))


@rule("pad")
def pad(
    cx: Context, x: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Tensor:
    for pair, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = x.ndim - 1 - pair
        if mode != "constant":
            line = torch.arange(x.shape[axis], dtype=torch.float64).view(1, 1, -1)
            ids = torch.nn.functional.pad(line, (before, after), mode).view(-1).long()
            x = x.take(axis, cx.tensor(ids)) if before or after else x
            continue
        if x.dtype != "float32" and abs(value or 0) > 2**24:
            raise Refusal("integers can be padded with values of up to 2^24")
        margins = (max(before, 0), max(after, 0))
        x = x.like(x.expr.pad(x.layout.index(axis), margins, value or 0))
        x = x.slice(axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x


rule("constant_pad_nd")(lambda cx, x, margins, value=0: pad(cx, x, margins, value=value))
