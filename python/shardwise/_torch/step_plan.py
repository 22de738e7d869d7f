"""A whole training step for one size of batch, and one call of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from .. import _native
from .capture import Capture
from .errors import unsupported
from .explain import observed
from .nodes import Value
from .optimizers import Trained, Update, rules_of
from .program import Port, Program, gradients_of
from .runtime import Attachment, Executable, Lease, Runtime, can_borrow, overlap
from .sizes import Size
from .trees import flatten, unflatten

# Smaller gradients are sent whole. They are few of the bytes, and every value of a bias matters.
LEAST_COMPRESSED = 1024


@dataclass(frozen=True)
class Options:
    precision: str
    clip: float | None
    strategy: str
    compress: str
    # In bytes.
    memory: int | None


class StepPlan:
    """`shares` are the samples of each rank, or nothing on one."""

    def __init__(
        self,
        entry: Capture,
        shapes: Any,
        shares: tuple[int, ...],
        runtime: Runtime,
        optimizer: torch.optim.Optimizer,
        options: Options,
    ) -> None:
        self.runtime, self.options, self.shares = runtime, options, shares
        trace = entry.trace
        olds = [flatten(it.container.get(it.key, None))[0] for it in entry.kept]
        replaced = {id(it) for leaves in olds for it in leaves}

        def borrowed(value: Value) -> bool:
            tensor = trace.captured.get(value)
            is_steady = tensor is not None and id(tensor) not in replaced
            return is_steady and can_borrow(tensor, value.spec.layout, runtime.device)

        program = Program(trace, shapes, borrowed, entry.names)
        for result in (*trace.results, *(leaf for it in entry.kept for leaf in it.leaves)):
            program.give(result)
        self.ports = program.finish()
        self.written = {entry.names[it] for it in program.importer.writes if it.node is None}
        self._per_sample = [
            it.name for it in self.ports.inputs if it.value not in trace.captured and it.layout
        ]
        self._graph, self._precision = program.graph, program.cx.precision
        self.update: Update | None = None
        # For an optimiser that takes its step itself.
        self.gradients: list[Port] = []
        # Those of the parameters that it does not hold, which another optimiser may.
        self.others: list[Port] = []
        self.executable: Executable | None = None
        # In a pipeline, the ranks that update each tensor which not all do.
        self.holders: dict[str, list[int]] = {}
        self._descend(entry, program, optimizer)

    def _descend(self, entry: Capture, program: Program, optimizer: torch.optim.Optimizer) -> None:
        graph, captured = program.graph, entry.trace.captured
        groups = {
            id(it): at for at, group in enumerate(optimizer.param_groups) for it in group["params"]
        }
        variables = [
            it for value, it in program.sources.items() if value in captured and value.requires_grad
        ]
        loss = program.cx.tensor(program.importer.read(entry.loss)).expr
        answers = graph.gradients(loss, [expr for _, expr in variables])
        ports, states, gradients = [], [], []
        for (port, state), gradient in zip(variables, answers, strict=True):
            if gradient and id(captured[port.value]) in groups:
                ports.append(port)
                states.append(state)
                gradients.append(gradient)
            elif gradient:
                self.others.append(_output(graph, port, gradient))
        if not ports:
            raise ValueError("the loss does not depend on any of the optimiser's parameters")
        if self.shares and self.options.compress != "none":
            gradients = [
                it.compressed(f"{port.name}.feedback")
                if captured[port.value].numel() >= LEAST_COMPRESSED
                else it
                for port, it in zip(ports, gradients, strict=True)
            ]
        rules = rules_of(optimizer)
        can_update = all(
            port.name in self.ports.states
            and port.name not in self.written
            and state.dtype == "float32"
            for port, state in zip(ports, states, strict=True)
        )
        if rules is None or not can_update:
            self.gradients = [_output(graph, *it) for it in zip(ports, gradients, strict=True)]
            return
        tensors = [captured[port.value] for port in ports]
        trained = [
            Trained(port.name, it, groups[id(it)]) for port, it in zip(ports, tensors, strict=True)
        ]
        self.update = Update(optimizer, rules, trained)
        self.update.record(graph, states, gradients, self.options.clip)
        self.written.update(port.name for port in ports)

    def choose(self) -> _native.Strategy:
        """All ranks call this, before they compile."""
        options, batch = self.options, (sum(self.shares), self._per_sample)
        how = options.strategy, options.compress, options.memory
        return self.runtime.engine.choose(self._graph, self._precision, batch, *how)

    def compile(self, strategy: _native.Strategy | None = None) -> None:
        if self.executable:
            return
        engine, graph = self.runtime.engine, self._graph
        if strategy is None:
            plans = engine.compile(graph, self._precision, None, self.options.memory)
        else:
            batch, how = (
                (self.shares, self._per_sample),
                (self.options.compress, self.options.memory),
            )
            plans = [engine.compile_split(graph, self._precision, batch, strategy, *how)]
        self.executable = Executable(self.runtime, plans)
        del self._graph


def _output(graph: _native.Graph, port: Port, gradient: _native.Expr) -> Port:
    graph.output(f"{port.name}.grad", gradient)
    return Port(f"{port.name}.grad", port.value, port.layout)


class Call:
    def __init__(self, entry: Capture, plan: StepPlan, leaves: list[Any]) -> None:
        self.entry, self.plan = entry, plan
        self._tensors = entry.trace.tensors(leaves)
        plan.ports.check(self._tensors)
        if plan.ports.writes_to_shared_memory(self._tensors):
            raise unsupported(
                "a write", "", "its tensor shares its memory with another of the step"
            )
        self.states = {name: self._tensors[port.value] for name, port in plan.ports.states.items()}
        self.states |= plan.update.moments() if plan.update else {}
        self._lease: Lease | None = None
        self.seed: Any = None
        self._attachment: Attachment | None = None
        self.returned: Any = None
        self.loss: Any = None

    def all_tensors(self) -> Iterator[torch.Tensor]:
        return chain(self._tensors.values(), self.states.values())

    def changed_states(self) -> list[str]:
        """The tensors that this rank's part of the step changes."""
        assert self.plan.executable
        read = self.plan.ports.states.keys() - self.plan.written
        return [it for it in self.plan.executable.states if it in self.states and it not in read]

    def is_attached(self, feedback: dict[str, torch.Tensor]) -> bool:
        if not (executable := self.plan.executable):
            return False
        self._lease = executable.lease()
        return (
            executable.attachments(self._lease).get(self._addresses(executable, feedback))
            is not None
        )

    def attach(self, feedback: dict[str, torch.Tensor], anew: bool = False) -> None:
        assert self.plan.executable
        self._lease = self._lease or self.plan.executable.lease()
        self._attachment = self._attach(self.plan.executable, self._lease, feedback, anew)

    def run(self) -> None:
        plan, ports, tensors, attachment = (
            self.plan,
            self.plan.ports,
            self._tensors,
            self._attachment,
        )
        lease, self._lease = self._lease, None
        assert plan.executable and lease and attachment
        ports.feed(attachment, tensors, self.seed)
        if plan.update:
            plan.update.feed(attachment)
        with observed(plan.executable, ports.counts, 0):
            attachment.run()
        torch.autograd.graph.increment_version(
            [it for name, it in self.states.items() if name in plan.written]
        )
        ports.count(tensors)
        for value in ports.written:
            tensors[value].copy_(self._own_part(ports.result(attachment, value), tensors[value]))
        if plan.update:
            plan.update.finish()
        for port in plan.others:
            parameter, gradient = tensors[port.value], port.copied(attachment.outputs[port.name])
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

        def result(it: Any) -> Any:
            if isinstance(it, Value):
                return ports.result(attachment, it)
            return ports.constants[it] if isinstance(it, Size) else it

        for container, key, leaves, structure in self.entry.kept:
            container[key] = unflatten(map(result, leaves), structure)
        results = self.entry.trace.results
        leaves = [result(it) for it in results]
        self.returned = unflatten(leaves, self.entry.structure)
        self.loss = next(
            leaf for leaf, it in zip(leaves, results, strict=True) if it is self.entry.loss
        )
        if not plan.update:
            self._leave_gradients(attachment, lease)

    def _own_part(self, whole: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """Of an argument that the function has changed, this rank's samples."""
        if whole.shape == target.shape:
            return whole
        return whole.split(self.plan.shares)[self.plan.runtime.rank]

    def _addresses(
        self, executable: Executable, feedback: dict[str, torch.Tensor]
    ) -> tuple[int, ...]:
        for name in executable.states.keys() - self.states.keys():
            if name not in feedback or list(feedback[name].shape) != executable.states[name]:
                shape, device = executable.states[name], self.plan.runtime.device
                feedback[name] = torch.zeros(shape, dtype=torch.float32, device=device)
            self.states[name] = feedback[name]
        return tuple(self.states[name].data_ptr() for name in executable.states)

    def _attach(
        self, executable: Executable, lease: Lease, feedback: dict[str, torch.Tensor], anew: bool
    ) -> Attachment:
        addresses, known = self._addresses(executable, feedback), executable.attachments(lease)
        if anew:
            known.drop(addresses)
        if known.get(addresses) is None:
            read = self.plan.ports.states.keys() - self.plan.written
            written = [it for name, it in self.states.items() if name not in read]
            if overlap(written, [self.states[name] for name in read]):
                cause = "one of them changes; tie weights by using one parameter for both"
                raise unsupported("two tensors that share their memory", "", cause)
        return executable.attach(lease, addresses)

    def _leave_gradients(self, attachment: Attachment, lease: Lease) -> None:
        parameters = [self._tensors[port.value] for port in self.plan.gradients]
        for parameter, gradient in zip(
            parameters, gradients_of(self.plan.gradients, attachment, lease), strict=True
        ):
            parameter.grad = gradient
        if self.plan.options.clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, self.plan.options.clip)
