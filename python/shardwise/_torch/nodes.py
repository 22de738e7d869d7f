"""A trace: the ATen ops that a function has called, in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .sizes import Size


class Spec(NamedTuple):
    """All about a tensor but its elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        return Spec(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def layout(self) -> tuple[int, ...]:
        """The axes as they lie in memory, outermost first. Those of size 1 keep their places."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1 and self.strides[axis]]
        ordered = iter(sorted(long, key=lambda axis: -self.strides[axis]))
        return tuple(next(ordered) if axis in long else axis for axis in range(len(self.shape)))


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of a trace. One with no `node` comes from outside."""

    spec: Spec  # in the traced call
    requires_grad: bool = False
    varies: bool = False  # whether its shape may depend on those of the arguments
    node: Node | None = None
    base: Value | None = None  # the operand of `node` whose memory it shares

    @property
    def root(self) -> Value:
        """The value that owns its memory."""
        return self.base.root if self.base else self


@dataclass(eq=False, slots=True)
class Node:
    """A call of an op. Its arguments have a `Value` for each tensor, and may hold a `Size`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: list[Value]
    grad_enabled: bool
    autocast: torch.dtype | None
    layer: str
    line: str
    results: list[Value] = field(default_factory=list)
    # Its result, where tracing had to compute it.
    fixed: torch.Tensor | None = None

    def operands(self) -> Iterator[Value]:
        return (it for it in leaves((self.args, self.kwargs)) if isinstance(it, Value))


@dataclass(eq=False)
class Trace:
    # A size among them is pinned: from there on, the trace holds only if it equals its hint.
    steps: list[Node | Size] = field(default_factory=list)
    # A value for each tensor among the arguments, a size for each symbolic number, or else None.
    arguments: list[Value | Size | None] = field(default_factory=list)
    # The tensors that the function has reached by itself, such as parameters.
    captured: dict[Value, torch.Tensor] = field(default_factory=dict)
    # Those of them whose elements Python has read, with a copy of each.
    inspected: dict[Value, torch.Tensor] = field(default_factory=dict)
    # The leaves of what the function has returned.
    results: list[Any] = field(default_factory=list)
    # Why another call would trace differently, if it would.
    single_use: str = ""

    def tensors(self, given: list[Any]) -> dict[Value, torch.Tensor]:
        """Each tensor from outside, for a call with these arguments."""
        pairs = zip(self.arguments, given, strict=True)
        return self.captured | {value: it for value, it in pairs if isinstance(value, Value)}

    def nodes(self) -> Iterator[Node]:
        return (step for step in self.steps if isinstance(step, Node))


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """The arguments of an op, with `function` applied to each leaf."""
    if isinstance(nested, list):
        return [mapped(function, it) for it in nested]
    if isinstance(nested, tuple):
        return tuple(mapped(function, it) for it in nested)
    if isinstance(nested, dict):
        return {name: mapped(function, it) for name, it in nested.items()}
    return function(nested)


def leaves(nested: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nested)
    return found


def name_of(op: Any) -> str:
    """`add.Tensor`, or `relu` for a default overload. Only other libraries than ATen are named."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags
