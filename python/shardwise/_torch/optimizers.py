"""SGD, Adam and AdamW within the graph, on the optimiser's own state."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import optimizer as base

from .._native import Expr, Graph
from .runtime import Attachment

# The inputs with each group's learning rate and momentum, and each parameter's number of steps.
RATES, STEPS = "rates", "steps"


@dataclass(frozen=True)
class Rule:
    """What a group's update has fixed in the plan."""

    moments: tuple[str, ...]
    maximize: bool
    weight_decay: float
    nesterov: bool = False
    beta2: float = 0.0
    epsilon: float = 0.0
    decoupled: bool = False

    @property
    def is_adam(self) -> bool:
        return len(self.moments) == 2


def rules_of(optimizer: torch.optim.Optimizer) -> tuple[Rule, ...] | None:
    """One for each group, unless the optimiser must take its step itself."""
    kind, groups = type(optimizer), optimizer.param_groups
    if kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return None
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if own_hooks or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return None
    # A scheduler wraps `step` too, but only to see that it is called.
    step = vars(optimizer).get("step")
    if step and not (hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is kind.step):
        return None
    if any(len(set(map(id, group["params"]))) < len(group["params"]) for group in groups):
        return None
    if any(group.get("dampening") or group.get("amsgrad") for group in groups):
        return None

    def rule(group: dict[str, Any]) -> Rule:
        common = group["maximize"], float(group["weight_decay"])
        if kind is torch.optim.SGD:
            return Rule(
                ("momentum_buffer",) if group["momentum"] else (), *common, group["nesterov"]
            )
        decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay", False)
        beta2, epsilon = float(group["betas"][1]), float(group["eps"])
        return Rule(("exp_avg", "exp_avg_sq"), *common, False, beta2, epsilon, decoupled)

    return tuple(map(rule, groups))


def rates_of(optimizer: torch.optim.Optimizer) -> list[float]:
    """Each group's learning rate and momentum, or zero for any that it lacks."""
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    pairs = (
        (it.get("lr"), it.get("momentum") if is_sgd or "betas" not in it else it["betas"][0])
        for it in optimizer.param_groups
    )
    return [float(it or 0) for pair in pairs for it in pair]


def settings_of(optimizer: torch.optim.Optimizer) -> Hashable:
    """All about an optimiser that a plan depends on."""
    members = tuple(tuple(map(id, group["params"])) for group in optimizer.param_groups)
    return rules_of(optimizer), members


@dataclass
class Trained:
    """A parameter that gets a gradient."""

    name: str
    parameter: torch.Tensor
    group: int


class Update:
    """The optimiser's step, as a part of one plan."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, rules: Sequence[Rule], trained: list[Trained]
    ) -> None:
        self._optimizer, self._rules, self._trained = optimizer, rules, trained

    def record(
        self, graph: Graph, states: list[Expr], gradients: list[Expr], clip: float | None
    ) -> None:
        rates = graph.input(RATES, [2 * len(self._rules)], "float32")
        steps = graph.input(STEPS, [len(states)], "int32")
        scale = graph.scalar(1.0) if clip is None else _clipping(graph, gradients, clip)
        scalars = [
            [scale.apply("neg") if rule.maximize else scale]
            + [rates.slice(0, at, at + 1, 1).reshape([]) for at in (2 * group, 2 * group + 1)]
            for group, rule in enumerate(self._rules)
        ]
        for index, (it, state, gradient) in enumerate(
            zip(self._trained, states, gradients, strict=True)
        ):
            rule, step = self._rules[it.group], steps.slice(0, index, index + 1, 1)
            moments = [
                graph.state(f"{it.name}.{key}", state.shape, "float32") for key in rule.moments
            ]
            operands = [gradient, *scalars[it.group], step, state, *moments]
            if rule.is_adam:
                graph.adam(operands, rule.beta2, rule.epsilon, rule.weight_decay, rule.decoupled)
            else:
                graph.sgd(operands, rule.nesterov, rule.weight_decay)

    def moments(self) -> dict[str, torch.Tensor]:
        """The optimiser's tensors by the names of their states. Any that it lacks are made."""
        found = {}
        for it in self._trained:
            rule, parameter = self._rules[it.group], it.parameter
            state = self._optimizer.state[parameter] if rule.moments else {}
            if rule.is_adam and "step" not in state:
                group = self._optimizer.param_groups[it.group]
                device = parameter.device if group["fused"] or group["capturable"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            for key in rule.moments:
                moment = state.get(key)
                if moment is None:
                    moment = state[key] = torch.zeros_like(parameter)
                elif not _is_like(moment, parameter):
                    if moment.shape != parameter.shape:
                        shapes = f"{list(moment.shape)}, and the parameter {list(parameter.shape)}"
                        raise ValueError(f"the optimiser's `{key}` of `{it.name}` is {shapes}")
                    moment = state[key] = torch.empty_like(parameter).copy_(moment)
                found[f"{it.name}.{key}"] = moment
        return found

    def feed(self, attachment: Attachment) -> None:
        attachment.inputs[RATES].copy_(torch.tensor(rates_of(self._optimizer)))
        steps = self._steps()
        attachment.inputs[STEPS].copy_(torch.stack(steps) + 1 if steps else torch.ones(()))

    def finish(self) -> None:
        if steps := self._steps():
            torch._foreach_add_(steps, 1)
        # Else a scheduler warns that it has stepped before the optimiser.
        self._optimizer._opt_called = True

    def _steps(self) -> list[torch.Tensor]:
        state = self._optimizer.state
        return [state[it.parameter]["step"] for it in self._trained if self._rules[0].is_adam]


def _is_like(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_aligned = a.data_ptr() % 64 == 0
    return is_aligned and (a.stride(), a.shape, a.dtype, a.device) == (
        b.stride(),
        b.shape,
        b.dtype,
        b.device,
    )


def _clipping(graph: Graph, gradients: list[Expr], most: float) -> Expr:
    """What `clip_grad_norm_` multiplies each gradient by."""
    graph.enter("clip")
    total, *others = (it.apply("sum_of_squares") for it in gradients)
    for other in others:
        total = total.apply("add", other)
    norm = total.apply("sqrt").apply("add", graph.scalar(1e-6))
    scale = graph.scalar(most).apply("div", norm).apply("minimum", graph.scalar(1.0))
    graph.enter("")
    return scale
