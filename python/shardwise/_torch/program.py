"""A trace as a graph for one set of sizes, and how tensors get into and out of its plan."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .._native import Expr
from .context import COUNTER, Context
from .errors import Refusal, unsupported
from .importer import Importer, graph_dtype, precision_of
from .nodes import Node, Trace, Value, name_of
from .runtime import Attachment, Lease, overlap
from .sizes import Size
from .tensor import INTEGERS, Tensor

# An output is real, so an integer leaves in two halves.
_HALF = 1 << 16
_LEAST_SHARED_BYTES = 1 << 16


@dataclass
class Port:
    """An input, a state or an output. `layout` is the order of the tensor's axes in it."""

    name: str
    value: Value
    layout: tuple[int, ...]

    @cached_property
    def _axes(self) -> list[int]:
        return [self.layout.index(axis) for axis in range(len(self.layout))]

    @cached_property
    def _keeps_layout(self) -> bool:
        return self.value.spec.layout == self.layout

    def seen(self, view: torch.Tensor) -> torch.Tensor:
        """Its memory, with the axes in PyTorch's order."""
        if view.ndim < len(self.layout):
            view = view.view([self.value.spec.shape[axis] for axis in self.layout])
        return view if self._axes == sorted(self._axes) else view.permute(self._axes)

    def is_like(self, view: torch.Tensor) -> bool:
        """Whether its memory has the type and layout that PyTorch gives it."""
        spec = self.value.spec
        return self._keeps_layout and (spec.dtype, spec.device) == (view.dtype, view.device)

    def copied(self, view: torch.Tensor) -> torch.Tensor:
        """An output as a tensor of its own, with the type and layout that PyTorch gives it."""
        spec = self.value.spec
        if view.ndim > len(self.layout):
            view = view[..., 0].long() * _HALF + view[..., 1].long()
        if self.is_like(view):
            return self.seen(view).clone()
        view = self.seen(view)
        return torch.empty_permuted(
            view.shape, spec.layout, dtype=spec.dtype, device=spec.device
        ).copy_(view)


class Ports:
    """All that a run needs of a program. The graph itself is not kept."""

    def __init__(self) -> None:
        self.inputs: list[Port] = []
        self.states: dict[str, Port] = {}
        self.outputs: dict[Value, Port] = {}
        # Results that need no run.
        self.constants: dict[Value | Size, Any] = {}
        # The inputs that the function changes. Each is an output too.
        self.written: list[Value] = []
        # Integers that it only counts up, as batch norm does its batches, and by how much.
        self.counters: Counter[Value] = Counter()
        self.is_random = False
        self.counts: Counter[tuple[str, str]] = Counter()

    def check(self, tensors: Mapping[Value, torch.Tensor]) -> None:
        for port in self.inputs:
            tensor = tensors[port.value]
            if tensor.dtype == torch.int64 and tensor.numel():
                if wide := [int(it) for it in tensor.aminmax() if int(it) not in INTEGERS]:
                    raise OverflowError(
                        f"shardwise's integers have 32 bits, and {port.name} holds {wide[0]}"
                    )

    def writes_to_shared_memory(self, tensors: Mapping[Value, torch.Tensor]) -> bool:
        """A graph would not see such a write through the other tensor."""
        written = {*self.written, *self.counters}
        if not written:
            return False
        others = {port.value for port in (*self.inputs, *self.states.values())} - written
        return overlap([tensors[it] for it in written], [tensors[it] for it in others])

    def feed(
        self, attachment: Attachment, tensors: Mapping[Value, torch.Tensor], seed: Any
    ) -> None:
        for port in self.inputs:
            # A rank with no samples lacks their inputs.
            if (view := attachment.inputs.get(port.name)) is not None:
                view.copy_(tensors[port.value].permute(port.layout))
        if self.is_random:
            attachment.inputs[COUNTER].copy_(seed)

    def result(self, attachment: Attachment, value: Value) -> torch.Tensor:
        if value in self.constants:
            return self.constants[value].to(value.spec.device, copy=True)
        port = self.outputs[value]
        return port.copied(attachment.outputs[port.name])

    def count(self, tensors: Mapping[Value, torch.Tensor]) -> None:
        if self.counters:
            torch._foreach_add_([tensors[it] for it in self.counters], list(self.counters.values()))


def gradients_of(ports: Sequence[Port], attachment: Attachment, lease: Lease) -> list[torch.Tensor]:
    """The outputs `ports`, for PyTorch to keep and to change.

    The large ones stay in the arena, in the place of the activations that they have outlived. A
    copy would cost that memory again. In a loop that holds them through its next forward pass, they
    stay only if they fill much of the arena.
    """
    views = [attachment.outputs[port.name] for port in ports]
    stays = [
        view.nbytes >= _LEAST_SHARED_BYTES and view.is_cpu and port.is_like(view)
        for port, view in zip(ports, views, strict=True)
    ]
    fill_much = 3 * sum(view.nbytes for view in views) > attachment.size
    may_stay = any(stays) and not overlap(views, []) and (fill_much or lease.lend(views))
    return [
        port.seen(lease.shared(view)) if may_stay and is_large else port.copied(view)
        for port, view, is_large in zip(ports, views, stays, strict=True)
    ]


