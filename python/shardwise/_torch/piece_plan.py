"""A graph's forward and backward pass for one set of sizes, as a function for autograd."""

from __future__ import annotations

from collections import Counter
from functools import reduce
from typing import Any

import torch

from .errors import Refusal
from .explain import observed
from .nodes import Trace, Value, leaves, mapped
from .program import Port, Program, draw_seed, gradients_of
from .runtime import Attachment, Executable, Lease, Runtime, can_borrow
from .sizes import Size


class PiecePlan:
    def __init__(self, trace: Trace, given: list[Any], sizes: Any, runtime: Runtime) -> None:
        self._trace = trace
        tensors = self._trace.tensors(given)
        written = {it.root for node in trace.nodes() for it in node.writes}

        def borrowed(value: Value) -> bool:
            is_parameter = isinstance(tensors[value], torch.nn.Parameter) and value not in written
            return is_parameter and can_borrow(tensors[value], value.spec.layout, runtime.device)

        program = Program(
            trace, sizes, borrowed, {it: f"tensor {at}" for at, it in enumerate(tensors)}
        )
        self._views = _views_to_replay(trace)
        for result in trace.results:
            if result not in self._views if isinstance(result, Value) else True:
                program.give(result)
        for view in self._views:
            if view.root.node:
                program.give(view.root, view.root.spec.layout)
            for size in _sizes_behind(view):
                program.give(size)
        self.ports = program.finish()
        # Autograd's view of it: the tensors that need a gradient, and the results that have one.
        self.variables: list[Port] = []
        self.dependents: list[list[Value]] = []  # the results of each variable
        self.results = [
            *self.ports.outputs,
            *(it for it in self.ports.constants if isinstance(it, Value)),
        ]
        self.tracked = [it for it in self.ports.outputs.values() if it.value.requires_grad]
        late = self._differentiate(program, tensors)
        self.executable = Executable(
            runtime, runtime.engine.compile(program.graph, program.cx.precision, late)
        )

    def _differentiate(self, program: Program, tensors: dict[Value, torch.Tensor]) -> str | None:
        """Asks for the gradients. Returns the first input that comes after the forward pass."""
        graph = program.graph
        sources = [it for value, it in program.sources.items() if tensors[value].requires_grad]
        if not (sources and self.tracked):
            return None
        variables, terms = [it for _, it in sources], []
        for port in self.tracked:
            result = program.importer.read(port.value).arranged(port.layout)
            given = graph.input(f"{port.name}.grad", result.shape, "float32")
            terms.append(result.apply("mul", given).apply("sum"))
        # Nothing reads these requests. They only tell which results depend on which variables.
        reached = [graph.gradients(it, variables) for it in terms]
        total = reduce(lambda total, term: total.apply("add", term), terms)
        for index, gradient in enumerate(graph.gradients(total, variables)):
            if gradient:
                port = sources[index][0]
                self.variables.append(Port(f"{port.name}.grad", port.value, port.layout))
                self.dependents.append(
                    [
                        it.value
                        for it, found in zip(self.tracked, reached, strict=True)
                        if found[index]
                    ]
                )
                graph.output(self.variables[-1].name, gradient)
        return f"{self.tracked[0].name}.grad" if self.variables else None

    def call(self, given: list[Any]) -> list[Any]:
        """The leaves of the graph's result. If it raises, nothing has changed."""
        tensors = self._trace.tensors(given)
        self.ports.check(tensors)
        if self.ports.writes_to_shared_memory(tensors):
            raise Refusal("a graph writes to a tensor that shares its memory with another argument")
        if self.variables:
            # The graph may switch autograd on for itself.
            with torch.enable_grad():
                found = _Function.apply(
                    self, tensors, *(tensors[it.value] for it in self.variables)
                )
        else:
            found = self.forward(tensors)[0]
        known = dict(zip(self.results, found, strict=True))
        for value in self.ports.written:
            target, new = tensors[value], known.pop(value)
            with torch.set_grad_enabled(
                new.requires_grad and not (target.is_leaf and target.requires_grad)
            ):
                target.copy_(new)
        known |= tensors

        def result(it: Any) -> Any:
            if isinstance(it, Size):
                return self.ports.constants[it]
            if not isinstance(it, Value):
                return it
            if it not in known and it.node:
                args, kwargs = mapped(result, (it.node.args, it.node.kwargs))
                with torch.set_grad_enabled(it.node.grad_enabled):
                    known[it] = leaves(it.node.op(*args, **kwargs))[it.node.results.index(it)]
            return known[it]

        return [result(it) for it in self._trace.results]

    def attach(self, lease: Lease, tensors: dict[Value, torch.Tensor]) -> Attachment:
        states = (tensors[self.ports.states[name].value] for name in self.executable.states)
        return self.executable.attach(lease, tuple(it.data_ptr() for it in states))

    @torch.no_grad()
    def forward(self, tensors: dict[Value, torch.Tensor]) -> tuple[list[torch.Tensor], Lease]:
        ports, lease = self.ports, self.executable.lease()
        attachment = self.attach(lease, tensors)
        ports.feed(attachment, tensors, draw_seed() if ports.is_random else None)
        with observed(self.executable, ports.counts, 0):
            attachment.run()
        ports.count(tensors)
        return [ports.result(attachment, it) for it in self.results], lease


