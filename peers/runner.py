"""One way of running a training step, kept warm in a process of its own and timed on request."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import twins

Step = Callable[[], object]


class Sample(NamedTuple):
    seconds: float
    #: Of the first step, which compiles.
    first_seconds: float
    peak_gigabytes: float


def serve(make_step: Callable[[], Step], least_seconds: float) -> None:
    """The child's side: prints a sample for each line that it is sent."""
    start = time.perf_counter()
    step = make_step()
    step()
    first = time.perf_counter() - start
    step()
    print("ready", flush=True)
    for _ in sys.stdin:
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < least_seconds:
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(statistics.median(seconds), first, peak, flush=True)


class Runner:
    """Starts this script again, with arguments that make it call `serve`."""

    def __init__(self, way: str, arguments: str) -> None:
        env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        # JAX races only on the CPU, and would take a GPU wherever it finds one.
        env |= twins.warm_allocator() | {"JAX_PLATFORMS": "cpu"}
        self.way, self._arguments, self._is_ready = way, arguments, False
        self._child = subprocess.Popen(
            [sys.executable, sys.argv[0], *arguments.split()],
            env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0,
        )  # fmt: skip

    def _answer(self) -> bytes:
        assert self._child.stdout
        return self._child.stdout.readline() or sys.exit(f"the run of {self._arguments} failed")

    def wait(self) -> None:
        """Until it has compiled, and is idle."""
        self._is_ready = self._is_ready or bool(self._answer())

    def sample(self) -> Sample:
        assert self._child.stdin
        self.wait()
        self._child.stdin.write(b"\n")
        return Sample(*map(float, self._answer().split()))

    def close(self) -> None:
        self._child.communicate()


def fastest(runners: Iterable[Runner]) -> tuple[Runner, dict[str, Sample]]:
    """With a sample of each way. Losers end at once, as all may not fit in memory."""
    samples, kept = {}, []
    for runner in runners:
        samples[runner.way] = runner.sample()
        kept.append(runner)
        kept.sort(key=lambda it: samples[it.way].seconds)
        if len(kept) > 1:
            kept.pop().close()
    return kept[0], samples
