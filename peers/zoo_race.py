#!/usr/bin/env python3
"""The speed of PyTorch models through shardwise, against the fastest way that PyTorch has.

Each way runs in a process of its own, with tcmalloc and a fused optimiser. The fastest peer then
alternates with shardwise, and the median ratio counts. The last line is the geometric mean.
"""

import argparse
import ctypes.util
import os
import resource
import statistics
import subprocess
import sys
import time

import torch
import zoo
from zoo_steps import OURS, PEERS, make_optimizer, make_step

SAMPLE_SECONDS = 3


def serve_samples(a: argparse.Namespace) -> None:
    """The child: for each line, prints a step's seconds, the first one's, and its peak GB."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.backends.cudnn.benchmark = True
    case = zoo.CASES[a.models[0]](False)
    case.model.to(a.device)
    batch = [t.to(a.device) for t in case.batch()]
    if a.child in ("channels-last", "compiled") and batch[0].ndim == 4:
        case.model.to(memory_format=torch.channels_last)
        batch[0] = batch[0].contiguous(memory_format=torch.channels_last)
    start = time.perf_counter()
    step = make_step(a.child, case, make_optimizer(case, 1e-5), a.precision)
    step(*batch).item()
    first = time.perf_counter() - start
    step(*batch).item()
    for _ in sys.stdin:
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < SAMPLE_SECONDS:
            start = time.perf_counter()
            step(*batch).item()
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(statistics.median(seconds), first, peak, flush=True)


class Runner:
    """One way of running a model, kept warm in a process of its own."""

    def __init__(self, model: str, way: str, a: argparse.Namespace) -> None:
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        env["LD_PRELOAD"] = ctypes.util.find_library("tcmalloc_minimal") or ""
        flags = ["--child", way, "--precision", a.precision, "--device", a.device]
        self.way = way
        self.child = subprocess.Popen(
            [sys.executable, __file__, model, *flags],
            env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
        )  # fmt: skip
        self.seconds, first, peak = self.sample()
        print(
            f"{model} {way}: {self.seconds:.3f} s, the first {first:.1f} s, {peak:.2f} GB",
            flush=True,
        )

    def sample(self) -> list[float]:
        assert self.child.stdin and self.child.stdout
        self.child.stdin.write(b"\n")
        line = self.child.stdout.readline() or sys.exit(f"{self.way} failed")
        return [float(word) for word in line.split()]


def race(model: str, a: argparse.Namespace) -> float:
    has_images = model in zoo.IMAGE_CASES
    skipped = {"compiled": a.no_compile, "channels-last": not has_images}
    peers = sorted(
        (Runner(model, w, a) for w in PEERS if not skipped.get(w)), key=lambda r: r.seconds
    )
    for slower in peers[1:]:
        slower.child.communicate()
    ratios = [float("nan")]
    if a.rounds:
        ours = Runner(model, a.way, a)
        ratios = [peers[0].sample()[0] / ours.sample()[0] for _ in range(a.rounds)]
        ours.child.communicate()
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{model} {a.way} ({spread}), {statistics.median(ratios):.2f}x the fastest peer")
    peers[0].child.communicate()
    return statistics.median(ratios)


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("models", nargs="+", choices=[*zoo.CASES, "all"])
    p.add_argument("--way", choices=OURS, default="step")
    p.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    p.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    p.add_argument("--rounds", type=int, default=3, help="0 times the peers alone")
    p.add_argument("--no-compile", action="store_true", help="skip inductor: quick, not final")
    p.add_argument("--child", help=argparse.SUPPRESS)
    a = p.parse_args()
    if a.child:
        return serve_samples(a)
    ratios = [race(model, a) for model in (zoo.CASES if "all" in a.models else a.models)]
    if len(ratios) > 1 and a.rounds:
        print(f"lowest {min(ratios):.2f}x, {statistics.geometric_mean(ratios):.2f}x geometric mean")


if __name__ == "__main__":
    main()
