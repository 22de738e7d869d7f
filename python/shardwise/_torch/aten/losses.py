"""Losses."""

import math

from ..context import Context
from ..tensor import Tensor, where
from .indexing import gather
from .registry import rule

# ATen's numbers for them.
NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


@rule("cross_entropy_loss")
def cross_entropy(
    cx: Context,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    if logits.ndim == 1:
        target = target.unsqueeze(0) if target.dtype == "float32" else target.reshape([1])
        options = weight, reduction, ignore_index, label_smoothing
        return cross_entropy(cx, logits.unsqueeze(0), target, *options).reshape([])
    logits = logits.with_last(1)
    rows = [axis - (axis > 1) for axis in logits.layout[:-1]]
    losses = logits.expr.cross_entropy(
        target.arranged(logits.layout if target.dtype == "float32" else rows),
        ("none", "mean", "sum")[reduction],
        ignore_index,
        weight.expr if weight else None,
        label_smoothing,
    )
    return cx.wrap(losses, rows if reduction == NONE else None)


@rule("nll_loss_nd nll_loss nll_loss2d")
def nll_loss(
    cx: Context,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
) -> Tensor:
    if x.ndim == 1:
        options = weight, reduction, ignore_index
        return nll_loss(cx, x.unsqueeze(0), target.reshape([1]), *options).reshape([])
    counts = target.differs(ignore_index)
    labels = where(counts, target, 0)
    weights = counts.float()
    if weight:
        weights = weights * weight.detach().take(0, labels.reshape([-1])).reshape(labels.shape)
    losses = where(counts, -gather(cx, x, 1, labels.unsqueeze(1)).squeeze(1) * weights, 0.0)
    if reduction != MEAN:
        return _reduced(losses, reduction)
    # With nothing to count the mean is NaN, which so stays out of the gradients.
    total = weights.sum()
    return losses.sum() / (total + ~total) + 0.0 / total


@rule("mse_loss")
def mse_loss(_: Context, x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduced((x - target) * (x - target), reduction)


@rule("smooth_l1_loss")
def smooth_l1_loss(
    _: Context, x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0
) -> Tensor:
    distance = abs(x - target)
    near = distance * distance * (0.5 / beta) if beta else distance
    return _reduced(where(distance < beta, near, distance - 0.5 * beta), reduction)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    _: Context,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    pos_weight: Tensor | None = None,
    reduction: int = MEAN,
) -> Tensor:
    positive = target * pos_weight if pos_weight else target
    losses = positive * (-x).apply("softplus") + (1.0 - target) * x.apply("softplus")
    return _reduced(losses * weight if weight else losses, reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    cx: Context, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    for name, it in (("input", x), ("target", target)):
        cx.forbid(
            ~((it >= 0) & (it <= 1)), RuntimeError, f"an element of its {name} is outside 0..1"
        )
    # PyTorch bounds the logarithms, and the gradient by a formula of its own.
    p = x.detach()
    log_yes, log_no = (it.apply("maximum", -100.0) for it in (p.apply("log"), (-p).apply("log_1p")))
    slope = (p - target.detach()) / (p * (1.0 - p)).apply("maximum", 1e-12)
    losses = (target - 1.0) * log_no - target * log_yes + (x - p) * slope
    return _reduced(losses * weight if weight else losses, reduction)


@rule("xlogy.Tensor")
def xlogy(_: Context, x: Tensor, y: Tensor) -> Tensor:
    """It is zero where `x` is, and then has no slope in `y`."""
    logarithm = where(x.equal(0) & (y <= 0), 1.0, y).apply("log")
    return where(x.equal(0) & y.equal(math.inf), 0.0, x * logarithm)
