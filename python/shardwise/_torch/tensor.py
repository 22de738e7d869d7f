"""An expression of the graph, seen as PyTorch sees a tensor.

The engine's tensors are row-major, and its images channels-last. PyTorch's have strides, which make
a transpose free. So does this: it keeps the order in which its axes lie, and moves elements only
when an op needs another. A channels-first model thus runs channels-last from end to end, and the
transposes around attention cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._native import Expr, Graph
from .errors import Refusal

INTEGERS = range(-(2**31), 2**31)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    return lambda a, b: elementwise(name, b, a) if reflected else elementwise(name, a, b)


class Tensor:
    """Its elements are float32, int32 or bool. `layout` names the axis that each of `expr`'s is."""

    __slots__ = ("expr", "graph", "known", "layout", "repeated", "shape", "stored", "unexpanded")

    def __init__(self, graph: Graph, expr: Expr, layout: Iterable[int] | None = None) -> None:
        self.graph, self.expr, sizes = graph, expr, expr.shape
        self.layout = tuple(range(len(sizes)) if layout is None else layout)
        self.shape = tuple(sizes[self.layout.index(axis)] for axis in range(len(sizes)))
        # Its elements as a PyTorch tensor, if it is a constant.
        self.known: Any = None
        # The same as it is stored, if that is in 16 bits.
        self.stored: Tensor | None = None
        # What it is a broadcast of, with the same number of axes.
        self.unexpanded: Tensor | None = None
        # What it is made of by repeating each position of axis 1, as grouped heads are.
        self.repeated: Tensor | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    @property
    def smallest(self) -> Tensor:
        """Itself without the repeats of a broadcast."""
        return self.unexpanded or self

    def axis(self, dim: int) -> int:
        """`dim` as PyTorch counts it, from either end."""
        return dim % max(self.ndim, 1)

    def like(self, expr: Expr) -> Tensor:
        """An expression that has this layout."""
        return Tensor(self.graph, expr, self.layout)

    def arranged(self, layout: Iterable[int] | None = None) -> Expr:
        """The expression whose axes are these, in that order. By default it is the usual one."""
        layout = tuple(range(self.ndim) if layout is None else layout)
        if layout == self.layout:
            return self.expr
        if self._long(layout) == self._long(self.layout):
            return self.expr.reshape([self.shape[axis] for axis in layout])
        return self.expr.permute([self.layout.index(axis) for axis in layout])

    def laid_out(self, layout: Sequence[int]) -> Tensor:
        return Tensor(self.graph, self.arranged(layout), layout)

    def with_last(self, *axes: int) -> Tensor:
        """With `axes` innermost, and the others as they lie."""
        return self.laid_out([*(axis for axis in self.layout if axis not in axes), *axes])

    def _long(self, axes: Iterable[int]) -> list[int]:
        return [axis for axis in axes if self.shape[axis] > 1]

    def cast(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.smallest.like(self.smallest.expr.cast(dtype)).expand(self.shape)

    def float(self) -> Tensor:
        return self.cast("float32")

    def apply(self, name: str, *others: Any) -> Tensor:
        return elementwise(name, self, *others)

    def detach(self) -> Tensor:
        return self.apply("detach") if self.dtype == "float32" else self

    def permute(self, order: Sequence[int]) -> Tensor:
        result = Tensor(self.graph, self.expr, [list(order).index(axis) for axis in self.layout])
        result.stored = self.stored and self.stored.permute(order)
        result.unexpanded = self.unexpanded and self.unexpanded.permute(order)
        return result

    def transpose(self, first: int, second: int) -> Tensor:
        order = list(range(self.ndim))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def reshape(self, shape: Sequence[int]) -> Tensor:
        shape = tuple(shape)
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if it == -1 else it for it in shape)
        if shape == self.shape:
            return self
        if math.prod(shape) != self.size:
            raise Refusal(f"{list(self.shape)} and {list(shape)} differ in size")
        layout = self._layout_as(shape)
        expr = self.arranged() if layout is None else self.expr
        layout = list(range(len(shape))) if layout is None else layout
        result = Tensor(self.graph, expr.reshape([shape[axis] for axis in layout]), layout)
        if self.unexpanded and self.ndim == 5:
            (n, heads, repeats, t, width), small = self.shape, self.unexpanded
            if small.shape == (n, heads, 1, t, width) and shape == (n, heads * repeats, t, width):
                result.repeated = small.reshape((n, heads, t, width))
        return result

    def _layout_as(self, shape: tuple[int, ...]) -> list[int] | None:
        """The layout in which the same memory has another shape, if there is one.

        Both shapes fall into runs of axes with equal products. Each old run must lie together.
        """
        lying, old = self._long(self.layout), self._long(range(self.ndim))
        runs: list[tuple[int, list[int]]] = []
        ones: list[int] = []
        unplaced = 1
        for axis, size in enumerate(shape):
            if size == 1:
                ones.append(axis)
                continue
            if unplaced == 1:
                last = lying.index(old[0]) - 1
                runs.append((last, []))
            while unplaced % size:
                last += 1
                if lying[last : last + 1] != old[:1]:
                    return None
                unplaced *= self.shape[old.pop(0)]
            unplaced //= size
            runs[-1][1].append(axis)
        layout = [axis for _, axes in sorted(runs) for axis in axes]
        for axis in ones:
            layout.insert(layout.index(axis - 1) + 1 if axis else 0, axis)
        return layout

    def unsqueeze(self, dim: int) -> Tensor:
        dim %= self.ndim + 1
        return self.reshape((*self.shape[:dim], 1, *self.shape[dim:]))

    def squeeze(self, *axes: int) -> Tensor:
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def with_rank(self, rank: int) -> Tensor:
        """With leading axes of size 1, as broadcasting adds them."""
        return self.reshape((1,) * (rank - self.ndim) + self.shape)

    def expand(self, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        small = self.smallest.with_rank(len(shape))
        if tuple(shape) == small.shape:
            return small
        result = small.like(small.expr.broadcast_to([shape[axis] for axis in small.layout]))
        result.unexpanded = small
        return result

    def slice(self, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        if (start, end, step) == (0, self.shape[axis], 1):
            return self
        at, sizes = self.layout.index(axis), self.expr.shape
        # A small part is soon copied, and the engine may then compute no more than that.
        if step > 1 or at in (0, self.ndim - 1) or 8 * (end - start) <= sizes[at]:
            return self.like(self.expr.slice(at, start, end, step))
        # The engine makes a view of a part of the last axis, and would copy a part of this one.
        inner = math.prod(sizes[at + 1 :])
        rows = self.expr.reshape([*sizes[:at], sizes[at] * inner])
        sizes[at] = end - start
        return self.like(rows.slice(at, start * inner, end * inner, 1).reshape(sizes))

    def select(self, axis: int, index: int) -> Tensor:
        return self.slice(axis, index, index + 1).squeeze(axis)

    def take(self, axis: int, ids: Tensor) -> Tensor:
        """The positions `ids`, a vector, of `axis`."""
        return self.like(self.expr.index_select(self.layout.index(axis), ids.expr))

    def reduce(self, method: str, axes: Sequence[int], keep: bool = False) -> Tensor:
        """`sum_over` or `max_over`, which give reals."""
        axes = [axis for axis in axes if self.ndim]
        kept = [axis for axis in self.layout if axis not in axes]
        expr = getattr(self.expr, method)([self.layout.index(axis) for axis in axes])
        if keep:
            return self.like(expr.reshape([1 if a in axes else self.shape[a] for a in self.layout]))
        return Tensor(self.graph, expr, [sorted(kept).index(axis) for axis in kept])

    def sum(self, axes: Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.reduce("sum_over", range(self.ndim) if axes is None else axes, keep)

    def max(self, axes: Sequence[int] | None = None, keep: bool = False) -> Tensor:
        return self.reduce("max_over", range(self.ndim) if axes is None else axes, keep)

    def mean(self, axes: Sequence[int] | None = None, keep: bool = False) -> Tensor:
        total = self.sum(axes, keep)
        return total / (self.size // total.size)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __mod__ = _operator("floor_div"), _operator("rem")
    __and__, __or__ = _operator("bitand"), _operator("bitor")
    __gt__, __lt__ = _operator("greater"), _operator("less")
    __ge__, __le__ = _operator("greater_equal"), _operator("less_equal")
    equal, differs = _operator("equal"), _operator("not_equal")

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __invert__(self) -> Tensor:
        return self.apply("not")


def elementwise(name: str, *operands: Any) -> Tensor:
    """A function of tensors and numbers that broadcast. It takes the layout of the largest."""
    tensors = [it for it in operands if isinstance(it, Tensor)]
    graph, shape = tensors[0].graph, broadcast_shape(it.shape for it in tensors)
    leader = max((it.smallest for it in tensors), key=lambda it: it.size)
    added = len(shape) - leader.ndim
    layout = (*range(added), *(added + axis for axis in leader.layout))
    is_real = any(it.dtype == "float32" for it in tensors) or name in ("div", "pow")

    def arranged(operand: Any) -> Expr:
        if not isinstance(operand, Tensor):
            return number(graph, float(operand) if is_real else operand)
        small = operand.smallest
        if small is leader and not added:
            return small.expr
        # Without leading axes of size 1, a bias is the vector that the engine's fusions look for.
        if small.size == 1:
            return small.expr.reshape([])
        if small.ndim == 1 and layout[-1] == len(shape) - 1:
            return small.expr
        expr = small.with_rank(len(shape)).arranged(layout)
        return expr.reshape([small.size]) if expr.shape[-1] == small.size < leader.size else expr

    first, *others = map(arranged, operands)
    expr = first.apply(name, *others)
    if len(sizes := expr.shape) < len(shape):
        expr = expr.reshape([1] * (len(shape) - len(sizes)) + sizes)
    return Tensor(graph, expr, layout).expand(shape)


def where(condition: Tensor, yes: Any, no: Any) -> Tensor:
    return elementwise("select", condition, yes, no)


def number(graph: Graph, value: Any) -> Expr:
    if isinstance(value, bool):
        return graph.integer(value).cast("bool")
    if isinstance(value, float):
        return graph.scalar(value)
    if not isinstance(value, int) or value not in INTEGERS:
        raise Refusal(f"{value} is neither real nor an integer of 32 bits")
    return graph.integer(value)


def broadcast_shape(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    result: tuple[int, ...] = ()
    for shape in shapes:
        if shape != result:
            a, b = ((1,) * (max(len(shape), len(result)) - len(it)) + it for it in (result, shape))
            if any(x != y and 1 not in (x, y) for x, y in zip(a, b, strict=True)):
                raise Refusal(f"the shapes {list(result)} and {list(shape)} do not broadcast")
            result = tuple(map(max, a, b))
    return result


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    leader = max(parts, key=lambda it: it.smallest.size)
    exprs = [it.arranged(leader.layout) for it in parts]
    return leader.like(leader.graph.concat(exprs, leader.layout.index(axis)))
