"""A write to a view, as the new value of the tensor that it views."""

from typing import Any

import torch

from .context import Context
from .errors import Refusal
from .nodes import leaves, mapped, name_of
from .tensor import Tensor, concat, where


def written_through(cx: Context, op: Any, args: Any, kwargs: Any, index: int, new: Any) -> Any:
    """The first of `args` once result number `index` of the view `op` has become `new`.

    Which elements those are is read off the strides that the op gives, so it serves for any view.
    """

    def on_meta(argument: Any) -> Any:
        is_tensor = isinstance(argument, Tensor | torch.Tensor)
        return torch.empty(argument.shape, device="meta") if is_tensor else argument

    base = args[0]
    if name_of(op) == "detach":
        return new
    view = leaves(op(*mapped(on_meta, args), **mapped(on_meta, kwargs)))[index]
    geometry = view.shape, view.stride(), view.storage_offset()
    if not view.numel():
        return base
    if any(size > 1 and not step for size, step in zip(view.shape, view.stride(), strict=True)):
        raise Refusal("it writes to a broadcast, whose elements share their memory")
    if isinstance(base, torch.Tensor) and isinstance(new, torch.Tensor):
        result = base.clone(memory_format=torch.contiguous_format)
        result.as_strided(*geometry).copy_(new)
        return result

    base, new = cx.tensor(base), cx.tensor(new)
    order = sorted(range(view.ndim), key=lambda axis: -view.stride(axis))
    if view.numel() == base.size and view.permute(order).is_contiguous():
        return new.permute(order).reshape(base.shape)
    for axis, size in enumerate(base.shape):
        whole = on_meta(base)
        start, length = (
            view.storage_offset() // whole.stride(axis),
            view.numel() * size // base.size,
        )
        if length and start + length <= size and _is_same(whole.narrow(axis, start, length), view):
            middle = new.reshape((*base.shape[:axis], length, *base.shape[axis + 1 :]))
            before = [base.slice(axis, 0, start)] if start else []
            after = [base.slice(axis, start + length, size)] if start + length < size else []
            return concat([*before, middle, *after], axis)
    sources = torch.full((base.size,), -1)
    sources.as_strided(*geometry).copy_(torch.arange(view.numel()).view(view.shape))
    moved = new.reshape([-1]).take(0, cx.tensor(sources.clamp(min=0))).reshape(base.shape)
    return where(cx.tensor(sources.view(base.shape) >= 0), moved, base)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two views have the same elements in the same order."""
    a, b = a.squeeze(), b.squeeze()
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
