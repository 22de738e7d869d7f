"""Sums, extremes, norms and orderings along axes.

The engine reduces reals. Those hold integers exactly up to 2²⁴, and a run refuses larger ones.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, concat, where
from .registry import rule

# `topk` takes a pass for each result, and `sort` compares all pairs.
MOST_TOP = 64
MOST_SORTED = 512


def axes_of(x: Tensor, dim: Any) -> Sequence[int]:
    """No axis means all."""
    dims = [dim] if isinstance(dim, int) else dim
    return [x.axis(it) for it in dims] if dims else range(x.ndim)


def _reals(cx: Context, x: Tensor) -> Tensor:
    return cx.within(24, x.float()) if x.dtype == "int32" else x.float()


def _summands(cx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    if cx.dtype.is_floating_point:
        return x.float()
    x = x.cast("int32") if x.dtype == "float32" else x
    if x.dtype != "bool" or x.size >= 2**24:
        cx.within(24, abs(x.float()).sum(axes))
    return x.float()


@rule("sum sum.dim_IntList")
def total(cx: Context, x: Tensor, dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    return _summands(cx, x, axes_of(x, dim)).sum(axes_of(x, dim), keepdim)


@rule("mean mean.dim")
def mean(_: Context, x: Tensor, dim: Any = None, keepdim: bool = False, **__: Any) -> Tensor:
    return x.mean(axes_of(x, dim), keepdim)


@rule("cumsum")
def cumsum(cx: Context, x: Tensor, dim: int, **_: Any) -> Tensor:
    x = _summands(cx, x, axes_of(x, dim))
    return x.like(x.expr.cumsum(x.layout.index(x.axis(dim)))) if x.ndim else x


@rule("cumprod")
def cumprod(cx: Context, x: Tensor, dim: int, **_: Any) -> Tensor:
    """Each round doubles the number of factors that a position has."""
    x, axis, distance = x.float(), x.axis(dim), 1
    while x.ndim and distance < (size := x.shape[axis]):
        later = x.slice(axis, 0, size - distance) * x.slice(axis, distance, size)
        x, distance = concat([x.slice(axis, 0, distance), later], axis), 2 * distance
    return x if cx.dtype.is_floating_point else cx.within(24, x)


@rule("prod prod.dim_int")
def product(
    cx: Context, x: Tensor, dim: int | None = None, keepdim: bool = False, **_: Any
) -> Tensor:
    if dim is None or not x.ndim:
        return cumprod(cx, x.reshape([-1]), 0).select(0, x.size - 1)
    axis = x.axis(dim)
    last = cumprod(cx, x, axis).select(axis, x.shape[axis] - 1)
    return last.unsqueeze(axis) if keepdim else last


@rule("amax max")
def amax(cx: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    # Ties share the gradient equally only if all the axes are reduced at once.
    return _reals(cx, x.with_last(*axes) if len(axes) > 1 else x).max(axes, keepdim)


@rule("amin min")
def amin(cx: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return -amax(cx, -_reals(cx, x), dim, keepdim)


@rule("any any.dim any.dims")
def any_(_: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return x.cast("bool").max([] if dim == [] else axes_of(x, dim), keepdim)


@rule("all all.dim all.dims")
def all_(cx: Context, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return ~any_(cx, ~x, dim, keepdim)


@rule("argmax")
def argmax(cx: Context, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None or not x.ndim:
        return argmax(cx, x.reshape([-1]), 0).reshape([1] * x.ndim * keepdim)
    axis = x.axis(dim)
    found = _reals(cx, x).expr.argmax(x.layout.index(axis))
    kept = x.like(found.reshape([1 if it == axis else x.shape[it] for it in x.layout]))
    return kept if keepdim else kept.squeeze(axis)


@rule("argmin")
def argmin(cx: Context, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(cx, -_reals(cx, x), dim, keepdim)


def positions(cx: Context, x: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, in a shape that broadcasts to that of `x`."""
    return cx.tensor(torch.arange(x.shape[axis]).view(-1, *[1] * (x.ndim - 1 - axis)))


