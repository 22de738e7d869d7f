"""Records the ATen ops that a function calls, on tensors that have no elements.

Autograd is switched off meanwhile. It is autograd's dispatch that takes `linear`, `batch_norm` or
attention apart, so these arrive whole. The engine differentiates them itself.
"""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .errors import Refusal, UnsupportedError, unsupported
from .evaluate import evaluate
from .infer import Result, infer
from .nodes import Node, Spec, Trace, Value, leaves, mapped, name_of
from .sizes import SYMBOLIC, Size

# The layer and the line from which an op is being called.
Locate = Callable[[Any], tuple[str, str]]

_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
# These return their operand itself when there is nothing to do, whatever its size.
_IDLE = {"to", "type_as", "contiguous", "dropout", "resolve_conj", "resolve_neg"}
# Whether these copy their operand depends on which of its axes have size 1.
_MAY_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
TOGGLED = "the function changes its `requires_grad`; do that between steps, or use `detach`"
_LOCK = threading.RLock()


class Traced(torch.Tensor):
    """Stands for a tensor while a function is traced."""

    value: Value
    recorder: Recorder
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> Any:
        raise RuntimeError(
            "this tensor was kept from a function that shardwise has traced, and has no "
            "elements; have that function return it instead"
        )

    def __repr__(self) -> str:
        return f"<traced tensor {list(self.value.spec.shape)} of {self.dtype}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    # PyTorch would work these out from the symbolic sizes, and so pin those.
    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        shape, strides, *_ = self.value.spec
        with _disable_current_modes():
            like = torch.empty_strided(shape, strides, device="meta")
        return like.is_contiguous(memory_format=memory_format)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> torch.Tensor:
        return torch.ops.aten.contiguous.default(self, memory_format=memory_format)

    def stride(self, dim: int | None = None) -> Any:
        for size in self.shape:
            int(size)
        return self.value.spec.strides if dim is None else self.value.spec.strides[dim]

    def tolist(self) -> Any:
        return self.recorder.read("Tensor.tolist", torch.Tensor.tolist, (self,), {})

    def numpy(self, *, force: bool = False) -> Any:
        return self.recorder.read("Tensor.numpy", lambda it: it.cpu().numpy(), (self,), {})

    def register_hook(self, _: object) -> Any:
        raise self.recorder.refusal("Tensor.register_hook", "no hook runs within a plan")


