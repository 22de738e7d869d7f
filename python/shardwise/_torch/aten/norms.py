"""Batch, layer, RMS, group and instance norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._native import Expr
from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor
from .registry import rule


def _vector(given: Tensor | None) -> Expr | None:
    return None if given is None else given.reshape([-1]).expr


@rule("batch_norm")
def batch_norm(
    cx: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    x = x.with_last(1)
    mean, variance = running_mean, running_var
    if training:
        count = x.size // x.shape[1]
        if count == 1:
            raise Refusal("it has one value in each channel")
        mean, variance = map(cx.wrap, x.expr.moments())
        found = [(running_mean, mean), (running_var, variance * (count / (count - 1)))]
        cx.next_statistics = [old * (1 - momentum) + new * momentum for old, new in found if old]
    scale = (variance + eps).apply("rsqrt")
    scale = scale * weight if weight else scale
    shift = bias or cx.tensor(0.0).expand(scale.shape)
    return x.like(x.expr.normalize(mean.expr, scale.expr, shift.expr))


def _by_rows(x: Tensor, shape: Sequence[int], norm: Any) -> Tensor:
    """Applies a norm of the last axis to the last axes, which have `shape`."""
    rows = x.reshape((*x.shape[: x.ndim - len(shape)], math.prod(shape)))
    rows = rows.with_last(rows.ndim - 1)
    return rows.like(norm(rows.expr)).reshape(x.shape)


@rule("layer_norm")
def layer_norm(
    _: Context,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    __: bool = True,
) -> Tensor:
    return _by_rows(x, shape, lambda rows: rows.layer_norm(_vector(weight), _vector(bias), eps))


@rule("rms_norm")
def rms_norm(
    _: Context, x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _by_rows(x, shape, lambda rows: rows.rms_norm(_vector(weight), eps))


@rule("group_norm")
def group_norm(
    _: Context,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    __: bool = True,
) -> Tensor:
    x = x.laid_out([0, *(axis for axis in x.layout if axis > 1), 1])
    return x.like(x.expr.group_norm(groups, _vector(weight), _vector(bias), eps))


@rule("instance_norm")
def instance_norm(
    cx: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(cx, x, weight, bias, running_mean, running_var, False, momentum, eps, _)
    sides, count = range(2, x.ndim), math.prod(x.shape[2:])
    centered = x - x.mean(sides, True)
    variance = (centered * centered).sum(sides) / max(count - 1, 1)
    found = [(running_mean, x.mean(sides)), (running_var, variance)]
    cx.next_statistics = [
        old * (1 - momentum) + new.mean([0]) * momentum for old, new in found if old
    ]
    return group_norm(cx, x, x.shape[1], weight, bias, eps)
