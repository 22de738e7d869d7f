"""Matrix products."""

from typing import Any

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor
from .arithmetic import exactly
from .registry import rule

# A product in f32 among others in 16 bits is computed term by term, up to so many terms.
MOST_EXACT_TERMS = 1 << 26


@rule("matmul mm bmm mv dot")
def matmul(cx: Context, a: Tensor, b: Tensor) -> Tensor:
    if not cx.dtype.is_floating_point:
        cx.within(24, _product(cx, abs(a.float()), abs(b.float()), True))
        return _product(cx, a.float(), b.float(), True)
    return _product(cx, a, b, cx.is_exact)


def _product(cx: Context, a: Tensor, b: Tensor, is_exact: bool) -> Tensor:
    if b.ndim == 1:
        return _product(cx, a, b.unsqueeze(1), is_exact).squeeze(a.ndim - 1)
    if a.ndim == 1:
        return _product(cx, a.unsqueeze(0), b, is_exact).squeeze(b.ndim - 2)
    if a.shape[-1] == b.shape[-2] == 1:
        return a * b
    if is_exact and cx.precision != "f32":
        if max(a.size * b.shape[-1], b.size * a.shape[-2]) > MOST_EXACT_TERMS:
            raise Refusal("it is a large product in float32, among others in 16 bits")
        terms = a.unsqueeze(-2) * b.transpose(-1, -2).unsqueeze(-3)
        return terms.sum([terms.ndim - 1])
    if b.ndim > 2:
        return cx.wrap(a.arranged().apply("matmul", b.arranged()))
    # One matrix serves all rows, in whatever order those lie.
    a = a.with_last(a.ndim - 1)
    stored = b.stored if b.stored and b.stored.dtype == "bfloat16" else b
    matrix = stored.expr if stored.layout == (0, 1) else stored.expr.permute([1, 0])
    return a.like(a.expr.apply("matmul", matrix))


@rule("linear")
def linear(cx: Context, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = matmul(cx, x, weight.transpose(0, -1))
    return y if bias is None else y + bias


@rule("addmm baddbmm addmv")
def addmm(cx: Context, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not cx.dtype.is_floating_point:
        beta, alpha = int(beta), int(alpha)
    y = matmul(cx, a, b)
    return exactly(cx, lambda x, y: y * alpha + x * beta if beta else y * alpha, x, y)
