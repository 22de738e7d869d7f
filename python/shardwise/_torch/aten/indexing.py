"""Reading and writing at positions that are themselves tensors. A run refuses any out of range."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, broadcast_shape, concat, where
from .registry import rule


@rule("embedding")
def embedding(
    cx: Context,
    weight: Tensor,
    ids: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if scale_grad_by_freq or sparse:
        raise Refusal("its gradient is sparse, or scaled by frequency")
    table = (weight.stored or weight).arranged()
    rows = cx.wrap(table.apply("lookup", ids.expr), (*ids.layout, ids.ndim))
    return (
        rows
        if padding_idx < 0
        else where(ids.equal(padding_idx).unsqueeze(-1), rows.detach(), rows)
    )


@rule("index_select")
def index_select(_: Context, x: Tensor, dim: int, ids: Tensor) -> Tensor:
    taken = x.with_rank(max(x.ndim, 1)).take(x.axis(dim), ids.reshape([-1]))
    return taken if x.ndim else taken.reshape([])


def _corner(x: Tensor, ids: Tensor, but: int | None = None) -> Tensor:
    """As much of `x` as `ids` spans, on all axes `but` one."""
    for axis, size in enumerate(ids.shape):
        x = x if axis == but else x.slice(axis, 0, size)
    return x


def _vectors(*tensors: Tensor) -> list[Tensor]:
    return [it.with_rank(max(it.ndim, 1)) for it in tensors]


@rule("gather")
def gather(cx: Context, x: Tensor, dim: int, ids: Tensor, **_: Any) -> Tensor:
    axis, shape, (x, ids) = x.axis(dim), ids.shape, _vectors(x, ids)
    return cx.wrap(_corner(x, ids, axis).arranged().gather(axis, ids.arranged())).reshape(shape)


def _scattered(cx: Context, shape: Sequence[int], dim: int, ids: Tensor, values: Any) -> Tensor:
    """A tensor of `shape`: each element is the sum of the `values` that `ids` send there."""
    ids, values = _vectors(ids, cx.tensor(values))
    sizes = list(shape) or [1]
    axis = dim % len(sizes)
    spanned = [size if it == axis else ids.shape[it] for it, size in enumerate(sizes)]
    values = values.expand(ids.shape) if values.size == 1 else _corner(values, ids)
    if values.dtype == "int32":
        cx.within(24, abs(values.float()).sum([axis]))
    sums = cx.tensor(0.0).expand(spanned).expr.scatter_add(axis, ids.arranged(), values.arranged())
    for other, size in enumerate(sizes):
        sums = sums.pad(other, (0, size - spanned[other]), 0.0)
    return cx.wrap(sums).reshape(shape)


def _replaced(cx: Context, x: Tensor, counts: Tensor, sums: Tensor) -> Tensor:
    cause = "it writes to one position twice, and PyTorch leaves open which value stays"
    cx.forbid(counts > 1, IndexError, cause)
    return where(counts > 0, sums.cast(x.dtype), x)


@rule("scatter_add")
def scatter_add(cx: Context, x: Tensor, dim: int, ids: Tensor, values: Any) -> Tensor:
    return x + _scattered(cx, x.shape, dim, ids, values).cast(x.dtype)


@rule("scatter.src scatter.value")
def scatter(cx: Context, x: Tensor, dim: int, ids: Tensor, values: Any) -> Tensor:
    counts = _scattered(cx, x.shape, dim, ids, 1.0)
    if not isinstance(values, Tensor) or values.smallest.size == 1:
        value = cx.tensor(values).smallest.reshape([])
        return where(counts > 0, value.cast(x.dtype), x)
    return _replaced(cx, x, counts, _scattered(cx, x.shape, dim, ids, values))


def _flattened(cx: Context, x: Tensor, indices: Sequence[Any]) -> tuple[list[int], int, Tensor]:
    """An order of the axes in which the indexed ones are together, where those start, and the
    position among them of each element. NumPy puts them first unless they were together already.
    """
    axes = [axis for axis, ids in enumerate(indices) if ids is not None]
    if any(indices[axis].dtype != "int32" for axis in axes):
        raise Refusal("the shape of what a mask selects depends on its elements")
    flat: Any = None
    for axis in axes:
        ids, size = indices[axis], x.shape[axis]
        if ids.known is None or not -size <= ids.known.min() <= ids.known.max() < size:
            cause = f"an index is out of bounds for an axis of size {size}"
            cx.forbid((ids < -size) | (ids >= size), IndexError, cause)
        ids = ids % size if ids.known is None else cx.tensor(ids.known % size)
        flat = ids if flat is None else flat * size + ids
    start = axes[0] if axes == list(range(axes[0], axes[-1] + 1)) else 0
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return [*others[:start], *axes, *others[start:]], start, flat


@rule("index.Tensor _unsafe_index.Tensor")
def index(cx: Context, x: Tensor, indices: Sequence[Any]) -> Tensor:
    order, start, flat = _flattened(cx, x, indices)
    x, end = x.permute(order), start + sum(it is not None for it in indices)
    before, after = x.shape[:start], x.shape[end:]
    rows = x.reshape((*before, -1, *after)).take(start, flat.reshape([-1]))
    return rows.reshape((*before, *flat.shape, *after))


@rule("index_put _unsafe_index_put")
def index_put(
    cx: Context, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    given = [it for it in indices if it is not None]
    if len(given) == 1 and given[0].dtype == "bool" and values.size == 1:
        mask, value = given[0], values.reshape([]).cast(x.dtype)
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - mask.ndim - len(indices) + 1))
        return where(mask, x + value if accumulate else value, x)
    order, start, flat = _flattened(cx, x, indices)
    moved, end = x.permute(order), start + len(given)
    before, after = moved.shape[:start], moved.shape[end:]
    shape = broadcast_shape([(*before, *flat.shape, *after), values.shape])
    sizes = [math.prod(before), math.prod(moved.shape[start:end]), math.prod(after)]
    ids = flat.reshape([1, -1, 1])
    spread = values.expand(shape).reshape([sizes[0], flat.size, sizes[2]])
    sums = _scattered(cx, sizes, 1, ids.expand(spread.shape), spread)
    rows, counts = moved.reshape(sizes), _scattered(cx, [1, sizes[1], 1], 1, ids, 1.0)
    if accumulate:
        rows = rows + sums.cast(x.dtype)
    elif values.size == 1:
        rows = where(counts > 0, values.reshape([]).cast(x.dtype), rows)
    else:
        rows = _replaced(cx, rows, counts, sums)
    return rows.reshape(moved.shape).permute([order.index(axis) for axis in range(x.ndim)])


@rule("one_hot")
def one_hot(cx: Context, labels: Tensor, classes: int) -> Tensor:
    cx.forbid((labels < 0) | (labels >= classes), IndexError, f"a label is outside 0..{classes}")
    return labels.unsqueeze(-1).equal(cx.tensor(torch.arange(classes)))


@rule("slice_scatter")
def slice_scatter(
    cx: Context,
    x: Tensor,
    new: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> Tensor:
    sources = torch.arange(x.shape[dim])
    sources[start:end:step] = torch.arange(new.shape[dim]) + x.shape[dim]
    return concat([x, new], x.axis(dim)).take(x.axis(dim), cx.tensor(sources))
