"""Records a trace in a graph, for one set of sizes.

An op is imported by the first of these that applies:

1. If all its operands are constants, PyTorch computes it now.
2. It has a rule in `aten`.
3. PyTorch decomposes it, and the parts are imported.

The graph is pure, and PyTorch's ops are not. So a write to a view gives the viewed tensor a new
value, and a view that is read after a write is taken again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

import torch
from torch._decomp import decomposition_table

from .._native import GraphError
from .aten import RULES, TAKES_CONSTANTS
from .context import Context
from .errors import Refusal, Stale, UnsupportedError, unsupported
from .nodes import Node, Spec, Trace, Value, is_random, leaves, mapped, name_of
from .sizes import Size
from .tensor import Tensor
from .trace import Recorder
from .writing import written_through

# A constant is a PyTorch tensor for as long as it meets only constants.
Held: TypeAlias = Tensor | torch.Tensor

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "lstm", "gru"}
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "f16"}
_NARROW_INTEGERS = {torch.uint8: (256, 0), torch.int8: (256, 128), torch.int16: (65536, 32768)}
_MOST_DECOMPOSITIONS = 12


def precision_of(trace: Trace) -> str:
    """That of the trace's products, where autocast or the model's own types make any narrow."""
    for node in trace.nodes():
        name = name_of(node.op).partition(".")[0]
        if name in _PRODUCTS or name.startswith(("conv", "scaled_dot")):
            if found := _PRECISIONS.get(node.results[0].spec.dtype):
                return found
    return "f32"


def graph_dtype(dtype: torch.dtype) -> str:
    """What holds PyTorch's `dtype` in a graph."""
    if dtype in (torch.float32, torch.bfloat16, torch.float16):
        return "float32"
    if dtype in (torch.int64, torch.int32, *_NARROW_INTEGERS):
        return "int32"
    if dtype != torch.bool:
        raise Refusal(f"shardwise does not compute in {dtype}")
    return "bool"


