"""Attention."""

import math

import torch

from ..._native import Expr
from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, broadcast_shape
from .registry import rule

# From PyTorch's `[n, heads, t, width]` to the engine's heads side by side.
BY_POSITION = (0, 2, 1, 3)


@rule("scaled_dot_product_attention")
def attention(
    cx: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if cx.is_exact:
        raise Refusal("it is in float32, among other products in 16 bits")
    if key.repeated and value.repeated and key.repeated.shape[1] == value.repeated.shape[1]:
        key, value = key.repeated, value.repeated
    mask, is_causal = _simplest(attn_mask, is_causal, (query.shape[-2], key.shape[-2]))
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (it.with_rank(max(rank, 4)) for it in (query, key, value))
    batch = broadcast_shape(it.shape[:-3] for it in (query, key, value))
    key_heads = max(key.shape[-3], value.shape[-3])
    heads, (length, width) = max(query.shape[-3], key_heads), query.shape[-2:]

    def merged(x: Tensor, heads: int) -> Tensor:
        return x.expand((*batch, heads, *x.shape[-2:])).reshape((-1, heads, *x.shape[-2:]))

    def sequences(x: Tensor, heads: int) -> Expr:
        return (
            merged(x, heads)
            .arranged(BY_POSITION)
            .reshape([math.prod(batch), x.shape[-2], heads * x.shape[-1]])
        )

    if mask is not None:
        mask = mask.with_rank(query.ndim)
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(mask.shape[-3:]) if is_shared else merged(mask, mask.shape[-3])
    y = sequences(query, heads).attention(
        (sequences(key, key_heads), sequences(value, key_heads)),
        (heads, key_heads),
        1 / math.sqrt(width) if scale is None else scale,
        is_causal,
        mask.arranged() if mask else None,
        (dropout_p, cx.counter()) if dropout_p else None,
    )
    by_head = cx.wrap(y.reshape([math.prod(batch), length, heads, value.shape[-1]]), BY_POSITION)
    return by_head.reshape((*batch, *by_head.shape[1:])[-rank:])


def _simplest(
    mask: Tensor | None, is_causal: bool, sizes: tuple[int, int]
) -> tuple[Tensor | None, bool]:
    """The kernel needs no mask that hides nothing, or just the future."""
    if mask is None or mask.known is None:
        return mask and mask.smallest, is_causal
    known = mask.known
    sees = known if known.dtype == torch.bool else known == 0
    if sees.all():
        return None, is_causal
    hides = ~known if known.dtype == torch.bool else known == -math.inf
    if torch.where(torch.ones(sizes, dtype=torch.bool).tril(), sees, hides).all():
        return None, True
    return mask.smallest, is_causal
