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
from collections.abc import Callable
from functools import cache

import torch
import zoo
from zoo_steps import OURS, PEERS, make_optimizer, make_step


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
    print("ready", flush=True)
    for _ in sys.stdin:
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < a.seconds:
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
        flags = f"--child {way} --precision {a.precision} --device {a.device} --seconds {a.seconds}"
        self.name, self._is_ready = f"{model} {way}", False
        self._child = subprocess.Popen(
            [sys.executable, __file__, model, *flags.split()],
            env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
        )  # fmt: skip

    def _answer(self) -> bytes:
        assert self._child.stdout
        return self._child.stdout.readline() or sys.exit(f"{self.name} failed")

    def wait(self) -> None:
        """Until it has compiled, and is idle."""
        self._is_ready = self._is_ready or bool(self._answer())

    def sample(self, shows: bool = False) -> float:
        assert self._child.stdin
        self.wait()
        self._child.stdin.write(b"\n")
        seconds, first, peak = map(float, self._answer().split())
        if shows:
            line = f"{seconds:.4g} s, the first {first:.1f} s, {peak:.2f} GB"
            print(f"{self.name}: {line}", flush=True)
        return seconds

    def close(self) -> None:
        self._child.communicate()


def peers_of(model: str, a: argparse.Namespace) -> list[str]:
    skipped = {"compiled": a.no_compile, "channels-last": model not in zoo.IMAGE_CASES}
    return [way for way in PEERS if not skipped.get(way)]


def race(model: str, start: Callable[[str, str], Runner], a: argparse.Namespace) -> float:
    timed = [(it.sample(True), it) for it in (start(model, way) for way in peers_of(model, a))]
    peer, *slower = (runner for _, runner in sorted(timed, key=lambda it: it[0]))
    for runner in slower:
        runner.close()
    ratios = [float("nan")]
    if a.rounds:
        ours = start(model, a.way)
        ours.sample(True)
        ratios = [peer.sample() / ours.sample() for _ in range(a.rounds)]
        ours.close()
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{ours.name} ({spread}), {statistics.median(ratios):.2f}x the fastest peer")
    peer.close()
    return statistics.median(ratios)


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("models", nargs="+", choices=[*zoo.CASES, "all"])
    p.add_argument("--way", choices=OURS, default="step")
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
    start = cache(lambda model, way: Runner(model, way, a))
    if a.together:
        for runner in [start(it, way) for it in models for way in (*peers_of(it, a), a.way)]:
            runner.wait()
    ratios = [race(model, start, a) for model in models]
    if len(ratios) > 1 and a.rounds:
        print(f"lowest {min(ratios):.2f}x, {statistics.geometric_mean(ratios):.2f}x geometric mean")


if __name__ == "__main__":
    main()
