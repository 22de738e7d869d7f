#!/usr/bin/env python3
"""Runs PyTorch's own samples of its ops (OpInfo) through the importer, in float32.

Values and gradients are held to float64 PyTorch. A sample may be refused, but never wrong. The run
fails on a wrong sample, and if all ops ran, on a rule of the importer that no sample has passed
through.
"""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from shardwise._torch.aten import RULES
from shardwise._torch.backend import Piece
from shardwise._torch.explain import explain
from torch import fx
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

# No sample of these can be compared, as their results are random or open. `pytest` has them.
UNREPEATABLE = (
    "dropout",
    "rand",
    "bernoulli",
    "uniform",
    "normal",
    "empty",
    "multinomial",
    "rrelu",
    "assert",
    "all_true",
    "exponential",
)


class DropoutDetector(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "bernoulli" in str(op):
            raise ValueError("the sample is random")
        return op(*args, **(kwargs or {}))


def compiled(call: Callable[..., Any], count: int) -> Piece:
    graph = fx.Graph()
    graph.output(
        graph.call_function(call, tuple(graph.placeholder(f"x{it}") for it in range(count)))
    )
    return Piece(fx.GraphModule(torch.nn.Module(), graph), may_divide=False)


def outcome(call: Callable[..., Any], tensors: list[torch.Tensor], wide: bool) -> list[Any]:
    """The results, and the gradients of a fixed random sum of them."""
    given = [it.detach().clone() for it in tensors]
    given = [it.double() if wide and it.dtype == torch.float32 else it for it in given]
    variables = [
        new.requires_grad_() for new, old in zip(given, tensors, strict=True) if old.requires_grad
    ]
    results = [it for it in pytree.tree_leaves(call(*given)) if isinstance(it, torch.Tensor)]
    random = torch.Generator().manual_seed(0)
    tracked = [it for it in results if it.requires_grad]
    weights = [torch.randn(it.shape, generator=random).to(it.dtype) for it in tracked]
    if not tracked:
        return [*results, *map(torch.zeros_like, variables)]
    return [*results, *torch.autograd.grad(tracked, variables, weights, materialize_grads=True)]


def difference(ours: torch.Tensor, own: torch.Tensor, exact: torch.Tensor) -> str:
    """`own` is float32 PyTorch's, whose error tells how much rounding matters to this sample."""
    if (ours.shape, ours.dtype) != (own.shape, own.dtype):
        return f"{ours.dtype} {list(ours.shape)} for {own.dtype} {list(own.shape)}"
    ours, own, exact = (it.detach().double() for it in (ours, own, exact))
    size = float(exact.nan_to_num(0, 0, 0).abs().max()) if exact.numel() else 0
    allowed = 1e-5 * max(size, 1) + 4 * (own - exact).abs().nan_to_num(0, 0, 0)
    is_right = ((ours - exact).abs() <= allowed) | (ours == own) | (ours.isnan() & own.isnan())
    wrong = ~is_right
    return f"{ours[wrong][:3].tolist()} for {own[wrong][:3].tolist()}" if wrong.any() else ""


def blamed(error: Exception, call: Callable[..., Any], tensors: list[torch.Tensor]) -> str:
    """PyTorch leaves out some checks of its own under a dispatch mode, and may only now refuse."""
    try:
        outcome(call, tensors, wide=False)
    except Exception:
        return "skipped"
    return repr(error)


def check(function: Callable[..., Any], sample: Any, used: set[str]) -> str:
    """`passed`, `refused`, `skipped` if it is random or invalid, or else what is wrong."""
    leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [index for index, it in enumerate(leaves) if isinstance(it, torch.Tensor)]
    tensors = [leaves[index] for index in places]

    def call(*given: torch.Tensor) -> Any:
        replaced = dict(zip(places, given, strict=True))
        args, kwargs = pytree.tree_unflatten(
            [replaced.get(*it) for it in enumerate(leaves)], structure
        )
        return function(*args, **kwargs)

    try:
        with DropoutDetector():
            own = outcome(call, tensors, wide=False)
    except Exception:
        return "skipped"
    try:
        exact = outcome(call, tensors, wide=True)
    except Exception:
        exact = own
    try:
        told = explain(outcome, compiled(call, len(tensors)), tensors, wide=False)
    except Exception as error:
        return "refused" if "leaves open" in str(error) else blamed(error, call, tensors)
    if told.left_to_pytorch:
        return "refused"
    for index, results in enumerate(zip(told.result, own, exact, strict=True)):
        if wrong := difference(*results):
            return f"result {index} is {wrong}"
    used.update(told.imported)
    return "passed"


def own_samples() -> Iterator[tuple[str, Callable[..., Any], list[Any]]]:
    """The recurrent layers have their samples among the modules', and two more ops have none."""
    x, weight = (torch.randn(it, requires_grad=True) for it in ([2, 4, 9, 7], [6, 2, 3, 3]))
    args = weight, None, [2, 1], [1, 0], [1, 1], False, [0, 0], 2
    yield "convolution", torch.convolution, [SimpleNamespace(input=x, args=args, kwargs={})]
    options = {"size": (4, 5), "mode": "bicubic", "antialias": True}
    yield (
        "interpolate",
        torch.nn.functional.interpolate,
        [SimpleNamespace(input=x, args=(), kwargs=options)],
    )
    for info in (
        it for it in module_db if it.module_cls in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
    ):
        inputs = info.module_inputs_func(
            info, "cpu", torch.float32, requires_grad=True, training=False
        )
        for it in inputs:
            module = info.module_cls(
                *it.constructor_input.args, **it.constructor_input.kwargs
            ).eval()

            def call(
                weights: dict[str, Any], *args: Any, module: Any = module, **kwargs: Any
            ) -> Any:
                return torch.func.functional_call(module, weights, args, kwargs)

            given = it.forward_input
            sample = SimpleNamespace(
                input=dict(module.named_parameters()), args=given.args, kwargs=given.kwargs
            )
            yield info.name, call, [sample]


def all_samples(names: list[str]) -> Iterator[tuple[str, Callable[..., Any], list[Any]]]:
    for info in op_db:
        name = f"{info.name}.{info.variant_test_name}".rstrip(".")
        if (names and info.name not in names) or any(it in name for it in UNREPEATABLE):
            continue
        # Logic has no samples in float32, and arithmetic on integers has rules of its own.
        for dtype in (torch.float32, torch.int64, torch.bool):
            # PyTorch leaves the order of ties open, and only reals have none.
            if info.supports_dtype(dtype, "cpu") and (name != "topk" or dtype == torch.float32):
                has_gradient = info.supports_autograd and dtype == torch.float32
                torch.manual_seed(0)
                yield name, info.op, info.sample_inputs("cpu", dtype, requires_grad=has_gradient)
    if not names or "rnn" in names:
        yield from own_samples()


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("ops", nargs="*", help="OpInfo's names, or rnn; by default all")
    p.add_argument("--most", type=int, help="samples of each op and type")
    a = p.parse_args()
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    used: set[str] = set()
    for name, function, samples in all_samples(a.ops):
        refusals = 0
        for index, sample in enumerate(itertools.islice(samples, a.most)):
            found = check(function, sample, used)
            if found not in ("passed", "refused", "skipped"):
                print(f"{name}, sample {index}: {found[:200]}", flush=True)
                found = "wrong"
            counts[found] += 1
            refusals += found == "refused"
            if refusals == index + 1 == 6:
                break
    tested = {RULES[it] for it in used}
    untested = sorted(
        it
        for it in RULES
        if RULES[it] not in tested and not any(word in it for word in UNREPEATABLE)
    )
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if is_whole := not a.ops and untested:
        print("no sample has passed through the rules for", *untested)
    sys.exit(bool(counts["wrong"] or is_whole))


if __name__ == "__main__":
    main()
