"""New tensors, and random numbers. What needs no operand's elements is a constant."""

from collections.abc import Sequence
from typing import Any

import torch

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor
from .reductions import sort
from .registry import rule


def _filled(cx: Context, shape: Sequence[int], value: Any) -> Any:
    if isinstance(value, Tensor | torch.Tensor):
        return cx.tensor(value).expand(shape)
    return torch.full((), value, dtype=cx.dtype).expand(shape)


rule("zeros_like empty_like zero", True)(lambda cx, x, **_: _filled(cx, x.shape, 0))
rule("ones_like", True)(lambda cx, x, **_: _filled(cx, x.shape, 1))
rule("full_like fill.Scalar fill.Tensor", True)(lambda cx, x, it, **_: _filled(cx, x.shape, it))
rule("new_zeros new_empty", True)(lambda cx, x, size, **_: _filled(cx, size, 0))
rule("new_ones", True)(lambda cx, x, size, **_: _filled(cx, size, 1))
rule("new_full", True)(lambda cx, x, size, value, **_: _filled(cx, size, value))


def _drawn(cx: Context, like: Any, kind: str, generator: Any = None, **_: Any) -> Tensor:
    """`uniform` or `normal` numbers, for a shape or in the shape and layout of a tensor."""
    if generator is not None:
        raise Refusal("it draws from a generator of its own")
    draw = getattr(cx.graph, kind)
    if isinstance(like, Tensor):
        return like.like(draw(like.expr.shape, cx.counter()))
    return cx.wrap(draw(list(like), cx.counter()))


rule("rand rand_like")(lambda cx, like, **options: _drawn(cx, like, "uniform", **options))
rule("randn randn_like")(lambda cx, like, **options: _drawn(cx, like, "normal", **options))


@rule("uniform")
def uniform(cx: Context, x: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> Tensor:
    return _drawn(cx, x, "uniform", **options) * (high - low) + low


@rule("normal_")
def normal(cx: Context, x: Tensor, mean: float = 0.0, std: float = 1.0, **options: Any) -> Tensor:
    return _drawn(cx, x, "normal", **options) * std + mean


@rule("bernoulli bernoulli.p bernoulli_.Tensor")
def bernoulli(cx: Context, x: Tensor, p: Any = None, **options: Any) -> Tensor:
    return _drawn(cx, x, "uniform", **options) < (x if p is None else p)


rule("bernoulli_.float")(lambda cx, x, p=0.5, **options: bernoulli(cx, x, p, **options))


@rule("exponential")
def exponential(cx: Context, x: Tensor, rate: float = 1.0, **options: Any) -> Tensor:
    # Drawn in a little, a number is never 0, whose logarithm a Gumbel softmax would take.
    return (-(_drawn(cx, x, "uniform", **options) * (1 - 2**-23) + 2**-24)).apply("log_1p") / -rate


@rule("randperm")
def randperm(cx: Context, count: int, **options: Any) -> Tensor:
    return sort(cx, _drawn(cx, [count], "uniform", **options))[1]


@rule("randint.low")
def randint(cx: Context, low: int, high: int, size: Sequence[int], **options: Any) -> Tensor:
    # A draw has 24 bits, so beyond this some integers would be 1% more likely than others.
    if high - low > 2**17:
        raise Refusal("it draws from more than 2^17 integers")
    return (_drawn(cx, size, "uniform", **options) * (high - low)).cast("int32") + low


rule("randint")(lambda cx, high, size, **options: randint(cx, 0, high, size, **options))
