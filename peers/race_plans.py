#!/usr/bin/env python3
"""Times plans that save memory or traffic against plain ones, and against their predictions.

    race_plans.py [CASE...]

The two sides of a case alternate, and each figure is a median of the rounds. A budget is a share
of the peak memory that the plain side has just taken. `slow-link` needs root.
"""

import argparse
import os
import statistics
from dataclasses import dataclass, replace

from simulator import shardwise


@dataclass(frozen=True)
class Case:
    step: str
    plain: str
    planned: str
    budget: float | None = None
    #: In Mbit/s, under `slow-link`.
    link: str | None = None


TWO = "--workers 2 --threads 1"
CASES = {
    "recompute-resnet50": Case("-m resnet50 -b 32", "--workers 1", "--workers 1", 0.5),
    "recompute-gpt2": Case("-m gpt2 -b 4 --seq-len 1024", "--workers 1", "--workers 1", 0.6),
    "shard-gpt2": Case(
        "-m gpt2 -b 4 --seq-len 256", "--workers 1", "--workers 4 --threads 1", 0.45
    ),
    "shard-two-gpt2": Case("-m gpt2 -b 4 --seq-len 256", "--workers 1", TWO, 0.6),
    "pipeline-gpt2": Case(
        "-m gpt2 -b 8 --seq-len 128", "--workers 1 --threads 1", f"{TWO} -s auto", link="100"
    ),
    "workers-resnet18": Case("-m resnet18 -b 16", "--workers 1 --threads 2", TWO),
    "workers-gpt2": Case("-m gpt2 -b 4 --seq-len 256", "--workers 1 --threads 2", TWO),
    "workers-short-gpt2": Case("-m gpt2 -b 4 --seq-len 64", "--workers 1 --threads 2", TWO),
}
CASES |= {
    name.replace("workers", "auto"): replace(case, planned=f"{TWO} -s auto")
    for name, case in CASES.items()
    if name.startswith("workers")
}


def race(name: str, case: Case, rounds: int, steps: int) -> float | None:
    """Prints its line. Returns the prediction's error, unless the workers had to share cores."""
    speeds, shares, errors = [], [], []
    for _ in range(rounds):
        plain = shardwise(None, f"bench {case.step} {case.plain} --steps {steps}")
        flags = f"{case.step} {case.planned}"
        if case.budget:
            flags += f" --memory {case.budget * plain['peak_memory_bytes'] / 1e9}"
        planned = shardwise(case.link, f"bench {flags} --steps {steps}")
        guess = shardwise(case.link, f"plan {flags}{'' if ' -s ' in flags else ' -s data'}")
        speeds.append(plain["step_seconds"] / planned["step_seconds"])
        shares.append(planned["peak_memory_bytes"] / plain["peak_memory_bytes"])
        errors.append(guess["step_seconds"] / planned["step_seconds"] - 1)
    speed, share, error = map(statistics.median, (speeds, shares, errors))
    has_cores = planned["workers"] <= len(os.sched_getaffinity(0))
    print(
        f"{name:19} {speed:.2f}x the speed ({min(speeds):.2f} to {max(speeds):.2f}), "
        f"{share:.0%} of the memory{f', predicted {error:+.0%}' if has_cores else ''}",
        flush=True,
    )
    return error if has_cores else None


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3)
    a = parser.parse_args()
    if unknown := set(a.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; they are {', '.join(CASES)}")
    errors = [race(name, CASES[name], a.rounds, a.steps) for name in a.cases or CASES]
    if known := [abs(it) for it in errors if it is not None]:
        print(f"mean error {statistics.mean(known):.0%}")


if __name__ == "__main__":
    main()