@rule("max.dim")
def max_along(cx: Context, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Of ties, only the first gets the gradient."""
    if not x.ndim:
        return x, cx.tensor(0)
    axis = x.axis(dim)
    first = argmax(cx, x, axis, True)
    values = where(positions(cx, x, axis).equal(first), x.float(), 0.0).sum([axis], keepdim)
    return values, first if keepdim else first.squeeze(axis)


@rule("min.dim")
def min_along(cx: Context, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    values, first = max_along(cx, -_reals(cx, x), dim, keepdim)
    return -values, first


@rule("topk")
def topk(
    cx: Context, x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True
) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, cx.tensor(0)
    axis = x.axis(dim)
    if not 0 < k <= min(MOST_TOP, x.shape[axis]):
        raise Refusal(f"it takes 1 to {MOST_TOP} results, not {k}")
    # With the least real in the place of −∞, an element that is taken is below all the others.
    keys = _reals(cx, x if largest else -x.float()).detach()
    keys = keys.apply("maximum", torch.finfo(torch.float32).min)
    values, indices = [], []
    for _turn in range(k):
        indices.append(argmax(cx, keys, axis, True))
        is_taken = positions(cx, x, axis).equal(indices[-1])
        values.append(where(is_taken, x.float(), 0.0).sum([axis], True))
        keys = where(is_taken, -math.inf, keys)
    return concat(values, axis), concat(indices, axis)


@rule("sort sort.stable")
def sort(
    cx: Context, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Tensor, Tensor]:
    """An element's place is the number of those that come before it. NaN is the largest."""
    if not x.ndim:
        return x, cx.tensor(0)
    axis, last = x.axis(dim), x.ndim - 1
    if (size := x.shape[axis]) > MOST_SORTED:
        raise Refusal(f"it sorts up to {MOST_SORTED} elements, not {size}")
    rows = _reals(cx, x).transpose(axis, last)
    own, other = rows.unsqueeze(-1), rows.unsqueeze(-2)
    own, other = (other, own) if descending else (own, other)

    def exceeds(a: Tensor, b: Tensor) -> Tensor:
        return (a > b) | (a.differs(a) & b.equal(b))

    is_earlier = cx.tensor(torch.ones(size, size, dtype=torch.bool).tril(-1))
    places = where(is_earlier, ~exceeds(other, own), exceeds(own, other)).sum([last + 1])
    is_source = places.unsqueeze(-2).equal(cx.tensor(torch.arange(size).unsqueeze(1)))
    values, indices = (
        where(is_source, it, 0.0).sum([last + 1]).transpose(axis, last)
        for it in (rows.unsqueeze(-2), cx.tensor(torch.arange(size).float()))
    )
    return values, indices


@rule("var_mean.correction")
def var_mean(
    _: Context, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = axes_of(x, dim)
    average = x.mean(axes, True)
    squares = ((x - average) * (x - average)).sum(axes, keepdim)
    count = x.size // average.size - (1 if correction is None else correction)
    return squares / max(count, 0), average.reshape(squares.shape)


@rule("std_mean.correction")
def std_mean(cx: Context, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, average = var_mean(cx, *args, **kwargs)
    return _root(variance, 2), average


rule("var.correction")(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


def _root(x: Tensor, degree: float) -> Tensor:
    """Its slope at zero is infinite, where PyTorch's norms have a gradient of zero."""
    safe = where(x.equal(0), 1.0, x)
    return where(x.equal(0), 0.0, safe.like(safe.expr.powf(1 / degree)))


@rule("linalg_vector_norm")
def vector_norm(
    cx: Context, x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Tensor:
    axes = axes_of(x, dim)
    if ord in (math.inf, -math.inf):
        return (amax if ord > 0 else amin)(cx, abs(x), dim, keepdim)
    if ord in (0, 1):
        return (abs(x) if ord else x.differs(0)).sum(axes, keepdim)
    if ord == 2:
        return _root((x * x).sum(axes, keepdim), 2)
    powers = _root(abs(x), 1 / ord) if ord > 0 else abs(x).apply("pow", ord)
    return _root(powers.sum(axes, keepdim), ord)


@rule("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype")
def norm(cx: Context, x: Tensor, p: Any = 2, *args: Any, **kwargs: Any) -> Tensor:
    return vector_norm(cx, x, 2 if p is None else p, *args, **kwargs)


@rule("logsumexp")
def logsumexp(_: Context, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    axes = axes_of(x, dim)
    largest = x.float().detach().max(axes, True)
    largest = where(abs(largest).equal(math.inf), 0.0, largest)
    sums = (x - largest).apply("exp").sum(axes, keepdim)
    return sums.apply("log") + largest.reshape(sums.shape)
