#!/usr/bin/env python3
"""Holds the simulator and the search to real steps on two workers of one thread.

    simulator.py shm MODEL[:BATCH]...     over shared memory
    simulator.py MBIT MODEL[:BATCH]...    over `slow-link`, which needs root

For each model it times data parallelism, the strategy that `plan` finds, and with --fixed also
every layer split by output channel. It prints each beside its prediction.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

BY_CHANNEL = 'version = 1\n[layers]\n"*" = { split = { c = 2 } }\n'


def shardwise(link: str | None, words: str, *more: object) -> dict:
    """Runs a command as it is, or on two ranks over a link of so many Mbit/s."""
    binary = os.environ.get("SHARDWISE", "target/release/shardwise")
    command = [binary, *words.split(), *map(str, more), "--json"]
    if link:
        slow_link = str(Path(__file__).with_name("slow-link"))
        command = [slow_link, link, "2", *command, "--transport", "mpi"]
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return json.loads(done.stdout)


def compare(link: str, case: str, fixed: bool, steps: int, folder: Path) -> list[float]:
    """Prints a row for each strategy, and returns the predictions' errors."""
    model, _, batch = case.partition(":")
    slow = None if link == "shm" else link
    flags = ["--workers", "2", "--threads", "1", "-m", model, *(["-b", batch] if batch else [])]
    flags += ["--seq-len", "64"] if model.startswith("gpt2") else []
    found, by_channel = folder / "found.toml", folder / "by-channel.toml"
    plan = shardwise(slow, "plan", *flags, "-o", found)
    predicted: dict[object, float] = {"data": plan["data_parallel_step_seconds"]}
    if any(layer["split"] for layer in plan["layers"]):
        predicted[found] = plan["step_seconds"]
    if fixed:
        by_channel.write_text(BY_CHANNEL)
        predicted[by_channel] = shardwise(slow, "plan", *flags, "-s", by_channel)["step_seconds"]
    errors, plain = [], 0.0
    for strategy, guess in predicted.items():
        bench = shardwise(slow, "bench", *flags, "-s", strategy, "--steps", steps)
        seconds = bench["step_seconds"]
        plain = plain or seconds
        errors.append(guess / seconds - 1)
        print(
            f"{link:>5} {case:16} {Path(str(strategy)).stem:10} {seconds * 1e3:8.1f} ms, predicted "
            f"{guess * 1e3:8.1f} ({errors[-1]:+4.0%}), {plain / seconds:5.2f}x data, "
            f"{bench['bytes_sent'] / 1e6:6.1f} MB sent",
            flush=True,
        )
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("link")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--fixed", action="store_true")
    parser.add_argument("--steps", type=int, default=3)
    a = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [compare(a.link, case, a.fixed, a.steps, Path(folder)) for case in a.cases]
    errors = [abs(error) for row in rows for error in row]
    print(f"median error {statistics.median(errors):.0%} over {len(errors)} cases")


if __name__ == "__main__":
    main()