class _DataAssignments(TorchFunctionMode):
    """`tensor.data = other` is no op, and would leave a parameter with no memory."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call == torch.Tensor.data.__set__:
            return self._recorder.assign_data(*args)
        return call(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    def __init__(self, locate: Locate, device: str, symbolic: bool) -> None:
        super().__init__()
        self.trace = Trace()
        self._locate, self._device, self._symbolic = locate, device, symbolic
        self._captured: dict[int, Value] = {}
        self._pins_count = True
        # For the memory on either side of an op that may have copied: that op's operands.
        self._maybe_shared: dict[Value, list[torch.Tensor]] = defaultdict(list)
        # Views of memory that their tensor has left.
        self._severed: set[Value] = set()

    def arguments(self, given: Sequence[Any], numbers_vary: bool = False) -> list[Any]:
        """What to call the function with, where `given` has a `Value` for each tensor."""
        stand_ins = []
        for argument in given:
            if isinstance(argument, Value):
                argument.varies &= self._symbolic
                self.trace.arguments.append(argument)
                stand_ins.append(self._stand_in(argument))
            elif type(argument) in (int, float) and numbers_vary and self._symbolic:
                size = Size(self._pin, argument, None, len(stand_ins))
                self.trace.arguments.append(size)
                stand_ins.append(torch.SymInt(size) if size.is_int() else torch.SymFloat(size))
            else:
                self.trace.arguments.append(None)
                stand_ins.append(argument)
        return stand_ins

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Libraries ask `is_compiling` before they look at a tensor's elements."""
        thread, before = threading.get_ident(), torch.compiler.is_compiling
        cached = torch.is_autocast_cache_enabled()
        with (
            _LOCK,
            mock.patch.object(
                torch.compiler, "is_compiling", lambda: threading.get_ident() == thread or before()
            ),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            _DataAssignments(self),
            self,
        ):
            # The cache would keep traced casts of the weights for the code that runs afterwards.
            torch.set_autocast_cache_enabled(False)
            try:
                yield
            finally:
                torch.set_autocast_cache_enabled(cached)
                torch.clear_autocast_cache()

    def recorded(self, leaf: Any) -> Any:
        """What stands in a trace for an argument of an op, or for a result of the function."""
        if isinstance(leaf, SYMBOLIC):
            return leaf.node
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not isinstance(leaf, Traced):
            return self._capture(leaf)
        if leaf.recorder is not self:
            Traced.__torch_dispatch__()
        if leaf.value in self._severed:
            raise self.refusal("an assignment to `data`", "the tensor's old memory is still in use")
        # Only an `autograd.Function` makes a graph while autograd is off.
        if leaf.grad_fn is not None:
            name = type(leaf.grad_fn).__name__.removesuffix("Backward")
            line = leaf.value.node.line if leaf.value.node else ""
            raise unsupported(name, line, "it has a backward pass of its own, in Python")
        return leaf.value

    def assign_data(self, target: torch.Tensor, source: torch.Tensor) -> None:
        value, other = self.recorded(target), self.recorded(source)
        is_alike = (value.spec.shape, value.spec.dtype) == (other.spec.shape, other.spec.dtype)
        if not is_alike or (value.base and value.root.node is None):
            cause = "it changes a shape, a type, or a view of a tensor from outside"
            raise self.refusal("an assignment to `data`", cause)
        if other.base is value and other.node and name_of(other.node.op) == "detach":
            return  # as after `p.data *= 2`
        results = (it for node in self.trace.nodes() for it in node.results)
        views = {it for it in results if it.root is value.root and it is not value}
        with torch.no_grad():
            target.copy_(source)
        self._severed |= views

    def refusal(self, what: str, cause: object) -> UnsupportedError:
        return unsupported(what, self._locate(what)[1], cause)

    def read(self, what: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Calls `function` on the real elements of its arguments."""

        def real(leaf: Any) -> Any:
            return evaluate(self.trace, leaf) if isinstance(leaf, Value) else leaf

        try:
            with _disable_current_modes():
                return function(*mapped(real, mapped(self.recorded, args)), **kwargs)
        except Refusal as cause:
            maker = self.recorded(args[0]).node
            if maker and name_of(maker.op) == "_is_all_true":
                return True  # `torch.distributions` checks an argument, and now a run does
            raise self.refusal(what, cause) from None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(op)
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if name == "detach_" and not args[0].requires_grad:
            return args[0]
        if name in _READS:
            return self.read(str(op), op, args, kwargs)
        # Within a handler, PyTorch hides the state of autocast.
        with torch.overrides.enable_reentrant_dispatch():
            casts = torch.is_autocast_enabled(self._device)
        autocast = torch.get_autocast_dtype(self._device) if casts else None
        node = Node(op, (), {}, [], torch.is_grad_enabled(), autocast, *self._locate(op))
        if name == "lift_fresh":  # `torch.tensor`, which has made its elements already
            node.fixed = args[0]
            return self._record(node, Result(Spec.of(args[0]), None))
        node.args, node.kwargs = mapped(self.recorded, args), mapped(self.recorded, kwargs)
        try:
            if torch.Tag.inplace_view in op.tags:
                raise Refusal("it changes a tensor's shape in place")
            returned = infer(op, node.args, node.kwargs, autocast)
        except Refusal as cause:
            raise unsupported(str(op), node.line, cause) from None
        kind = name.partition(".")[0]
        if written := _written(op, args, kwargs):
            return self._record_write(node, returned, written)
        result = args[0] if kind in _IDLE and returned.base == 0 else self._record(node, returned)
        if kind in _MAY_COPY and node.args[0].varies and _was_rearranged(node.args[0]):
            for it in (args[0], result):
                self._maybe_shared[self.recorded(it).root].append(args[0])
        return result

    def _record(self, node: Node, returned: Any) -> Any:
        operands = list(node.operands())
        varies = any(it.varies for it in operands) or any(
            isinstance(it, Size) for it in leaves((node.args, node.kwargs))
        )
        tracks = _tracks_gradient(node)

        def stand_in(result: Any) -> Any:
            if not isinstance(result, Result):
                return result
            base = None if result.base is None else operands[result.base]
            requires_grad = tracks and _is_continuous(result.spec.dtype)
            node.results.append(Value(result.spec, requires_grad, varies, node, base))
            return self._stand_in(node.results[-1])

        self.trace.steps.append(node)
        return mapped(stand_in, returned)

    def _record_write(self, node: Node, returned: Any, written: list[torch.Tensor]) -> Any:
        node.writes = [self.recorded(it) for it in written]
        for operand in self._maybe_shared.pop(node.writes[0].root, ()):
            for size in operand.shape:
                bool(size == 1)
        if not node.op._schema.is_mutable:
            return self._record(node, returned)
        if len(written) > 1 or not isinstance(returned, Result):
            raise unsupported(str(node.op), node.line, "it writes to several tensors")
        [target], [value] = written, node.writes
        if returned.spec.shape != value.spec.shape:
            raise unsupported(str(node.op), node.line, "it resizes the tensor that it writes to")
        if _tracks_gradient(node) and _is_continuous(value.spec.dtype):
            value.requires_grad = value.root.requires_grad = True
            if isinstance(target, Traced):
                target.requires_grad = True
        node.results.append(value)
        self.trace.steps.append(node)
        return target

    def _capture(self, tensor: torch.Tensor) -> Value:
        if id(tensor) not in self._captured:
            if type(tensor).__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
                raise self.refusal(type(tensor).__name__, "it is a tensor with ops of its own")
            if tensor.layout != torch.strided:
                raise self.refusal("a sparse tensor", "only dense tensors are supported")
            self._captured[id(tensor)] = value = Value(Spec.of(tensor), tensor.requires_grad)
            self.trace.captured[value] = tensor
        if tensor.requires_grad != self._captured[id(tensor)].requires_grad:
            raise self.refusal("a parameter", TOGGLED)
        return self._captured[id(tensor)]

    def _pin(self, size: Size) -> None:
        if self._pins_count:
            size.is_pinned = True
            self.trace.steps.append(size)

    def _stand_in(self, value: Value) -> Traced:
        shape, strides, dtype, device = value.spec
        if value.varies:
            sizes = (Size(self._pin, size, None, (value, axis)) for axis, size in enumerate(shape))
            shape = tuple(map(torch.SymInt, sizes))
        # What PyTorch asks about a new tensor's sizes decides nothing in the function.
        self._pins_count = False
        tensor = torch.Tensor._make_wrapper_subclass(
            Traced, shape, strides, dtype=dtype, device=device, requires_grad=value.requires_grad
        )
        self._pins_count = True
        tensor.value, tensor.recorder = value, self
        return tensor


def _was_rearranged(value: Value) -> bool:
    """Whether it is a view that skips or reorders elements, at some sizes."""
    if value.base is None or value.node is None:
        return False
    keeps_order = name_of(value.node.op).partition(".")[0] in {
        *_MAY_COPY,
        "view",
        "unsqueeze",
        "squeeze",
    }
    return not keeps_order or _was_rearranged(value.base)


def _is_continuous(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _tracks_gradient(node: Node) -> bool:
    name = name_of(node.op)
    ignores_elements = name == "detach" or name.startswith("new_") or name.endswith("_like")
    operands = node.operands()
    return (
        node.grad_enabled
        and not ignores_elements
        and any(it.requires_grad or _is_view_of_tracked(it) for it in operands)
    )


def _is_view_of_tracked(value: Value) -> bool:
    """A write may have made a tensor differentiable after a view of it was taken."""
    if value.base is None or value.node is None or name_of(value.node.op) == "detach":
        return False
    return value.node.grad_enabled and (value.base.requires_grad or _is_view_of_tracked(value.base))


def _written(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call changes. The norms' schemas omit their running statistics."""
    if name_of(op) in ("batch_norm", "instance_norm", "native_batch_norm"):
        return [it for it in args[3:5] if it is not None and args[5]]
    found = [args[at] if at < len(args) else kwargs.get(name) for at, name in _mutable(op)]
    return [it for it in leaves(found) if it is not None]


@cache
def _mutable(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]
