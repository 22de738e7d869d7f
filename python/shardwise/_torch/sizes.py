"""Sizes that Python code computes with, so that one trace serves any batch and any length.

A size is the length of some traced tensor's axis, or arithmetic on such. Nothing reasons about it:
an import knows every shape, and works it out. Where the code needs a plain number, as in an `if`,
the size is pinned, and the trace holds only while it has that value.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

Number = int | float | bool
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Size:
    """The node of a `torch.SymInt`, `SymFloat` or `SymBool`. Its methods are PyTorch's `SymNode`'s.

    It is `function` of the sizes in `operands`. With no function, an import is asked for its one
    operand. `hint` is its value in the traced call, and `pins` is told when it must keep that.
    """

    __slots__ = ("function", "hint", "is_pinned", "operands", "pins")
    shape_env = constant = _hint = None

    def __init__(
        self,
        pins: Callable[[Size], None],
        hint: Any,
        function: Callable[..., Any] | None,
        *operands: Any,
    ) -> None:
        self.pins, self.hint, self.function, self.operands = pins, hint, function, operands
        self.is_pinned = False

    def value(self, look_up: Callable[[Any], Number]) -> Any:
        if self.function is None:
            return look_up(self.operands[0])
        return self.function(*(operand.value(look_up) for operand in self.operands))

    def pinned(self, *_: object) -> Any:
        if self.operands and not self.is_pinned:
            self.pins(self)
        return self.hint

    def _literal(self, number: Number) -> Size:
        return Size(self.pins, number, lambda: number)

    int_ = bool_ = guard_int = guard_float = guard_bool = guard_size_oblivious = pinned
    expect_true = guard_or_false = guard_or_true = require_hint = pinned
    wrap_int = wrap_float = wrap_bool = _literal

    def is_int(self) -> bool:
        return type(self.hint) is int

    def is_float(self) -> bool:
        return type(self.hint) is float

    def is_bool(self) -> bool:
        return type(self.hint) is bool

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return None if self.operands else self.hint

    def _never(self, *_: object) -> bool:
        return False

    is_nested_int = is_constant = statically_known_true = _never
    is_symbolic = has_hint

    def __repr__(self) -> str:
        return repr(self.pinned())

    str = _graph_repr = __repr__


def _method(function: Callable[..., Any]) -> Callable[..., Size]:
    def method(*sizes: Size) -> Size:
        return Size(sizes[0].pins, function(*(it.hint for it in sizes)), function, *sizes)

    return method


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{it: getattr(operator, it) for it in "abs add eq ge gt le lt mod mul ne neg pos sub".split()},
    **{it: getattr(math, it) for it in ("ceil", "floor", "trunc")},
    **dict.fromkeys(("floordiv", "int_floordiv"), operator.floordiv),
    **dict.fromkeys(("truediv", "int_truediv", "float_truediv"), operator.truediv),
    **dict.fromkeys(("pow", "float_pow", "pow_by_natural"), operator.pow),
    **dict.fromkeys(("sym_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("sym_or", "bitwise_or"), operator.or_),
    "clone": lambda size: size,
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_sqrt": math.sqrt,
}
for _name, _function in _FUNCTIONS.items():
    setattr(Size, _name, _method(_function))