class _Function(torch.autograd.Function):
    """The arena holds all that the backward pass needs, so it stays leased until then."""

    @staticmethod
    def forward(ctx: Any, plan: PiecePlan, tensors: dict[Value, torch.Tensor], *_: Any) -> Any:
        results, lease = plan.forward(tensors)
        ctx.plan, ctx.states = (
            plan,
            {it.value: tensors[it.value] for it in plan.ports.states.values()},
        )
        ctx.addresses = [it.data_ptr() for it in ctx.states.values()]
        # As a saved tensor the arena is freed, recomputed or offloaded like any activations.
        arena = lease.arena.bytes[: plan.executable.size]
        ctx.lease = None if arena.is_cpu else lease
        # With the weights, autograd refuses a backward pass after one has changed.
        ctx.save_for_backward(lease.shared(arena) if arena.is_cpu else arena, *ctx.states.values())
        pairs = zip(plan.results, results, strict=True)
        ctx.mark_non_differentiable(*(it for value, it in pairs if not value.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        plan, [arena, *_] = ctx.plan, ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("shardwise gives no second derivatives; run this part in eager mode")
        if [it.data_ptr() for it in ctx.states.values()] != ctx.addresses:
            raise RuntimeError("a parameter has moved in memory since the forward pass")
        lease = Lease.BY_ADDRESS.get(arena.data_ptr())
        if lease is None or torch._C._autograd._get_current_graph_task_keep_graph():
            # The pass overwrites the activations, so one that may be repeated gets a copy.
            lease = plan.executable.lease()
            attachment = plan.attach(lease, ctx.states)
            lease.arena.bytes[: len(arena)].copy_(arena)
        else:
            attachment, ctx.lease = plan.attach(lease, ctx.states), None
        gradients = dict(zip(plan.results, given, strict=True))
        for port in plan.tracked:
            view, gradient = attachment.inputs[f"{port.name}.grad"], gradients[port.value]
            view.zero_() if gradient is None else view.copy_(gradient.permute(port.layout))
        with observed(plan.executable, Counter(), 1):
            attachment.run(1)
        found = zip(gradients_of(plan.variables, attachment, lease), plan.dependents, strict=True)
        # An optimiser skips a weight with no gradient, and would still decay one with zeros.
        used = {value for value, it in gradients.items() if it is not None}
        return None, None, *(it if used.intersection(results) else None for it, results in found)


def _views_to_replay(trace: Trace) -> set[Value]:
    """The results that share memory with an argument or with another result. A later write must
    reach both, so PyTorch takes these views itself.
    """
    results = {it for it in trace.results if isinstance(it, Value)}
    roots = Counter(it.root for it in results)
    return {it for it in results if it.root.node is None or (it.base and roots[it.root] > 1)}


def _sizes_behind(view: Value) -> list[Any]:
    """The sizes, and the tensors other than their bases, that the views up to `view` take."""
    if view.base is None or view.node is None:
        return []
    arguments = leaves((view.node.args, view.node.kwargs))
    own = [it for it in arguments if isinstance(it, Size | Value) and it is not view.base]
    return own + _sizes_behind(view.base)
