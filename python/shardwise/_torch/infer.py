"""What PyTorch says of an op's results: their shapes, types and strides, and what they are views
of.

It is asked on fake tensors, which is slow. Models repeat their layers, so answers are kept.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch._subclasses import fake_tensor

from .errors import Refusal
from .nodes import Spec, Value, leaves, mapped
from .sizes import Size


@dataclass(frozen=True)
class Result:
    spec: Spec
    base: int | None  # the number of the tensor operand whose memory it shares


def infer(op: Any, args: Any, kwargs: Any, autocast: torch.dtype | None) -> Any:
    """What the op returns, with a `Result` for each tensor."""
    named = tuple((name, _frozen(it)) for name, it in kwargs.items())
    return _infer(op, _frozen(args), named, autocast, torch.get_default_dtype())


def _frozen(argument: Any) -> tuple[type, Any]:
    """With the type, since 1, 1.0 and True are one key of a dict."""
    if isinstance(argument, list | tuple):
        return list, tuple(map(_frozen, argument))
    if isinstance(argument, Value):
        return Value, argument.spec
    plain = argument.hint if isinstance(argument, Size) else argument
    return type(plain), plain


def _thawed(frozen: tuple[type, Any]) -> Any:
    kind, content = frozen
    if kind is Value:
        shape, strides, dtype, device = content
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return list(map(_thawed, content)) if kind is list else content


@cache
def _fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)


@lru_cache(maxsize=1 << 13)
def _infer(op: Any, frozen: Any, named: Any, autocast: torch.dtype | None, _: object) -> Any:
    with _fake_mode():
        args, kwargs = _thawed(frozen), {name: _thawed(it) for name, it in named}
        operands = [it for it in leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        device = operands[0].device.type if operands else "cpu"
        try:
            with torch.autocast(device, autocast, autocast is not None, cache_enabled=False):
                returned = op(*args, **kwargs)
        except fake_tensor.DynamicOutputShapeException:
            raise Refusal("the shape of its result depends on a tensor's elements") from None
        except fake_tensor.DataDependentOutputException:
            raise Refusal("it gives Python a tensor's elements") from None
        except fake_tensor.UnsupportedOperatorException:
            raise Refusal("PyTorch cannot tell the shape of its result") from None
        memories = [it.untyped_storage()._cdata for it in operands]

        def describe(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            if result.layout != torch.strided or result.is_nested:
                raise Refusal("its result is sparse or nested")
            memory = result.untyped_storage()._cdata
            base = memories.index(memory) if memory in memories else None
            return Result(Spec.of(result), base)

        return mapped(describe, returned)
