"""`compile_step`: forward, backward, clipping and update as one plan, on one rank or on several."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from .. import _native
from . import ranks
from .cache import Cache
from .capture import Capture, capture
from .errors import UnsupportedError
from .nodes import Spec, Value
from .optimizers import rates_of, rules_of, settings_of
from .program import draw_seed
from .runtime import DEVICES, runtime_for
from .stages import Stages, stages_of
from .step_plan import Call, Options, StepPlan
from .trees import flatten, identity, unflatten

_COMPUTATION = "what its step computes"
REMEDY = 'torch.compile(model, backend="shardwise") leaves that to PyTorch, and runs the rest'


def compile_step(
    loss_of: Callable[..., Any],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    precision: str = "f32",
    clip: float | None = None,
    strategy: str | os.PathLike[str] = "data",
    compress: str = "none",
    memory: float | None = None,
    transport: str | None = None,
) -> CompiledStep:
    """A function that takes one training step on its arguments, and returns what `loss_of` does.

    `loss_of(model, *args, **kwargs)` returns the loss, a tuple that starts with it, or a dict with
    the key `loss`. `precision` is `f32`, or `bf16` as under autocast. `clip` limits the norm of all
    gradients together, as `clip_grad_norm_` does.

    Under `torchrun`, `mpirun` or `srun`, each rank passes its own samples, and all get the result
    of one process on the whole batch. They start from the weights of rank 0. `strategy` is `data`,
    `auto` or a strategy file, `compress` is as for `comm_hook`, and `transport` is `shm` or `mpi`.

    `memory` is the gigabytes that weights, the optimiser's state and activations may take on each
    rank. Past it, or past what is free, the step recomputes activations.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(optimizer, "param_groups"):
        raise TypeError(
            "compile_step takes a function, a torch.nn.Module and an optimiser, in that order"
        )
    if precision not in ("f32", "bf16"):
        raise ValueError(f"precision is 'f32' or 'bf16', not {precision!r}")
    if clip is not None and not 0 < clip < math.inf:
        raise ValueError(f"clip is a positive norm or None, not {clip}")
    if strategy not in ("data", "auto") and not os.path.isfile(strategy):
        raise ValueError(f"strategy is 'data', 'auto' or a file, and there is no file {strategy!r}")
    if memory is not None and not 0 < memory < math.inf:
        raise ValueError(f"memory is a positive number of gigabytes or None, not {memory}")
    _native.check_compression(compress)
    # The step does the work of both wrappers.
    model = getattr(model, "_orig_mod", model)
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    budget = None if memory is None else min(int(memory * 1e9), 2**63)
    options = Options(precision, clip, os.fspath(strategy), compress, budget)
    return CompiledStep(loss_of, model, optimizer, options, ranks.team_by(transport))


