"""Divides a graph into the calls that PyTorch must make, and the pieces between them."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from .._native import GraphError
from .errors import unsupported
from .explain import leave_to_pytorch
from .fx_nodes import changes_state, is_checkpoint, is_telemetry, line_of
from .nodes import Spec, Value
from .program import Program
from .trace import Recorder
from .trees import flatten, unflatten

Compile = Callable[[fx.GraphModule], Callable[..., Any]]


def partitioned(module: fx.GraphModule, args: Sequence[Any], compile: Compile) -> tuple[Any, Any]:
    """Runs `module` once in PyTorch, to try each call on its real arguments. Returns that run's
    result, and the function for later ones.
    """
    trial = _Trial(module)
    result = trial.run(*args)
    outer: fx.Graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def stays(node: fx.Node) -> bool:
        return not node.op.startswith("call_") or changes_state(node) or node in trial.causes

    for is_pytorchs, group in groupby(list(module.graph.nodes), stays):
        nodes = list(group)
        if not is_pytorchs:
            piece, inputs, outputs = _extracted(module, nodes)
            call = outer.call_function(_named(compile(piece)), tuple(copies[it] for it in inputs))
            copies |= {it: fx.Proxy(call)[index].node for index, it in enumerate(outputs)}
            continue
        for node in nodes:
            if is_checkpoint(node):
                body = _named(compile(getattr(module, node.args[0].target)))
                copies[node] = outer.node_copy(node, copies.__getitem__)
                copies[node].target, copies[node].args = _checkpointed(body), copies[node].args[1:]
                continue
            if node in trial.causes:
                outer.call_function(leave_to_pytorch, (trial.causes[node],))
            copies[node] = outer.node_copy(node, copies.__getitem__)
    return result, fx.GraphModule(module, outer)


def _named(piece: Callable[..., Any]) -> Callable[..., Any]:
    """FX writes a graph out as Python, in which it can call only plain functions."""

    def run_piece(*args: Any) -> Any:
        return piece(*args)

    return run_piece


def _checkpointed(body: Callable[..., Any]) -> Callable[..., Any]:
    def run_checkpointed(*args: Any, **_: Any) -> Any:
        return checkpoint(body, *args, use_reentrant=False)

    return run_checkpointed


def _extracted(
    module: fx.GraphModule, nodes: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """`nodes` as a graph of their own, with what they take from the others and give to them."""
    members, graph = set(nodes), fx.Graph()
    inputs = list(
        dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in members)
    )
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    copies = {it: graph.placeholder(it.name) for it in inputs}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[it] for it in outputs))
    return fx.GraphModule(module, graph), inputs, outputs


class _Trial(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.causes: dict[fx.Node, str] = {}

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call_") and not changes_state(node) and not is_telemetry(node):
            try:
                self._try(node)
            except Exception as error:
                is_named = str(error).startswith("cannot import")
                self.causes[node] = str(
                    error if is_named else unsupported(node.name, line_of(node), error)
                )
                leave_to_pytorch(self.causes[node])
        return super().run_node(node)

    def _try(self, node: fx.Node) -> None:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise GraphError("it takes a function")
        leaves, structure = flatten(
            [
                list(it) if isinstance(it, tuple) else dict(it)
                for it in self.fetch_args_kwargs_from_env(node)
            ]
        )
        tensors = [it for it in leaves if isinstance(it, torch.Tensor)]
        if not tensors and not isinstance(
            node.meta.get("example_value"), torch.Tensor | torch.SymInt
        ):
            raise GraphError("it is called for its effect")
        recorder = Recorder(
            lambda _: ("", line_of(node)), tensors[0].device.type if tensors else "cpu", False
        )
        given = [
            Value(Spec.of(it), it.requires_grad) if isinstance(it, torch.Tensor) else it
            for it in leaves
        ]
        args, kwargs = unflatten(recorder.arguments(given), structure)
        with recorder.recording():
            returned = getattr(self, node.op)(node.target, tuple(args), kwargs)
        trace = recorder.trace
        trace.results = [recorder.recorded(it) for it in flatten(returned)[0]]
        values = [it for it in (*trace.arguments, *trace.captured) if isinstance(it, Value)]
        names = {it: f"operand {index} of {node.name}" for index, it in enumerate(values)}
        program = Program(trace, [None] * len(leaves), lambda _: False, names)
        for result in trace.results:
            program.give(result)
