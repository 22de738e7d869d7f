#!/usr/bin/env python3
"""Training throughput of shardwise against its fastest peer, in one run.

Peers get a warm allocator (tcmalloc where installed) and a fused optimiser. The fastest of PyTorch
eager, channels-last, torch.compile and, for GPT-2 on the CPU, JAX counts. Every side times whole
steps (forward, backward, update) on random data. The two sides then alternate, and the median
ratio counts. With several models, or `all`, the last line is the geometric mean.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from subprocess import PIPE

import torch
import twins

VARIANTS = ("eager", "channels-last", "compiled", "jax")
SAMPLE_SECONDS = 3


def torch_step(a: argparse.Namespace) -> Callable[[], float]:
    torch.set_num_threads(a.threads)
    torch.backends.cudnn.benchmark = True
    if a.model == "gpt2":
        model = twins.gpt2().to(a.device)
        x, y = torch.randint(50257, (2, a.batch_size, a.size), device=a.device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    else:
        channels, classes = (1, 10) if a.model == "convnet" else (3, 1000)
        model = twins.image_model(a.model, channels, a.size, classes).to(a.device)
        x = torch.randn(a.batch_size, channels, a.size, a.size, device=a.device)
        y = torch.randint(classes, (a.batch_size,), device=a.device)
        if a.variant != "eager":
            model = model.to(memory_format=torch.channels_last)
            x = x.contiguous(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)

    def forward(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(a.device, torch.bfloat16, enabled=a.precision == "bf16"):
            out = model(x)
            return twins.loss_of(getattr(out, "logits", out), y)

    loss_for = torch.compile(forward) if a.variant == "compiled" else forward

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_for(x, y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def serve_samples(a: argparse.Namespace) -> None:
    """The child's side: prints its seconds per step once for each line that it is sent."""
    if a.variant == "jax":
        import jax_gpt2

        step = jax_gpt2.make_step(a.batch_size, a.size, a.precision)
    else:
        step = torch_step(a)
    step(), step()
    for _ in sys.stdin:
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < SAMPLE_SECONDS:
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        print(statistics.median(seconds), flush=True)


class Peer:
    """One variant, kept warm in a process of its own."""

    def __init__(self, a: argparse.Namespace, variant: str) -> None:
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        # JAX races only on the CPU, and would take a GPU wherever it finds one.
        env |= twins.warm_allocator() | {"JAX_PLATFORMS": "cpu"}
        command = [
            sys.executable, __file__, a.model, "--variant", variant, "--precision", a.precision,
            "--device", a.device, "--batch-size", str(a.batch_size), "--size", str(a.size),
        ]  # fmt: skip
        self.variant = variant
        self.child = subprocess.Popen(command, env=env, stdin=PIPE, stdout=PIPE, bufsize=0)
        self.first = self.sample()

    def sample(self) -> float:
        assert self.child.stdin and self.child.stdout
        self.child.stdin.write(b"\n")
        return float(self.child.stdout.readline() or sys.exit(f"the {self.variant} peer failed"))

    def close(self) -> None:
        self.child.communicate()


def shardwise_sample(a: argparse.Namespace, steps: int) -> float:
    size_flag = "--seq-len" if a.model == "gpt2" else "--image-size"
    start = time.perf_counter()
    seconds = twins.shardwise(
        "bench", "--model", a.model, "--batch-size", a.batch_size, size_flag, a.size,
        "--precision", a.precision, "--device", a.device, "--threads", a.threads, "--steps", steps,
    )["step_seconds"]  # fmt: skip
    if steps * seconds > 1.5 * (time.perf_counter() - start):
        raise SystemExit(f"bench ended too soon to have run {steps} steps of {seconds} s")
    return seconds


def fastest_peer(
    a: argparse.Namespace, variants: list[str]
) -> tuple[Peer, list[tuple[float, str]]]:
    """With each variant's seconds, in order. Losers end at once, as all may not fit in memory."""
    best = Peer(a, variants[0])
    times = [(best.first, best.variant)]
    for peer in (Peer(a, it) for it in variants[1:]):
        times.append((peer.first, peer.variant))
        best, slower = sorted((best, peer), key=lambda it: it.first)
        slower.close()
    return best, sorted(times)


def race(a: argparse.Namespace) -> float:
    skipped = {
        "compiled": a.no_compile,
        "channels-last": a.model == "gpt2",
        "jax": a.model != "gpt2" or a.device != "cpu",
    }
    items = a.batch_size * (a.size if a.model == "gpt2" else 1)
    title = f"{a.model} {a.precision} {a.batch_size}x{a.size}"
    peer, times = fastest_peer(a, [it for it in VARIANTS if not skipped.get(it)])
    print(f"{title}:", ", ".join(f"{name} {items / seconds:.1f}/s" for seconds, name in times))
    steps = max(3, math.ceil(SAMPLE_SECONDS / peer.first))
    rounds = [(shardwise_sample(a, steps), peer.sample()) for _ in range(a.rounds)]
    peer.close()
    if not rounds:
        return math.nan
    ratios = [theirs / ours for ours, theirs in rounds]
    rate, ratio = items / statistics.median(ours for ours, _ in rounds), statistics.median(ratios)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}: shardwise {rate:.1f}/s ({spread}), {ratio:.2f}x the fastest peer", flush=True)
    return ratio


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("models", nargs="+", choices=[*twins.WORKLOADS, *twins.OF_TIMM, "images", "all"])
    p.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    p.add_argument("--batch-size", type=int)
    p.add_argument("--size", type=int, help="image side or sequence length")
    p.add_argument("--rounds", type=int, default=3, help="0 times the peers alone")
    p.add_argument("--no-compile", action="store_true", help="skip torch.compile: quick, not final")
    p.add_argument("--variant", choices=VARIANTS, help=argparse.SUPPRESS)
    options = p.parse_args()
    groups = {"all": twins.WORKLOADS, "images": [m for m in twins.WORKLOADS if m != "gpt2"]}
    ratios = []
    for model in (m for name in options.models for m in groups.get(name, [name])):
        a = argparse.Namespace(**vars(options), model=model)
        a.batch_size = a.batch_size or (twins.WORKLOADS | twins.OF_TIMM)[model][0]
        a.size = a.size or (twins.WORKLOADS | twins.OF_TIMM)[model][1]
        a.threads = len(os.sched_getaffinity(0))  # taskset gives every side fewer cores
        if a.variant:
            return serve_samples(a)
        ratios.append(race(a))
    if len(ratios) > 1 and options.rounds:
        print(f"lowest {min(ratios):.2f}x, {statistics.geometric_mean(ratios):.2f}x geometric mean")


if __name__ == "__main__":
    main()