class CompiledStep:
    """What `compile_step` returns."""

    def __init__(
        self,
        loss_of: Callable[..., Any],
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: Options,
        team: _native.Team | None,
    ) -> None:
        self._loss_of, self._model, self._optimizer = loss_of, model, optimizer
        self._options, self._team = options, team
        self._cache: Cache[Capture, StepPlan] = Cache()
        self._strategies: dict[str, _native.Strategy] = {}
        # What compression has left out of each gradient so far.
        self._feedback: dict[str, torch.Tensor] = {}
        self._needs_closure = _needs_closure(optimizer)
        self._stages = stages_of(team) if team else None
        if team:
            self.gather()
            ranks.broadcast(team, [*model.parameters(), *model.buffers(), *self._parameters()])

    @property
    def rank(self) -> int:
        return self._team.rank if self._team else 0

    @property
    def world_size(self) -> int:
        return self._team.size if self._team else 1

    @property
    def bytes_sent(self) -> int:
        """What this rank has sent to the others so far."""
        return self._team.bytes_sent if self._team else 0

    @property
    def strategy(self) -> str:
        """How the layers of the latest trace are split over the ranks, as a strategy file."""
        return str(next(reversed(self._strategies.values()), ""))

    def gather(self) -> None:
        """Gives all ranks the current weights and optimiser state, where a pipeline has them apart.

        Calling or copying the model and `state_dict()` do this too, but `parameters()` does not.
        """
        if self._stages:
            self._stages.gather()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        calls = []

        def closure() -> torch.Tensor:
            calls.append(self._run(args, kwargs))
            return calls[-1].loss

        if self._needs_closure:
            self._optimizer.step(closure)
        else:
            closure()
            if calls[0].plan.update is None:
                self._optimizer.step()
        return calls[0].returned

    def _parameters(self) -> list[torch.Tensor]:
        return [it for group in self._optimizer.param_groups for it in group["params"]]

    def _run(self, args: Any, kwargs: Any) -> Call:
        leaves, structure = flatten((args, kwargs))
        for parameter in self._parameters():
            parameter.grad = None
        with torch.no_grad():
            if self._team and self._stages:
                with self._stages.stepping():
                    call = self._prepare_together(self._team, self._stages, leaves, structure)
                held = [(call.states[name], it) for name, it in call.plan.holders.items()]
                if self._stages.scatter(call.all_tensors(), held):
                    self._stages.watch(self._model, self._optimizer)
            else:
                shapes = tuple(_shape(it) for it in leaves)
                call = self._prepare(leaves, structure, shapes, ())
                call.plan.compile()
                call.attach(self._feedback)
                call.seed = draw_seed() if call.plan.ports.is_random else None
            call.run()
        return call

    def _prepare(self, leaves: list[Any], structure: Any, shapes: Any, shares: Any) -> Call:
        """Finds or makes the graph for a whole batch with these `shapes`, on this rank alone."""
        runtime = runtime_for(self._device(), self._team)

        def traced(stand_ins: list[Any]) -> Any:
            args, kwargs = unflatten(stand_ins, structure)
            return self._loss_of(self._model, *args, **kwargs)

        def trace(symbolic: bool) -> Capture:
            _check_call(self._loss_of, self._model, *unflatten(leaves, structure))
            arguments = [_argument(*it) for it in zip(leaves, shapes, strict=True)]
            how = runtime.device, self._options.precision == "bf16", symbolic
            return capture(traced, self._model, self._loss_of, arguments, *how)

        def plan(entry: Capture) -> StepPlan:
            return StepPlan(entry, shapes, shares, runtime, self._optimizer, self._options)

        signature = structure, runtime.device, [_signature(it) for it in leaves]
        settings = runtime, shares, settings_of(self._optimizer)
        try:
            entry, found = self._cache.find(
                signature, shapes, settings, Capture.changed, trace, plan
            )
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}. {REMEDY}.") from None
        return Call(entry, found, leaves)

    def _prepare_together(
        self, team: _native.Team, stages: Stages, leaves: list[Any], structure: Any
    ) -> Call:
        batches = stages.exchange(_attempt(lambda: _batch(leaves)))
        ranks.require_alike(
            [sample for _, sample in batches],
            f"the shapes of a sample, which are {' and '.join(str(it) for _, it in batches)}; "
            "pad the samples of all ranks to one length",
        )
        shares = tuple(samples for samples, _ in batches)
        shapes = tuple(
            (sum(shares), *shape[1:]) if shape else shape for shape in map(_shape, leaves)
        )
        prepared: list[Call] = []

        def prepare() -> Any:
            prepared.append(call := self._prepare(leaves, structure, shapes, shares))
            seed = draw_seed().tolist() if call.plan.ports.is_random else None
            return self._common(call, leaves, stages), seed, call.is_attached(self._feedback)

        common, seeds, are_attached = zip(*ranks.exchange(team, _attempt(prepare)), strict=True)
        for what in common[0]:
            ranks.require_alike([it[what] for it in common], what)
        [call], step = prepared, common[0][_COMPUTATION]
        call.seed = seeds[0] and torch.tensor(seeds[0])
        if all(are_attached):
            call.attach(self._feedback)
            return call
        if step not in self._strategies:
            self._strategies[step] = call.plan.choose()
        ranks.exchange(team, _attempt(lambda: call.plan.compile(self._strategies[step])))
        changed = ranks.exchange(team, call.changed_states())
        holders: dict[str, list[int]] = {}
        for rank, names in enumerate(changed):
            for name in names:
                holders.setdefault(name, []).append(rank)
        call.plan.holders = {name: it for name, it in holders.items() if len(it) < team.size}
        # On GPUs, all ranks must attach at the same moment.
        ranks.exchange(team, _attempt(lambda: call.attach(self._feedback, anew=True)))
        return call

    def _common(self, call: Call, leaves: list[Any], stages: Stages) -> dict[str, str]:
        """What must be the same on all ranks, for their weights to stay so."""
        # Only rank 0 reads a strategy file.
        options = replace(self._options, strategy=str(self._options.strategy == "auto"))
        state: dict[str, Any] = next(iter(self._optimizer.state.values()), {})
        state = {} if stages.are_apart else state
        sample = [
            it.flatten()[:4].tolist() for it in state.values() if isinstance(it, torch.Tensor)
        ]
        return {
            _COMPUTATION: f"{call.entry.fingerprint} {rules_of(self._optimizer)} {options}",
            "a tensor with no axes; give it an axis of samples, or one value on all ranks": repr(
                [it.item() for it in leaves if _shape(it) == ()]
            ),
            "its learning rate or momentum": repr(rates_of(self._optimizer)),
            "its optimiser's state; load a checkpoint on all ranks": repr(sample),
        }

    def _device(self) -> torch.device:
        devices = {it.device for it in self._parameters()}
        device = next(iter(devices))
        if len(devices) > 1 or device.type not in DEVICES:
            names = " and ".join(sorted(map(str, devices)))
            raise ValueError(f"the parameters must be on the CPU or on one GPU, not on {names}")
        return device


