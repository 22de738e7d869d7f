"""What the rules for ATen's ops share while one graph is recorded."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .._native import Expr, Graph
from .errors import Refusal
from .tensor import INTEGERS, Tensor, number

# The input that keys a run's random numbers.
COUNTER = "random counter"
# Starts the name of a layer that is no layer, but the message of a failed check.
REQUIREMENT = "!"


class Context:
    def __init__(self, precision: str) -> None:
        self.graph, self.precision = Graph(), precision
        self.is_random = False
        # How often each op was `computed`, `imported` or `decomposed`.
        self.counts: Counter[tuple[str, str]] = Counter()
        # Of the op that is being imported:
        self.dtype: Any = None  # that of its first result
        self.is_exact = False  # whether its products must not be rounded to 16 bits
        self.place = ""  # its name and line
        self.next_statistics: list[Tensor] = []  # a norm's running mean and variance
        self._requirements: dict[str, Tensor] = {}

    def wrap(self, expr: Expr, layout: Sequence[int] | None = None) -> Tensor:
        return Tensor(self.graph, expr, layout)

    def counter(self) -> Expr:
        self.is_random = True
        return self.graph.input(COUNTER, [2], "int32")

    def tensor(self, given: Any) -> Tensor:
        """`given` in the graph, if it is a number or a PyTorch tensor."""
        if isinstance(given, Tensor):
            return given
        if not isinstance(given, torch.Tensor):
            return self.wrap(number(self.graph, given))
        if not given.numel():
            raise Refusal("a tensor has no elements")
        small = given
        for axis in range(given.ndim):
            first = small.narrow(axis, 0, 1)
            if small.stride(axis) == 0 or torch.equal(small, first.expand_as(small)):
                small = first
        result = self.wrap(self._constant(small)).expand(given.shape)
        result.known = given
        return result

    def _constant(self, values: torch.Tensor) -> Expr:
        shape, flat = list(values.shape), values.contiguous().view(-1)
        if values.is_complex():
            raise Refusal("complex numbers are not supported")
        if values.is_floating_point():
            return self.graph.constant(shape, flat.float().numpy())
        if int(flat.min()) not in INTEGERS or int(flat.max()) not in INTEGERS:
            raise Refusal("a constant needs more than 32 bits")
        expr = self.graph.integer_constant(shape, flat.int().numpy())
        return expr.cast("bool") if values.dtype == torch.bool else expr

    def forbid(self, condition: Tensor, error: type[Exception], cause: str) -> None:
        """Has a run raise `error`, and change nothing, if any element of `condition` holds."""
        name = f"{REQUIREMENT}{error.__name__} {self.place}: {cause}"
        self._requirements[name] = condition.smallest.max() + self._requirements.get(name, 0.0)

    def within(self, bits: int, value: Tensor) -> Tensor:
        """Has a run refuse integers that the engine would get wrong: `value` is them as reals."""
        cause = f"shardwise computes this with integers of up to {bits} bits, and they overflow"
        self.forbid(abs(value.float()) >= float(2**bits), OverflowError, cause)
        return value

    def finish(self) -> None:
        """Records the checks, as lookups that fail. This comes before any gradient is asked for."""
        for index, (name, failures) in enumerate(self._requirements.items()):
            self.graph.enter(name)
            found = self.graph.scalar(0.0).reshape([1]).index_select(0, failures.expr.cast("int32"))
            self.graph.output(f"requirement {index}", found)
        self.graph.enter("")
