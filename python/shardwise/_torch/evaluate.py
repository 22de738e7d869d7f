"""Computes a traced tensor in PyTorch, for Python code that asks for its elements.

That is possible where it does not depend on the arguments or on a parameter: for a mask that a
model checks, a counter in a buffer, or the coin that decides whether a layer is dropped.
"""

from typing import Any

import torch

from .errors import Refusal
from .nodes import Node, Trace, Value, is_random, leaves, mapped, name_of
from .sizes import Size

_COMPARISONS = {"lt.Scalar", "le.Scalar", "gt.Scalar", "ge.Scalar"}


def evaluate(trace: Trace, wanted: Value) -> torch.Tensor:
    nodes, outside = _dependencies(trace, wanted)
    for value in outside:
        if value not in trace.captured or isinstance(trace.captured[value], torch.nn.Parameter):
            raise Refusal("Python reads a tensor's elements, which change from step to step")
    if (outcome := _certain_outcome(nodes)) is not None:
        return outcome
    known = {}
    for value in outside:
        trace.inspected.setdefault(value, trace.captured[value].detach().clone())
        known[value] = trace.inspected[value].clone()
    for node in nodes:
        if node.fixed is not None:
            result = node.fixed.clone()
            result = known[node.writes[0]].copy_(result) if node.writes else result
        else:
            result = _call(node, known)
            if is_random(node.op):
                # The graph must use the very numbers that Python has seen.
                node.fixed, trace.single_use = result.clone(), "Python reads random numbers"
        tensors = [it for it in leaves(result) if isinstance(it, torch.Tensor)]
        known.update(zip(node.results, tensors, strict=True))
    return known[wanted]


def _dependencies(trace: Trace, wanted: Value) -> tuple[list[Node], set[Value]]:
    """The nodes that make or change `wanted` and its operands, and their values from outside."""
    needed, roots, nodes = {wanted}, {wanted.root}, []
    for node in reversed(list(trace.nodes())):
        if needed.intersection(node.results) or any(it.root in roots for it in node.writes):
            nodes.append(node)
            needed.update(node.operands())
            roots.update(it.root for it in node.operands())
    return nodes[::-1], {value for value in needed if value.node is None}


def _certain_outcome(nodes: list[Node]) -> torch.Tensor | None:
    """The result of `rand(()) < p`, or its like, if no draw could change it."""
    if len(nodes) != 2 or name_of(nodes[0].op) != "rand" or nodes[0].fixed is not None:
        return None
    [draw], comparison = nodes[0].results, nodes[1]
    if name_of(comparison.op) not in _COMPARISONS or draw.spec.shape:
        return None
    low, high = (_call(comparison, {draw: torch.tensor(it)}) for it in (0.0, 1 - 2**-24))
    return low if low == high else None


def _call(node: Node, known: dict[Value, torch.Tensor]) -> Any:
    def real(argument: Any) -> Any:
        if isinstance(argument, Size):
            return argument.pinned()
        return known[argument] if isinstance(argument, Value) else argument

    return node.op(*mapped(real, node.args), **mapped(real, node.kwargs))
