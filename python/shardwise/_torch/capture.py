"""Traces the function of `compile_step`, with all that it takes from Python and does to it."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from .cache import Entry
from .containers import MISSING, Contents
from .errors import unsupported
from .nodes import Spec, Trace, Value, mapped, name_of
from .sizes import SYMBOLIC, Size
from .trace import TOGGLED, Recorder, Traced
from .trees import flatten
from .watch import Change, Watch, is_same

_NOT_THE_USERS = (torch.__file__.removesuffix("__init__.py"), __file__.removesuffix("capture.py"))


class Kept(NamedTuple):
    """Tensors that the function has put in an attribute or its like, as a flattened tree."""

    container: Any
    key: Any
    leaves: list[Any]
    structure: Any


@dataclass(eq=False)
class Capture(Entry):
    loss: Any = None
    names: dict[Value, str] = field(default_factory=dict)
    kept: list[Kept] = field(default_factory=list)
    watch: Any = None

    def changed(self) -> str:
        """What has changed since the trace, if anything."""
        captured = self.trace.captured
        for _, key, old, new in self.watch.changes():
            (before, structure), (now, other) = flatten(old), flatten(new)
            is_alike = structure == other and before and all(map(_is_replacement, before, now))
            if not (is_alike and self.watch.replace(old, new)):
                return f"`{key}` has changed; to vary a number, pass it as a tensor"
            successors = dict(zip(map(id, before), now, strict=True))
            captured.update({value: successors.get(id(it), it) for value, it in captured.items()})
        if self.watch.has_grown():
            return "a list, a dict or an object that the function uses has gained or lost an entry"
        for value, it in captured.items():
            has_hook = it._backward_hooks or it._post_accumulate_grad_hooks
            if it.requires_grad != value.requires_grad or Spec.of(it) != value.spec or has_hook:
                return f"`{self.names[value]}` has changed"
        for value, elements in self.trace.inspected.items():
            if not torch.equal(captured[value], elements):
                return f"Python reads the elements of `{self.names[value]}`, which have changed"
        return ""

    @cached_property
    def fingerprint(self) -> str:
        """Equal on ranks that have traced the same computation, whatever their sizes were."""
        numbers: dict[Value, int] = {}

        def plain(it: Any) -> Any:
            if isinstance(it, Value):
                return numbers.setdefault(it, len(numbers)), it.spec.dtype, it.requires_grad
            return (
                "size" if isinstance(it, Size) else it.type if isinstance(it, torch.device) else it
            )

        calls = [(name_of(it.op), mapped(plain, (it.args, it.kwargs))) for it in self.trace.nodes()]
        fixed = [it.fixed.tolist() for it in self.trace.nodes() if it.fixed is not None]
        return hashlib.sha256(repr((calls, fixed)).encode()).hexdigest()


def _is_replacement(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor):
        return is_same(old, new)
    are_plain = type(old) is type(new) is torch.Tensor
    return (
        are_plain and Spec.of(old) == Spec.of(new) and not (old.requires_grad or new.requires_grad)
    )


def capture(
    call: Callable[[list[Any]], Any],
    model: torch.nn.Module,
    function: Any,
    arguments: Sequence[Any],
    device: torch.device,
    autocast: bool,
    symbolic: bool,
) -> Capture:
    """Traces `call` of `arguments`, which has a `Value` for each tensor. It calls `function`."""
    recorder = Recorder(_Locator(model), device.type, symbolic)
    watch = Watch([model, function, *(it for it in arguments if not isinstance(it, Value))])
    result, drawn = Capture(recorder.trace, None, watch=watch), _random_states()
    try:
        with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, autocast):
            stand_ins = recorder.arguments(arguments)
            with recorder.recording(), watch.observing():
                returned = call(stand_ins)
    finally:
        effects = _undone(watch.effects())
    tallies = []
    for effect, holds_tensors in effects:
        if holds_tensors:
            leaves, structure = flatten(effect.new)
            result.kept.append(Kept(*effect[:2], mapped(recorder.recorded, leaves), structure))
        elif _is_counting(effect) and watch.is_only_counted(effect.key):
            tallies.append(effect)
        elif _is_counting(effect):
            recorder.trace.single_use = (
                f"the function changes `{effect.key}`; keep that in a buffer"
            )
    watch.settle(ignored=tallies)
    if _random_states() != drawn:
        recorder.trace.single_use = "Python draws random numbers; draw them with PyTorch"
    leaves, result.structure = flatten(returned)
    recorder.trace.results = [recorder.recorded(it) for it in leaves]
    result.loss = recorder.recorded(_loss_in(returned))
    result.names = _names(recorder.trace, model)
    _check_gradients(result, model)
    return result


def _undone(effects: list[Change]) -> list[tuple[Change, bool]]:
    """Takes traced tensors out of the user's objects, where a run will put real ones. Returns each
    effect, with whether it held any.
    """
    marked = [
        (it, any(isinstance(leaf, (Traced, *SYMBOLIC)) for leaf in flatten(it.new)[0]))
        for it in effects
    ]
    for container, key, old, _ in (effect for effect, holds_tensors in marked if holds_tensors):
        if old is MISSING:
            del container[key]
        else:
            container[key] = old
    return marked


def _is_counting(effect: Change) -> bool:
    """Whether a number or a generator has moved on, so that the next call would see another."""
    if isinstance(effect.container, Contents):
        pairs = zip(effect.old, effect.new, strict=False)
        return any(not is_same(old, new) and isinstance(new, int | float) for old, new in pairs)
    return isinstance(effect.new, int | float | bytes | np.number)


def _random_states() -> tuple[Any, ...]:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position


def _loss_in(returned: Any) -> torch.Tensor:
    if isinstance(returned, Mapping):
        loss = returned.get("loss")
    else:
        loss = returned[0] if isinstance(returned, tuple | list) and returned else returned
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            "the function must return the loss, a tuple that starts with it, or a dict with the "
            f"key 'loss', and not {type(returned).__name__}"
        )
    shape = loss.value.spec.shape if isinstance(loss, Traced) else loss.shape
    if any(size != 1 for size in shape):
        raise ValueError(f"the loss has the shape {list(shape)}; take its mean or its sum")
    if not loss.requires_grad:
        raise ValueError("the loss does not depend on any parameter that requires a gradient")
    return loss


def _names(trace: Trace, model: torch.nn.Module) -> dict[Value, str]:
    known = {id(it): name for name, it in (*model.named_buffers(), *model.named_parameters())}
    names = {it: f"argument {at}" for at, it in enumerate(trace.arguments) if isinstance(it, Value)}
    for index, (value, tensor) in enumerate(trace.captured.items()):
        names[value] = known.get(id(tensor), f"captured tensor {index}")
    return names


def _check_gradients(result: Capture, model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if module._backward_hooks:
            raise unsupported(f"the backward hook on `{name}`", "", "no hook runs within a plan")
    for value, tensor in result.trace.captured.items():
        if tensor.requires_grad != value.requires_grad:
            raise unsupported(f"`{result.names[value]}`", "", TOGGLED)
        if tensor.grad_fn is not None:
            cause = "it was computed outside the function, so its gradient would be lost"
            raise unsupported(f"`{result.names[value]}`", "", cause)
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise unsupported(
                f"the hook on `{result.names[value]}`", "", "no hook runs within a plan"
            )


class _Locator:
    """Finds the module that calls an op, and the nearest line outside PyTorch."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = {id(it): (name, bool(it._modules)) for name, it in model.named_modules()}

    def __call__(self, op: Any) -> tuple[str, str]:
        frame: FrameType | None = sys._getframe(1)
        layer = line = None
        while frame and frame.f_code is not capture.__code__ and (layer is None or line is None):
            file = frame.f_code.co_filename
            if line is None and not file.startswith(_NOT_THE_USERS):
                line = f"{file}:{frame.f_lineno}"
            if layer is None and frame.f_code.co_name == "forward":
                layer = self._modules.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        name, has_children = layer or ("", True)
        # A strategy treats all ops of one layer alike.
        own = name_of(op).partition(".")[0]
        return (f"{name}.{own}".lstrip(".") if has_children else name or own), line or ""
