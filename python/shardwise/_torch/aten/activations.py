"""Activations, softmax and dropout.

PyTorch's decompositions of these are for the forward pass. Differentiated, a branch that is not
taken could overflow and make the gradient NaN.
"""

import math
from typing import Any

from ..context import Context
from ..tensor import Tensor, where
from .arithmetic import formula, function
from .registry import rule

for _name in ("relu6", "silu", "hardswish", "hardsigmoid", "mish"):
    function(_name, _name)
rule("relu")(lambda _, x: x.apply("relu") if x.dtype == "float32" else x.apply("maximum", 0))
formula(
    "gelu", lambda x, approximate="none": x.apply({"tanh": "gelu"}.get(approximate, "gelu_erf"))
)
formula("leaky_relu", lambda x, slope=0.01: where(x > 0, x, x * slope))
formula("log_sigmoid", lambda x: -(-x).apply("softplus"))
rule("threshold")(lambda _, x, threshold, value: where(x <= threshold, value, x))


@rule("hardtanh")
def hardtanh(_: Context, x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    return (
        x.apply("relu6")
        if (low, high) == (0, 6)
        else where(x <= low, low, where(x >= high, high, x))
    )


@rule("softplus")
def softplus(_: Context, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).apply("softplus") / beta)


@rule("elu")
def elu(
    _: Context, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> Tensor:
    negative = (where(x > 0, 0.0, x) * input_scale).apply("exp_m1")
    return where(x > 0, x, negative * alpha) * scale


rule("celu")(lambda cx, x, alpha=1.0: elu(cx, x, alpha, 1.0, 1 / alpha))


def _softmax(x: Tensor, dim: int, log: bool) -> Tensor:
    if not x.ndim:
        return _softmax(x.reshape([1]), 0, log).reshape([])
    # Along the last axis it is one pass over memory.
    x = x.with_last(x.axis(dim))
    return x.like(x.expr.softmax(x.ndim - 1, log))


rule("softmax.int _softmax")(lambda _, x, dim, __=None: _softmax(x, dim, False))
rule("log_softmax.int _log_softmax")(lambda _, x, dim, __=None: _softmax(x, dim, True))


@rule("_safe_softmax")
def safe_softmax(_: Context, x: Tensor, dim: int, __: Any = None) -> Tensor:
    is_hidden = x.detach().max([x.axis(dim)], True).equal(-math.inf)
    return where(is_hidden, 0.0, _softmax(where(is_hidden, 0.0, x), dim, False))


@rule("dropout")
def dropout(cx: Context, x: Tensor, p: float, train: bool) -> Tensor:
    if not train or p == 0:
        return x
    return x * 0.0 if p == 1 else x.like(x.expr.dropout(p, cx.counter()))
