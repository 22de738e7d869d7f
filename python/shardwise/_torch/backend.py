"""The backend for `torch.compile`: each of Dynamo's graphs as a forward and a backward plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._native import GraphError
from .cache import Cache, Entry, Recent
from .errors import Refusal, UnsupportedError, unsupported
from .explain import leave_to_pytorch
from .fx_nodes import changes_state, is_telemetry, layer_of, line_of, needs_pytorch_throughout
from .nodes import Spec, Value
from .partition import partitioned
from .piece_plan import PiecePlan
from .runtime import DEVICES, runtime_for
from .trace import Recorder
from .trees import flatten, identity, unflatten


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(model, backend="shardwise")` calls for each graph."""
    floats = _unwrap_floats(module)
    piece = Piece(module, may_divide=True)

    def run(*args: Any) -> Any:
        return piece(*(it.item() if at in floats else it for at, it in enumerate(args)))

    return run if floats else piece


def _unwrap_floats(module: fx.GraphModule) -> set[int]:
    """Dynamo passes a float that may vary as a tensor, whose `item` the graph takes. This has the
    graph take the float itself, and returns the places of those among its arguments.
    """
    places = set()
    for place, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example = node.meta.get("example_value")
        is_wrapped = isinstance(example, torch.Tensor) and example.dtype == torch.float64
        if is_wrapped and node.users and all(it.target == "item" for it in node.users):
            places.add(place)
            for item in list(node.users):
                item.replace_all_uses_with(node)
                module.graph.erase_node(item)
    module.recompile()
    return places


class Piece:
    """A graph of PyTorch calls. It is imported when it is first called.

    If that fails, it is divided into the calls that PyTorch must make and the pieces between them.
    """

    def __init__(self, module: fx.GraphModule, may_divide: bool) -> None:
        self._module, self._may_divide = module, may_divide
        self.__name__ = "shardwise"
        self._cache: Cache[Entry, PiecePlan] = Cache(warns=False)
        self._divided: list[tuple[Any, Callable[..., Any]]] = []
        # The calls for which it has failed and was not divided, with the cause.
        self._failed: Recent[str] = Recent(256)

    def __call__(self, *args: Any) -> Any:
        tracks, casts = torch.is_grad_enabled(), [torch.is_autocast_enabled(it) for it in DEVICES]
        try:
            return self._call(args)
        except BaseException:
            # A graph has no `with` blocks, only calls that enter and leave them.
            torch.set_grad_enabled(tracks)
            for device, was_on in zip(DEVICES, casts, strict=True):
                torch.set_autocast_enabled(device, was_on)
            raise

    def _call(self, args: Sequence[Any]) -> Any:
        leaves, structure = flatten(args)
        tensors = [it for it in leaves if isinstance(it, torch.Tensor)]
        device = next((it.device for it in tensors if not it.is_cpu), torch.device("cpu"))
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        mode = torch.is_grad_enabled(), autocast, torch.get_default_dtype()
        signature = structure, mode, [_signature(it) for it in leaves]
        for known, divided in self._divided:
            if known == signature:
                return divided(*args)
        sizes = tuple(_size(it) for it in leaves)
        if not (cause := self._failed.get((mode, sizes))):
            try:
                entry, plan = self._find(leaves, structure, device, signature, sizes)
                return unflatten(plan.call(leaves), entry.structure)
            except (UnsupportedError, GraphError) as error:
                cause = self._failed.put((mode, sizes), str(error))
                if self._may_divide and not needs_pytorch_throughout(self._module):
                    result, divided = partitioned(self._module, args, lambda it: Piece(it, False))
                    self._divided.append((signature, divided))
                    return result
            except (OverflowError, Refusal) as error:
                # That is up to the arguments' elements or addresses, so the next call may differ.
                cause = str(error)
        leave_to_pytorch(cause)
        return self._module(*args)

    def _find(
        self, leaves: list[Any], structure: Any, device: torch.device, signature: Any, sizes: Any
    ) -> tuple[Entry, PiecePlan]:
        if device.type not in DEVICES:
            raise unsupported(f"tensors on {device}", "", "shardwise runs on the CPU and on CUDA")
        if needs_pytorch_throughout(self._module):
            raise unsupported("a graph", "", "it is within a transform such as vmap or grad")
        runtime = runtime_for(device)

        def trace(symbolic: bool) -> Entry:
            try:
                return self._trace(leaves, structure, device, symbolic)
            except Exception as error:
                # PyTorch will raise it again, if it is the caller's.
                if symbolic or isinstance(error, UnsupportedError):
                    raise
                raise unsupported("a graph", "", error) from error

        def plan(entry: Entry) -> PiecePlan:
            return PiecePlan(entry.trace, leaves, sizes, runtime)

        return self._cache.find(signature, sizes, runtime, lambda _: "", trace, plan)

    def _trace(
        self, leaves: list[Any], structure: Any, device: torch.device, symbolic: bool
    ) -> Entry:
        interpreter = _Interpreter(self._module)
        recorder = Recorder(lambda _: interpreter.place, device.type, symbolic)
        stand_ins = recorder.arguments([_argument(it) for it in leaves], numbers_vary=True)
        casts = torch.is_autocast_enabled(device.type)
        # These also undo what the graph leaves changed, should it stop half way.
        with (
            torch.set_grad_enabled(grad := torch.is_grad_enabled()),
            torch.autocast(device.type, torch.get_autocast_dtype(device.type), casts),
        ):
            with recorder.recording():
                returned = interpreter.run(*unflatten(stand_ins, structure))
            if (grad, casts) != (torch.is_grad_enabled(), torch.is_autocast_enabled(device.type)):
                raise unsupported("a graph", "", "it leaves autograd or autocast switched")
        results, returned_structure = flatten(returned)
        recorder.trace.results = [recorder.recorded(it) for it in results]
        return Entry(recorder.trace, returned_structure)


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.place = "", ""

    def run_node(self, node: fx.Node) -> Any:
        self.place = layer_of(node), line_of(node)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise unsupported(str(node.target), self.place[1], "it takes a function")
        result = super().run_node(node)
        is_call = node.op == "call_function" and not changes_state(node) and not is_telemetry(node)
        if is_call and result is None and not any(isinstance(it, fx.Node) for it in node.args):
            raise unsupported(str(node.target), self.place[1], "it is called for its effect")
        return result


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, torch.nn.Parameter):
        return Spec.of(leaf), leaf.requires_grad, leaf.data_ptr() % 64 == 0
    if isinstance(leaf, torch.Tensor):
        return type(leaf), leaf.dtype, leaf.ndim, leaf.device, leaf.requires_grad
    return type(leaf) if type(leaf) in (int, float) else identity(leaf)


def _size(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape)
    return leaf if type(leaf) in (int, float) else None


def _argument(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if (
        type(leaf).__torch_dispatch__ != torch.Tensor.__torch_dispatch__
        or leaf.layout != torch.strided
    ):
        raise unsupported(type(leaf).__name__, "", "it is not a plain dense tensor")
    varies = not isinstance(leaf, torch.nn.Parameter)
    return Value(Spec.of(leaf), leaf.requires_grad, varies)
