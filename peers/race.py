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
import time
from functools import partial

import torch
import twins
from runner import Runner, Step, fastest, serve

VARIANTS = ("eager", "channels-last", "compiled", "jax")
SAMPLE_SECONDS = 3


def torch_step(a: argparse.Namespace) -> Step:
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


def peer_step(a: argparse.Namespace) -> Step:
    if a.variant != "jax":
        return torch_step(a)
    import jax_gpt2

    return jax_gpt2.make_step(a.batch_size, a.size, a.precision)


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


def race(a: argparse.Namespace) -> float:
    skipped = {
        "compiled": a.no_compile,
        "channels-last": a.model == "gpt2",
        "jax": a.model != "gpt2" or a.device != "cpu",
    }
    items = a.batch_size * (a.size if a.model == "gpt2" else 1)
    title = f"{a.model} {a.precision} {a.batch_size}x{a.size}"
    flags = f"--precision {a.precision} --device {a.device}"
    step = f"{a.model} {flags} --batch-size {a.batch_size} --size {a.size}"
    variants = (it for it in VARIANTS if not skipped.get(it))
    peer, samples = fastest(Runner(it, f"{step} --variant {it}") for it in variants)
    times = sorted((it.seconds, name) for name, it in samples.items())
    print(f"{title}:", ", ".join(f"{name} {items / seconds:.1f}/s" for seconds, name in times))
    steps = max(3, math.ceil(SAMPLE_SECONDS / samples[peer.way].seconds))
    rounds = [(shardwise_sample(a, steps), peer.sample().seconds) for _ in range(a.rounds)]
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
            return serve(partial(peer_step, a), SAMPLE_SECONDS)
        ratios.append(race(a))
    if len(ratios) > 1 and options.rounds:
        print(f"lowest {min(ratios):.2f}x, {statistics.geometric_mean(ratios):.2f}x geometric mean")


if __name__ == "__main__":
    main()