def draw_seed() -> torch.Tensor:
    """From PyTorch's generator, so that `manual_seed` decides dropout."""
    return torch.randint(INTEGERS.start, INTEGERS.stop, (2,), device="cpu")


class Program:
    """The engine uses `borrowed` tensors where they lie. Any others are copied for each run."""

    def __init__(
        self,
        trace: Trace,
        sizes: Sequence[Any],
        borrowed: Callable[[Value], bool],
        names: Mapping[Value, str],
    ) -> None:
        self.cx, self.ports = Context(precision_of(trace)), Ports()
        self.graph = self.cx.graph
        # The input or the state for each tensor from outside that is read.
        self.sources: dict[Value, tuple[Port, Expr]] = {}
        self._borrowed, self._names = borrowed, names
        self._shapes = dict(zip(trace.arguments, sizes, strict=True))
        self.importer = Importer(self.cx, trace, list(sizes), self._source)
        counting = _counting(trace)
        self.importer.run(skipped=counting)
        for node in counting:
            self.ports.counters[node.writes[0]] += node.args[1]
        self.graph.enter("")
        for value in self.importer.writes:
            if value.node is None and borrowed(value):
                port, state = self.sources[value]
                new = self.cx.tensor(self.importer.read(value)).arranged(port.layout)
                self.graph.assign(state, new.reshape(state.shape))
            elif value.node is None:
                self.ports.written.append(value)
                self.give(value)

    def give(self, result: Any, layout: Sequence[int] | None = None) -> None:
        """Lets a run's caller have one of the function's results."""
        if isinstance(result, Size):
            self.ports.constants[result] = self.importer.number(result)
        elif isinstance(result, Value) and result not in self.ports.outputs:
            held = self.importer.read(result)
            if not isinstance(held, Tensor):
                self.ports.constants[result] = held
                return
            port = Port(f"result {len(self.ports.outputs)}", result, tuple(layout or held.layout))
            held = self.cx.wrap(held.arranged(port.layout))
            if held.dtype == "int32":
                halves = [it.unsqueeze(-1).arranged() for it in (held // _HALF, held % _HALF)]
                held = self.cx.wrap(self.graph.concat(halves, held.ndim))
            self.graph.output(port.name, held.expr)
            self.ports.outputs[result] = port

    def finish(self) -> Ports:
        """Ends the forward pass."""
        self.cx.finish()
        self.ports.is_random, self.ports.counts = self.cx.is_random, self.cx.counts
        return self.ports

    def _is_narrowed(self, value: Value) -> bool:
        """Whether it is in float64, as NumPy's arrays are, and is only cast to other reals."""
        readers = (node for node in self.importer.trace.nodes() if value in node.operands())
        return value.spec.dtype == torch.float64 and all(
            name_of(node.op).startswith("to.") and node.results[0].spec.dtype.is_floating_point
            for node in readers
        )

    def _source(self, value: Value) -> Any:
        spec, name = value.spec, self._names[value]
        shape = self._shapes.get(value) or spec.shape
        if 0 in shape:
            return torch.empty(shape, dtype=spec.dtype)
        try:
            dtype = "float32" if self._is_narrowed(value) else graph_dtype(spec.dtype)
        except Refusal as cause:
            raise unsupported(name, "", cause) from None
        if self._borrowed(value):
            port = self.ports.states[name] = Port(name, value, spec.layout)
            stored = str(spec.dtype).removeprefix("torch.")
            source = self.graph.state(
                name, _as_matrix([shape[axis] for axis in port.layout]), stored
            )
            expr = source.reshape([shape[axis] for axis in port.layout])
        else:
            # Ranks divide an input by its first axis.
            port = Port(
                name, value, spec.layout if spec.layout[:1] == (0,) else tuple(range(len(shape)))
            )
            self.ports.inputs.append(port)
            source = expr = self.graph.input(name, [shape[axis] for axis in port.layout], dtype)
        self.sources[value] = port, source
        tensor = self.cx.wrap(expr.cast(dtype), port.layout)
        tensor.stored = self.cx.wrap(expr, port.layout) if expr.dtype != dtype else None
        return tensor


def _as_matrix(shape: list[int]) -> list[int]:
    """Kernels go along rows, and would update `[out, in, 3, 3]` three elements at a time."""
    long = [size for size in shape if size > 1]
    return shape if len(shape) <= 2 else [long[0], math.prod(long[1:])] if len(long) > 1 else long


def _counting(trace: Trace) -> set[Node]:
    """The nodes that add a fixed number to an integer from outside that nothing else reads."""
    counting, read = set(), {it for it in trace.results if isinstance(it, Value)}
    for node in trace.nodes():
        if name_of(node.op) == "add_.Tensor" and not node.kwargs and type(node.args[1]) is int:
            if node.args[0].node is None and node.args[0].spec.dtype == torch.int64:
                counting.add(node)
                continue
        read.update(node.operands())
    return {node for node in counting if node.writes[0] not in read}
