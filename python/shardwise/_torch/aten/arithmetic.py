"""Arithmetic, comparisons and logic."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, elementwise, where
from .registry import rule


def function(names: str, name: str) -> None:
    """Registers ops that are the graph's function `name` of their operands."""
    rule(names)(lambda _, *operands: elementwise(name, *operands))


def formula(names: str, of_reals: Callable[..., Tensor]) -> None:
    """Registers ops that are a formula of their first operand as reals, and of any others."""
    rule(names)(lambda _, x, *args, **kwargs: of_reals(x.float(), *args, **kwargs))


for _name in "abs cos erf exp log neg rsqrt sigmoid sin sqrt tanh maximum minimum".split():
    function(_name, _name)
function("expm1", "exp_m1")
function("log1p", "log_1p")
function("eq.Tensor eq.Scalar", "equal")
function("ne.Tensor ne.Scalar", "not_equal")
function("gt.Tensor gt.Scalar", "greater")
function("ge.Tensor ge.Scalar", "greater_equal")
function("lt.Tensor lt.Scalar", "less")
function("le.Tensor le.Scalar", "less_equal")
function("logical_and", "bitand")
function("logical_or", "bitor")
function("logical_not", "not")
rule("logical_xor")(lambda _, a, b: a.cast("bool").differs(b.cast("bool")))

formula("reciprocal", lambda x: 1.0 / x)
formula("log2", lambda x: x.apply("log") / math.log(2))
formula("log10", lambda x: x.apply("log") / math.log(10))
formula("exp2", lambda x: elementwise("pow", 2.0, x))
formula("tan", lambda x: x.apply("sin") / x.apply("cos"))
formula("sinh", lambda x: (x.apply("exp_m1") - (-x).apply("exp_m1")) * 0.5)
formula("cosh", lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5)
formula("isnan", lambda x: x.differs(x))
formula("isinf", lambda x: abs(x).equal(math.inf))
formula("isfinite", lambda x: abs(x) < math.inf)


def exactly(cx: Context, compute: Callable[..., Tensor], *operands: Any) -> Tensor:
    """`compute` of the operands. The engine's integers have 32 bits, and PyTorch's mostly 64."""
    if cx.dtype == torch.int64:
        reals = (it.float() if isinstance(it, Tensor) else float(it) for it in operands)
        cx.within(31, compute(*reals))
    return compute(*operands)


def _scaled(x: Any, alpha: Any) -> Any:
    return x if alpha == 1 else x * alpha


