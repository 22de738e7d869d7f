#!/usr/bin/env python3
"""The speed of PyTorch models through shardwise, against the fastest way that PyTorch has.

Each way runs in a process of its own, with tcmalloc and a fused optimiser. The fastest peer then
alternates with shardwise, and the median ratio counts. The last line is the geometric mean.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from functools import cache

import torch
import zoo
from runner import Runner, Step, fastest, serve
from zoo_steps import OURS, PEERS, make_optimizer, make_step


def serve_samples(a: argparse.Namespace) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.backends.cudnn.benchmark = True
    case = zoo.CASES[a.models[0]](False)
    case.model.to(a.device)
    batch = [t.to(a.device) for t in case.batch()]
    if a.child in ("channels-last", "compiled") and batch[0].ndim == 4:
        case.model.to(memory_format=torch.channels_last)
        batch[0] = batch[0].contiguous(memory_format=torch.channels_last)

    def prepare() -> Step:
        step = make_step(a.child, case, make_optimizer(case, 1e-5), a.precision)
        return lambda: step(*batch).item()

    serve(prepare, a.seconds)


def peers_of(model: str, a: argparse.Namespace) -> list[str]:
    skipped = {"compiled": a.no_compile, "channels-last": model not in zoo.IMAGE_CASES}
    return [way for way in PEERS if not skipped.get(way)]


def race(model: str, start: Callable[[str, str], Runner], a: argparse.Namespace) -> list[float]:
    """The ratio of each of our ways."""
    peer, samples = fastest(start(model, way) for way in peers_of(model, a))
    ours = []
    for way in a.ways if a.rounds else []:
        ours.append(start(model, way))
        samples[way] = ours[-1].sample()
    for way, (seconds, first, peak) in samples.items():
        print(f"{model} {way}: {seconds:.4g} s, the first {first:.1f} s, {peak:.2f} GB", flush=True)
    rounds = [[it.sample().seconds for it in (peer, *ours)] for _ in range(a.rounds)]
    medians = []
    for column, runner in enumerate(ours, 1):
        ratios = [it[0] / it[column] for it in rounds]
        medians.append(statistics.median(ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{model} {runner.way} ({spread}), {medians[-1]:.2f}x the fastest peer", flush=True)
    for runner in peer, *ours:
        runner.close()
    return medians


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("models", nargs="+", choices=[*zoo.CASES, "all"])
    p.add_argument("--way", dest="ways", choices=[*OURS, "both"], default="step")
    p.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    p.add_argument("--rounds", type=int, default=3, help="0 times the peers alone")
    p.add_argument("--no-compile", action="store_true", help="skip inductor: quick, not final")
    p.add_argument("--seconds", type=float, default=3, help="the least that one sample takes")
    p.add_argument(
        "--together",
        action="store_true",
        help="compile everything at once before the first sample, which needs much memory",
    )
    p.add_argument("--child", help=argparse.SUPPRESS)
    a = p.parse_args()
    if a.child:
        return serve_samples(a)
    models = zoo.CASES if "all" in a.models else dict.fromkeys(a.models)
    a.ways = OURS if a.ways == "both" else [a.ways]
    flags = f"--precision {a.precision} --device {a.device} --seconds {a.seconds}"
    start = cache(lambda model, way: Runner(way, f"{model} --child {way} {flags}"))
    if a.together:
        for runner in [start(it, way) for it in models for way in (*peers_of(it, a), *a.ways)]:
            runner.wait()
    rows = [race(model, start, a) for model in models]
    if len(rows) > 1 and a.rounds:
        for way, ratios in zip(a.ways, zip(*rows, strict=True), strict=True):
            mean = statistics.geometric_mean(ratios)
            print(f"{way}: lowest {min(ratios):.2f}x, {mean:.2f}x geometric mean")


if __name__ == "__main__":
    main()
