"""Convolutions, pools and resizing. A sequence is an image that is one pixel wide."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._native import Expr
from ..context import Context
from ..errors import Refusal
from ..tensor import Tensor, where
from .products import linear, matmul
from .reductions import max_along, positions
from .registry import rule
from .views import pad

CHANNELS_LAST = (0, 2, 3, 1)


def _pair(given: Any, sides: int, fill: int) -> tuple[Any, Any]:
    """A setting for height and width. `fill` is that of a sequence's width."""
    given = [given] if isinstance(given, int) else list(given)
    return (given[0], given[-1] if sides == 2 else fill)


def _on_images(cx: Context, x: Tensor, sides: int, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies what takes `[n, c, h, w]` to `x`, which may lack the batch or the width."""
    is_batch = x.ndim == sides + 2
    images = x if is_batch else x.unsqueeze(0)
    y = compute(images if sides == 2 else images.unsqueeze(3))
    return y.squeeze(*([] if is_batch else [0]), *([] if sides == 2 else [3]))


def _with_kernel(cx: Context, x: Tensor, sides: int, kernel: Callable[[Expr], Expr]) -> Tensor:
    return _on_images(
        cx, x, sides, lambda it: cx.wrap(kernel(it.arranged(CHANNELS_LAST)), CHANNELS_LAST)
    )


@rule("convolution")
def convolution(
    cx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    sides = weight.ndim - 2
    if sides > 2:
        raise Refusal("in three dimensions, only `conv3d` with padding in numbers is supported")
    if cx.is_exact or not cx.dtype.is_floating_point:
        raise Refusal("its type is not that of the other products")
    weight = weight if sides == 2 else weight.unsqueeze(3)
    stride, dilation = _pair(stride, sides, 1), _pair(dilation, sides, 1)
    if padding == "same":
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        margins = [(reach[0] // 2, reach[1] // 2), ((reach[0] + 1) // 2, (reach[1] + 1) // 2)]
    else:
        margins = [_pair(0 if padding == "valid" else padding, sides, 0)] * 2
    is_pointwise = weight.shape[2:] == (1, 1) and margins[1] == (0, 0) and groups == 1

    def convolve(images: Tensor) -> Tensor:
        images = images.laid_out(CHANNELS_LAST)
        if is_pointwise and not transposed:
            # As a matrix, the weight is used and updated where it lies.
            for axis, step in enumerate(stride, 2):
                images = images.slice(axis, 0, images.shape[axis], step)
            matrix = weight.reshape(weight.shape[:2])
            return linear(cx, images.permute(CHANNELS_LAST), matrix, bias).permute([0, 3, 1, 2])
        extra = _pair(output_padding, sides, 0) if transposed else None
        kernel = weight.arranged((2, 3, 1, 0))
        y = images.like(images.expr.conv2d(kernel, stride, margins, dilation, groups, extra))
        return y if bias is None else y.like(y.expr.apply("add", bias.expr))

    return _on_images(cx, x, sides, convolve)


@rule("conv1d conv2d conv1d.padding conv2d.padding")
def conv(
    cx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    return convolution(cx, x, weight, bias, stride, padding, dilation, False, 0, groups)


@rule("conv3d")
def conv3d(
    cx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """Each slice of the kernel convolves its planes of the volumes as a batch of images."""
    if x.ndim == 4:
        return conv3d(cx, x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(
            0
        )
    x = pad(cx, x.laid_out((0, 2, 3, 4, 1)), [0, 0, 0, 0, padding[0], padding[0]])
    span = x.shape[2] - dilation[0] * (weight.shape[2] - 1)
    total = None
    for tap in range(weight.shape[2]):
        planes = x.slice(2, tap * dilation[0], tap * dilation[0] + span, stride[0]).transpose(1, 2)
        images, kernel = planes.reshape((-1, *planes.shape[2:])), weight.select(2, tap)
        y = conv(
            cx,
            images,
            kernel,
            None if tap else bias,
            stride[-2:],
            padding[-2:],
            dilation[-2:],
            groups,
        )
        total = y if total is None else total + y
    assert total
    return total.reshape((x.shape[0], -1, *total.shape[1:])).transpose(1, 2)


@rule("conv_transpose1d conv_transpose2d.input")
def conv_transpose(
    cx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    return convolution(cx, x, weight, bias, stride, padding, dilation, True, output_padding, groups)


def _pool(
    cx: Context,
    x: Tensor,
    sides: int,
    kind: str,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
) -> Tensor:
    window = _pair(kernel, sides, 1), _pair(stride or kernel, sides, 1), _pair(padding, sides, 0)
    return _with_kernel(cx, x, sides, lambda images: images.pool2d(kind, *window, ceil))


def _largest(cx: Context, x: Tensor, regions: list[list[range]]) -> tuple[Tensor, Tensor]:
    """The largest pixel of each region, and its place in its image. `regions` has the spans along
    the height and those along the width. The pixels are gathered, which is slower than a kernel.
    """
    tables = []
    for spans in regions:
        longest = max(map(len, spans))
        tables.append(torch.tensor([[*it, *[it[0]] * (longest - len(it))] for it in spans]))
    places = (tables[0][:, None, :, None] * x.shape[-1] + tables[1][None, :, None, :]).flatten(2)
    pixels = x.reshape((*x.shape[:-2], -1)).take(x.ndim - 2, cx.tensor(places.flatten()))
    pixels = pixels.reshape((*x.shape[:-2], *places.shape))
    values, first = max_along(cx, pixels, -1)
    is_first = positions(cx, pixels, x.ndim).equal(first.unsqueeze(-1))
    found = where(is_first, cx.tensor(places), 0).sum([x.ndim])
    return values, cx.within(24, found) if x.shape[-2] * x.shape[-1] > 2**24 else found


@rule("max_pool2d_with_indices")
def max_pool_with_indices(
    cx: Context,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    settings = [_pair(it, 2, 0) for it in (kernel, stride or kernel, padding, dilation)]
    counts = torch.max_pool2d(
        torch.empty(1, *x.shape[-2:], device="meta"), *settings, ceil_mode
    ).shape[1:]
    regions = []
    for size, count, taps, step, margin, gap in zip(x.shape[-2:], counts, *settings, strict=True):
        windows = (
            range(at * step - margin, at * step - margin + taps * gap, gap) for at in range(count)
        )
        regions.append(
            [
                range(it.start % gap if it.start < 0 else it.start, min(it.stop, size), gap)
                for it in windows
            ]
        )
    if not all(map(all, regions)):
        raise Refusal("a window covers only padding")
    return _largest(cx, x, regions)


@rule("adaptive_max_pool2d")
def adaptive_max_pool(cx: Context, x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    regions = [
        [range(at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
        for size, count in zip(x.shape[-2:], counts, strict=True)
    ]
    return _largest(cx, x, regions)


def _register_pools(sides: int) -> None:
    @rule(f"max_pool{sides}d")
    def max_pool(
        cx: Context,
        x: Tensor,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> Tensor:
        if _pair(dilation, sides, 1) != (1, 1):
            window: Any = _pair(kernel, sides, 1), _pair(stride or kernel, sides, 1)
            options: Any = _pair(padding, sides, 0), _pair(dilation, sides, 1), ceil_mode
            return _on_images(
                cx, x, sides, lambda it: max_pool_with_indices(cx, it, *window, *options)[0]
            )
        return _pool(cx, x, sides, "max", kernel, stride, padding, ceil_mode)

    @rule(f"avg_pool{sides}d")
    def avg_pool(
        cx: Context,
        x: Tensor,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        kind = "average" if count_include_pad else "average without padding"
        y = _pool(cx, x, sides, kind, kernel, stride, padding, ceil_mode)
        if divisor_override is None:
            return y
        ones, window = torch.ones(1, *x.shape[-2:]), (kernel, stride or kernel, padding, ceil_mode)
        average = torch.ops.aten.avg_pool2d(ones, *window, count_include_pad)
        return y * cx.tensor(
            torch.ops.aten.avg_pool2d(ones, *window, True, divisor_override) / average
        )

    @rule(f"adaptive_avg_pool{sides}d")
    def adaptive_avg_pool(cx: Context, x: Tensor, size: Sequence[int]) -> Tensor:
        if math.prod(size) == 1:
            # A mean's gradient is a broadcast, which costs nothing in the op that reads it.
            return x.mean(range(x.ndim - sides, x.ndim), keep=True)
        return _with_kernel(cx, x, sides, lambda it: it.adaptive_avg_pool2d(_pair(size, sides, 1)))


_register_pools(1)
_register_pools(2)


def _resized(cx: Context, x: Tensor, mode: str, size: Any, scales: Any) -> Tensor:
    sides = x.ndim - 2
    sizes, scales = _pair(size or 0, sides, 1), scales and _pair(scales, sides, 1)
    return _with_kernel(cx, x, sides, lambda images: images.interpolate2d(mode, sizes, scales))


rule("upsample_nearest1d.vec upsample_nearest2d.vec")(
    lambda cx, x, size, scales: _resized(cx, x, "nearest", size, scales)
)
rule("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec")(
    lambda cx, x, size, scales: _resized(cx, x, "nearest exact", size, scales)
)


@rule("upsample_linear1d.vec upsample_bilinear2d.vec")
def upsample_linear(cx: Context, x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    return _resized(cx, x, "linear to corners" if align_corners else "linear", size, scales)


def _register_separable(name: str) -> None:
    """A resizing that is a matrix for each side. PyTorch gives it, by resizing the identity."""

    @rule(f"{name}.vec")
    def resize(cx: Context, x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
        for side in (1, 0):
            length = x.shape[3]
            identity = torch.eye(length).view(1, 1, length, length)
            target = size and [length, size[side]], align_corners, scales and [1.0, scales[side]]
            matrix = getattr(torch.ops.aten, name).vec(identity, *target)[0, 0]
            x = matmul(cx, x, cx.tensor(matrix)).transpose(2, 3)
        return x


for _name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa"):
    _register_separable(_name)