@rule("add.Tensor add.Scalar")
def add(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return exactly(cx, lambda a, b: a + _scaled(b, alpha), a, b)


@rule("sub.Tensor sub.Scalar")
def sub(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return exactly(cx, lambda a, b: a - _scaled(b, alpha), a, b)


@rule("rsub.Tensor rsub.Scalar")
def rsub(cx: Context, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return sub(cx, b, a, alpha)


@rule("mul.Tensor mul.Scalar")
def mul(cx: Context, a: Any, b: Any) -> Tensor:
    return exactly(cx, lambda a, b: a * b, a, b)


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(cx: Context, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return a / b
    a, b = cx.tensor(a), cx.tensor(b)
    if rounding_mode == "floor":
        return flat(cx, _floor_divide(cx, a, b), a, b)
    return flat(cx, _divide_to_zero(cx, a, b), a, b)


@rule("floor_divide floor_divide.Scalar")
def floor_divide(cx: Context, a: Any, b: Any) -> Tensor:
    return div(cx, a, b, "floor")


@rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor")
def remainder(cx: Context, a: Any, b: Any) -> Tensor:
    a, b = cx.tensor(a), cx.tensor(b)
    return _rest(cx, a, b, _floor_divide(cx, a, b))


@rule("fmod.Tensor fmod.Scalar")
def fmod(cx: Context, a: Tensor, b: Any) -> Tensor:
    return _rest(cx, a, cx.tensor(b), _divide_to_zero(cx, a, cx.tensor(b)))


def _floor_divide(cx: Context, a: Tensor, b: Tensor) -> Tensor:
    if not cx.dtype.is_floating_point:
        cx.forbid(b.equal(0), ZeroDivisionError, "an integer is divided by zero")
        return a.cast("int32") // b
    # 1 / 0.1 rounds up to 10, but 0.1 fits only 9 times.
    quotient = (a / b).apply("floor")
    rest = _rest(cx, a, b, quotient)
    return quotient - where(b > 0, rest < 0, rest > 0)


def _divide_to_zero(cx: Context, a: Tensor, b: Tensor) -> Tensor:
    quotient = _floor_divide(cx, abs(a), abs(b))
    return where((a < 0).equal(b < 0), quotient, -quotient)


def _rest(cx: Context, a: Tensor, b: Tensor, quotient: Tensor) -> Tensor:
    """`a - quotient * b`. Reals are multiplied in halves, which is exact: Dekker, "A floating-point
    technique for extending the available precision" (1971).
    """
    if not cx.dtype.is_floating_point:
        return a - quotient * b
    spread = b.float().detach() * 4097.0
    high = spread - (spread - b.detach())
    return where(abs(b).equal(math.inf), a, a - quotient * high - quotient * (b - high))


def flat(cx: Context, result: Tensor, *operands: Tensor) -> Tensor:
    """`result` with a gradient of zero. With none, an optimiser would skip earlier weights."""
    for operand in operands:
        if operand.dtype == "float32" and operand.known is None:
            result = where(cx.tensor(False), operand, result)
    return result


def _rounding(names: str, of_reals: Callable[[Tensor], Tensor]) -> None:
    rule(names)(lambda cx, x: flat(cx, of_reals(x), x) if x.dtype == "float32" else x)


def _round(x: Tensor) -> Tensor:
    below = x.apply("floor")
    is_odd = (below * 0.5).apply("floor").differs(below * 0.5)
    return below + ((x - below > 0.5) | ((x - below).equal(0.5) & is_odd))


_rounding("floor", lambda x: x.apply("floor"))
_rounding("ceil", lambda x: -(-x).apply("floor"))
_rounding("trunc", lambda x: where(x < 0, -(-x).apply("floor"), x.apply("floor")))
_rounding("round", _round)
rule("sign sgn")(lambda cx, x: flat(cx, (x > 0) - (x < 0), x))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(cx: Context, x: Any, exponent: Any) -> Tensor:
    if cx.dtype.is_floating_point:
        if isinstance(exponent, Tensor) or exponent == 0:
            return elementwise("pow", x, exponent)
        return x.like(x.expr.powf(exponent))
    if isinstance(exponent, Tensor) or not 1 <= exponent <= 31:
        raise Refusal("an integer's power needs a fixed exponent from 1 to 31")
    return exactly(cx, lambda x: reduce(operator.mul, [x] * exponent), x)


@rule("clamp clamp.Tensor")
def clamp(cx: Context, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if isinstance(min, Tensor) or isinstance(max, Tensor):
        x = x if min is None else x.apply("maximum", min)
        return x if max is None else x.apply("minimum", max)
    x = x if min is None else where(x <= min, min, x)
    return x if max is None else where(x >= max, max, x)


rule("clamp_min clamp_min.Tensor")(lambda cx, x, bound: clamp(cx, x, min=bound))
rule("clamp_max clamp_max.Tensor")(lambda cx, x, bound: clamp(cx, x, max=bound))


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def choose(_: Context, condition: Tensor, yes: Any, no: Any) -> Tensor:
    return where(condition, yes, no)


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(cx: Context, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    value = float(value) if x.dtype == "float32" and not isinstance(value, Tensor) else value
    return where(mask, cx.tensor(value).cast(x.dtype), x)


def _bitwise(names: str, compute: Callable[..., Tensor]) -> None:
    @rule(names)
    def on_booleans(cx: Context, *operands: Any) -> Tensor:
        if cx.dtype != torch.bool:
            raise Refusal("it is supported for booleans only")
        return compute(*map(cx.tensor, operands))


_bitwise("bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar", operator.and_)
_bitwise("bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar", operator.or_)
_bitwise("bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor __xor__.Scalar", Tensor.differs)
rule("bitwise_not")(lambda _, x: ~x if x.dtype == "bool" else -1 - x)


def _arctangent(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the point (x, y). Symmetries bring it within π/8, where the series is short."""
    y, x = y.float(), x.float()
    up, right = where(y < 0, -y, y), where(x < 0, -x, x)
    is_steep = up > right
    low, high = where(is_steep, right, up), where(is_steep, up, right)
    ratio = low / where(high.equal(0), 1.0, high)
    is_far = ratio > math.tan(math.pi / 8)
    t = where(is_far, (ratio - 1) / (ratio + 1), ratio)
    series: Any = 0.0
    for odd in range(19, 0, -2):
        series = 1 / odd - t * t * series
    angle = t * series + is_far * (math.pi / 4)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)


def _cosine_for(sine: Tensor) -> Tensor:
    return ((1.0 - sine) * (1.0 + sine)).apply("sqrt")


rule("atan2")(lambda _, y, x: _arctangent(y, x))
rule("atan")(lambda cx, x: _arctangent(x, cx.tensor(1.0)))
formula("asin", lambda x: _arctangent(x, _cosine_for(x)))
formula("acos", lambda x: _arctangent(_cosine_for(x), x))


@rule("_is_all_true")
def validate(cx: Context, holds: Tensor) -> torch.Tensor:
    cx.forbid(~holds, ValueError, "a distribution's parameter or sample is not valid")
    return torch.tensor(True)


@rule("_assert_async _assert_async.msg")
def check(cx: Context, holds: Tensor, message: str = "an assertion has failed") -> None:
    cx.forbid(~holds, RuntimeError, message)
