#!/usr/bin/env python3
"""The three passes of each depthwise layer of three models, against PyTorch's best.

    cargo build --release --example depthwise
    peers/race_depthwise.py target/release/examples/depthwise

The layers are those of timm's MobileNetV3-Large, EfficientNet-B0 and ConvNeXt-Tiny at 224 pixels,
in f32. For each layer and pass, the faster of PyTorch's two memory formats counts, with an
allocator that keeps its memory. The sides alternate, and each one's median counts. The last line is
the geometric mean over all layers and passes, where a shape counts as often as the models have it.
"""

import argparse
import ctypes
import os
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch

BATCHES = {"mobilenetv3_large_100": 16, "efficientnet_b0": 16, "convnext_tiny": 8}
PASSES = ("forward", "input gradient", "weight gradient")
FORMATS = (torch.channels_last, torch.contiguous_format)

# Runs a pass this many times.
Runner = Callable[[int], None]


class Layer(NamedTuple):
    batch: int
    side: int
    channels: int
    kernel: int
    stride: int


def depthwise_layers(name: str) -> list[Layer]:
    layers = []

    def note(conv: torch.nn.Conv2d, inputs: tuple[torch.Tensor]) -> None:
        side = inputs[0].shape[-1]
        layers.append(Layer(BATCHES[name], side, conv.groups, conv.kernel_size[0], conv.stride[0]))

    with torch.device("meta"):
        model = timm.create_model(name).eval()
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d) and module.groups > 1:
                module.register_forward_pre_hook(note)
        model(torch.empty(1, 3, 224, 224))
    return layers


def torch_runner(layer: Layer, number: int, memory_format: torch.memory_format) -> Runner:
    batch, side, channels, kernel, stride = layer
    small = -(-side // stride)
    shapes = [(batch, channels, it, it) for it in (side, small)] + [(channels, 1, kernel, kernel)]
    x, dy, weight = (torch.empty(it, memory_format=memory_format).fill_(0.5) for it in shapes)
    settings = ([stride] * 2, [kernel // 2] * 2, [1, 1], False, [0, 0], channels)

    def run(times: int) -> None:
        for _ in range(times):
            if number == 0:
                torch.ops.aten.convolution(x, weight, None, *settings)
            else:
                wanted = [number == 1, number == 2, False]
                torch.ops.aten.convolution_backward(dy, x, weight, None, *settings, wanted)

    return run


def ask(child: subprocess.Popen[str], layer: Layer, number: int, times: int) -> None:
    assert child.stdin and child.stdout
    print(number, *layer, times, file=child.stdin, flush=True)
    if not child.stdout.readline():
        raise SystemExit("shardwise's side has ended")


def seconds(run: Runner, clock: int, times: int) -> float:
    start = time.clock_gettime(clock)
    run(times)
    return (time.clock_gettime(clock) - start) / times


def race(sides: list[tuple[Runner, int]], a: argparse.Namespace) -> list[float]:
    """Each side's median seconds for one run, by its clock."""
    for run, _ in sides:
        run(1)
    counts = [1 + int(a.seconds / seconds(run, clock, 1)) for run, clock in sides]
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(a.rounds):
        for (run, clock), times, own in zip(sides, counts, samples, strict=True):
            own.append(seconds(run, clock, times))
            # Idle threads spin for a while, which must not slow the next side.
            time.sleep(0.05 if a.threads > 1 else 0)
    return [statistics.median(own) for own in samples]


def keep_freed_memory() -> None:
    """By default glibc maps each large tensor afresh, and PyTorch would pay for its page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", help="the example `depthwise`")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.04, help="the least time of a sample")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    a = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(a.threads)
    layers = Counter(layer for name in BATCHES for layer in depthwise_layers(name))
    ratios: list[list[float]] = [[] for _ in PASSES]
    pipe = subprocess.PIPE
    with subprocess.Popen([a.binary, str(a.threads)], stdin=pipe, stdout=pipe, text=True) as child:
        # Linux's id of the clock of another process's CPU time.
        ours = ~child.pid << 3 | 2 if a.cpu_time else time.CLOCK_MONOTONIC
        theirs = time.CLOCK_PROCESS_CPUTIME_ID if a.cpu_time else time.CLOCK_MONOTONIC
        print(
            "batch side channels kernel stride count | ms of shardwise, of PyTorch, and the ratio"
        )
        for layer, count in layers.items():
            row = "{:5} {:4} {:8} {:6} {:6} {:5}".format(*layer, count)
            for number in range(len(PASSES)):
                sides = [(torch_runner(layer, number, it), theirs) for it in FORMATS]
                own, *peers = race([(partial(ask, child, layer, number), ours), *sides], a)
                ratios[number] += [min(peers) / own] * count
                row += f" | {1e3 * own:6.2f} {1e3 * min(peers):6.2f} {min(peers) / own:5.2f}x"
            print(row, flush=True)
    for name, own_ratios in zip(PASSES, ratios, strict=True):
        print(f"{name}: {statistics.geometric_mean(own_ratios):.2f}x")
    print(f"geometric mean: {statistics.geometric_mean(x for it in ratios for x in it):.2f}x")


if __name__ == "__main__":
    main()