class Importer:
    """`outside` gives each value that no node makes, and `sizes` the shape of each tensor among the
    arguments and the value of each integer.
    """

    def __init__(
        self, cx: Context, trace: Trace, sizes: list[Any], outside: Callable[[Value], Held]
    ) -> None:
        self.cx, self.trace, self._sizes, self._outside = cx, trace, sizes, outside
        self._shapes = dict(zip(trace.arguments, sizes, strict=True))
        # Each value, with the number of writes to its memory that it has seen.
        self._held: dict[Value, tuple[Held, int]] = {}
        self.writes: Counter[Value] = Counter()
        self._depth = 0

    def run(self, skipped: set[Node] | None = None) -> None:
        """Raises `Stale` if the trace does not hold for these sizes."""
        for step in self.trace.steps:
            if isinstance(step, Size):
                if self.number(step) != step.hint:
                    raise Stale
            elif self._depth:
                self._import(step)
            elif step not in (skipped or ()):
                self._import_outermost(step)

    def number(self, size: Size) -> Any:
        return size.value(self._look_up)

    def _look_up(self, source: int | tuple[Value, int]) -> int:
        if isinstance(source, int):
            return self._sizes[source]
        value, axis = source
        return (self._held[value][0].shape if value.node else self._shapes[value])[axis]

    def read(self, value: Value) -> Held:
        writes = self.writes[value.root]
        if value not in self._held:
            self._held[value] = self._outside(value), writes
        elif value.base and value.node and self._held[value][1] != writes:
            self._held[value] = self._apply(value.node)[value.node.results.index(value)], writes
        return self._held[value][0]

    def arguments(self, node: Node) -> tuple[Any, Any]:
        def given(argument: Any) -> Any:
            if isinstance(argument, Size):
                return self.number(argument)
            return self.read(argument) if isinstance(argument, Value) else argument

        return mapped(given, node.args), mapped(given, node.kwargs)

    def _import_outermost(self, node: Node) -> None:
        cx = self.cx
        cx.graph.enter(node.layer)
        cx.place = f"{node.op} at {node.line}" if node.line else str(node.op)
        is_f32 = all(it.spec.dtype == torch.float32 for it in node.results)
        cx.is_exact = cx.precision != "f32" and is_f32 and node.autocast is None
        try:
            self._import(node)
        except (Refusal, GraphError) as cause:
            raise unsupported(str(node.op), node.line, cause) from None

    def _import(self, node: Node) -> None:
        results = self._apply(node)
        if node.op._schema.is_mutable:
            return self._write(node, node.writes[0], results[0])
        for value, result in zip(node.results, results, strict=True):
            self._held[value] = result, self.writes[value.root]
        if node.writes:
            for value, result in zip(node.writes, self.cx.next_statistics, strict=True):
                self._write(node, value, result.detach())

    def _write(self, node: Node, value: Value, new: Held) -> None:
        is_tracked = node.grad_enabled
        while True:
            old = self.read(value)
            if not is_tracked and value.requires_grad and isinstance(old, Tensor):
                # Autograd does not see such a write, so the gradient passes as before.
                new, is_tracked = self.cx.tensor(new).detach() + (old - old.detach()), True
            if value.base is None or value.node is None:
                break
            view, base = value.node, self.read(value.base)
            is_tracked &= view.grad_enabled and name_of(view.op) != "detach"
            args, kwargs = self.arguments(view)
            new = written_through(self.cx, view.op, args, kwargs, view.results.index(value), new)
            assert new.shape == base.shape
            value = value.base
        self.writes[value] += 1
        self._held[value] = new, self.writes[value]

    def _apply(self, node: Node) -> list[Held]:
        """The results of a node, or the new value of its target if it works in place."""
        if node.fixed is not None:
            return [node.fixed.cpu()]
        args, kwargs = self.arguments(node)
        op = _functional(node.op)
        if kwargs.pop("out", None) is not None:
            node = replace(node, op=op, kwargs={name: node.kwargs[name] for name in kwargs})
        has_variables = any(isinstance(it, Tensor) for it in leaves((args, kwargs)))
        if node.op.namespace == "aten" and node.results and not has_variables:
            if not is_random(node.op) and (node.op._schema.is_mutable or not node.writes):
                self.cx.counts["computed", name_of(node.op)] += 1
                return self._checked(node, _computed(node.op, args, kwargs))
        name = next((it for it in map(name_of, (node.op, op)) if it in RULES), None)
        if name is None:
            self.cx.counts["decomposed", name_of(node.op)] += 1
            return self._checked(node, self._decomposed(node, op, args, kwargs))
        if name not in TAKES_CONSTANTS:
            args, kwargs = mapped(self._lifted, (args, kwargs))
        self.cx.dtype = node.results[0].spec.dtype if node.results else None
        self.cx.counts["imported", name] += 1
        return self._checked(node, RULES[name](self.cx, *args, **kwargs))

    def _lifted(self, argument: Any) -> Any:
        return self.cx.tensor(argument) if isinstance(argument, torch.Tensor) else argument

    def _checked(self, node: Node, returned: Any) -> list[Held]:
        """Gives each result the type that PyTorch does."""
        results = [it for it in leaves(returned) if it is not None]
        if [it.ndim for it in results] != [len(it.spec.shape) for it in node.results]:
            raise Stale  # as when `squeeze` meets a batch of one
        for index, (result, value) in enumerate(zip(results, node.results, strict=True)):
            dtype = value.spec.dtype
            if isinstance(result, torch.Tensor):
                results[index] = result.to(dtype)
                continue
            result = result.cast(graph_dtype(dtype))
            if dtype in _NARROW_INTEGERS and value.base is None:
                span, offset = _NARROW_INTEGERS[dtype]
                result = (result + offset) % span - offset
            results[index] = result if node.grad_enabled else result.detach()
        return results

    def _decomposed(self, node: Node, op: Any, args: Any, kwargs: Any) -> list[Held]:
        decompose = _decomposition(op)
        if decompose is None or self._depth == _MOST_DECOMPOSITIONS:
            raise Refusal(
                f"there is no rule for {op}" if self._depth else "there is no rule for it"
            )
        # Its tensors may be on a GPU, but its meaning is the same here.
        recorder = Recorder(lambda _: (node.layer, node.line), "cpu", symbolic=False)
        held: dict[Value, Held] = {}
        operands = node.operands()

        def stand_in(argument: Any) -> Any:
            if not isinstance(argument, Held):
                return torch.device("cpu") if isinstance(argument, torch.device) else argument
            outer = next(operands)
            like = torch.empty(argument.shape, dtype=outer.spec.dtype, device="meta")
            value = Value(Spec.of(like)._replace(device=torch.device("cpu")), outer.requires_grad)
            held[value] = argument
            return recorder.arguments([value])[0]

        args, kwargs = mapped(stand_in, (args, kwargs))
        autocast = torch.autocast("cpu", node.autocast, node.autocast is not None)
        try:
            with (
                torch.enable_grad(),
                autocast,
                recorder.recording(),
                torch._C.DisableTorchFunction(),
            ):
                returned = mapped(recorder.recorded, decompose(*args, **kwargs))
        except UnsupportedError as error:
            raise Refusal(f"its parts {str(error).replace('cannot import', 'include')}") from None
        if returned is NotImplemented:
            raise Refusal("PyTorch has no decomposition of this form of it")
        held.update(recorder.trace.captured)
        parts = Importer(
            self.cx, recorder.trace, [None] * len(recorder.trace.arguments), held.__getitem__
        )
        parts._depth = self._depth + 1
        parts.run()
        changed = [self.cx.tensor(parts.read(it)) for it in held if parts.writes[it]]
        if not op._schema.is_mutable:
            if len(changed) != len(node.writes) * (not node.op._schema.is_mutable):
                raise Refusal("it writes to a tensor without saying so")
            self.cx.next_statistics = changed
        first, *others = [parts.read(it) for it in leaves(returned) if isinstance(it, Value)] or [
            None
        ]
        # The statistics that these norms also return have no gradient.
        return [first, *(it.detach() if "native_" in name_of(op) else it for it in others)]


def _computed(op: Any, args: Any, kwargs: Any) -> Any:
    def on_host(argument: Any) -> Any:
        return torch.device("cpu") if isinstance(argument, torch.device) else argument

    args, kwargs = mapped(on_host, (args, kwargs))
    if op._schema.is_mutable:
        args = (args[0].clone(), *args[1:])
    with torch.autocast("cpu", enabled=False):
        result = op(*args, **kwargs)
    return result.zero_() if "empty" in name_of(op) else result


@cache
def _functional(op: Any) -> Any:
    """The op that returns what `op` writes."""
    if not op._schema.is_mutable:
        return op
    packet = op.overloadpacket
    arguments = [(it.name, str(it.type)) for it in op._schema.arguments]
    if arguments[-1][0] == "out":
        for other in (getattr(packet, it) for it in packet.overloads()):
            if [(it.name, str(it.type)) for it in other._schema.arguments] == arguments[:-1]:
                return other
    name = packet.__name__
    pure = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if pure == name or op.namespace != "aten":
        raise Refusal("it writes to one of its arguments")
    return getattr(getattr(torch.ops.aten, pure, None), op._overloadname, op)


def _decomposition(op: Any) -> Callable[..., Any] | None:
    """What autograd would see in the op's place, or else what PyTorch's compilers take for it."""
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return op.decompose
    return None if is_random(op) else decomposition_table.get(op)