def _attempt(work: Callable[[], Any]) -> Any:
    """Its result or its exception, for the other ranks to hear of."""
    try:
        return work()
    except Exception as error:
        return error


def _check_call(loss_of: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> None:
    function = loss_of.forward if isinstance(loss_of, torch.nn.Module) else loss_of
    try:
        # Some built-in functions have no signature.
        with contextlib.suppress(ValueError):
            inspect.signature(function, follow_wrapped=False).bind(model, *args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"a step calls `loss_of(model, *args, **kwargs)`, which failed: {error}. Write it as "
            "`def loss_of(model, x, y): return F.cross_entropy(model(x), y)`"
        ) from None


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _shape(leaf: Any) -> tuple[int, ...] | None:
    return tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else None


def _signature(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return identity(leaf)
    if leaf.requires_grad:
        raise ValueError(
            "an argument requires a gradient, which a step does not pass back; detach it, or "
            "compute it within the function"
        )
    if leaf.layout != torch.strided or leaf.is_nested:
        raise TypeError("an argument is a sparse or nested tensor; pass a dense one")
    return leaf.dtype, leaf.ndim, leaf.device, leaf.is_contiguous() or Spec.of(leaf).layout


def _argument(leaf: Any, shape: tuple[int, ...] | None) -> Any:
    if shape is None:
        return leaf
    like = torch.empty_permuted(shape, Spec.of(leaf).layout, dtype=leaf.dtype, device="meta")
    return Value(Spec.of(like)._replace(device=leaf.device), varies=True)


def _batch(leaves: list[Any]) -> tuple[int, list[Any]]:
    """A rank's number of samples, and the shapes of one."""
    shapes = [shape for shape in map(_shape, leaves) if shape]
    if len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            "on several ranks the first axis of each tensor is its samples, but the arguments "
            f"have the shapes {[list(it) for it in shapes]}; keep what all ranks share in a "
            "buffer or a closure"
        )
    return shapes[0][0], [list(shape[1:]) for shape in shapes]
