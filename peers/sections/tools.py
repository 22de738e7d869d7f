"""What all sections use: declaring a table, running shardwise and scripts, and reading figures."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import twins

PEERS = Path(__file__).parent.parent
SETUP = "run peers/setup --figures"

T = TypeVar("T")
Rows = Iterator[list[object]]
options = argparse.Namespace()
#: For each section, what prints its tables.
SECTIONS: dict[str, list[Callable[[], None]]] = {}


class Missing(Exception):
    """This machine lacks what a measurement needs."""


def table(section: str, head: str) -> Callable[[Callable[[], Rows]], Callable[[], Rows]]:
    """Adds a table, whose rows are printed as they are measured."""

    def add(rows: Callable[[], Rows]) -> Callable[[], Rows]:
        def show() -> None:
            for number, row in enumerate(rows()):
                if number == 0:
                    print(f"| {head} |\n" + "| --- " * len(row) + "|")
                print("| " + " | ".join(map(str, row)) + " |", flush=True)

        SECTIONS.setdefault(section, []).append(show)
        return rows

    return add


def pick(full: T, quick: T) -> T:
    return quick if options.quick else full


def some(cases: Iterable[T]) -> list[T]:
    return list(cases)[: pick(None, 1)]


def shardwise(words: str, *more: object) -> dict[str, Any]:
    print("shardwise", words, *more, file=sys.stderr)
    return twins.shardwise(*words.split(), *more)


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=options.folder))


def train(words: str, *more: object) -> dict[str, Any]:
    return shardwise(f"train {words}", *more, *pick([], ["--steps", 4]), "-o", scratch())


def output_of(*command: object, may_fail: bool = False) -> str:
    words = list(map(str, command))
    print(*words, file=sys.stderr)
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True)
    sys.stderr.write(done.stdout)
    if done.returncode and not (may_fail and done.stdout):
        raise SystemExit(f"{' '.join(words)} failed")
    return done.stdout


def script(words: str, *more: object, may_fail: bool = False) -> str:
    """The output of a script of `peers`."""
    name, *arguments = words.split()
    return output_of(sys.executable, PEERS / name, *arguments, *more, may_fail=may_fail)


def cargo(words: str, *more: object) -> str:
    program("cargo", "install Rust")
    command, *arguments = words.split()
    return output_of("cargo", command, "--locked", *arguments, *more)


def example(name: str) -> Path:
    """Builds it, and gives its binary."""
    cargo(f"build --release --example {name}")
    return Path(os.environ.get("CARGO_TARGET_DIR", "target"), "release/examples", name)


@cache
def require_package() -> None:
    if "SHARDWISE" not in os.environ:
        output_of(*"maturin develop --release --locked".split())
    elif not importlib.util.find_spec("shardwise"):
        raise Missing("the Python package is not installed: run maturin develop --release")


def program(name: str, remedy: str = SETUP) -> str:
    if path := shutil.which(name):
        return path
    raise Missing(f"{name} is not installed: {remedy}")


def require_slow_link() -> None:
    for name in "mpirun.openmpi", "tc":
        program(name)
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        raise Missing("peers/slow-link needs root, to make a network namespace")


def find(pattern: str, output: str) -> float:
    return float(re.findall(pattern, output)[-1])


@cache
def hardware() -> dict[str, Any]:
    return twins.shardwise("info")


def precisions() -> list[str]:
    return ["f32", "bf16"] if hardware()["fast_bf16"] else ["f32"]


def gigabytes(words: str, *more: object) -> str:
    return f"{shardwise(f'bench --steps 3 {words}', *more)['peak_memory_bytes'] / 1e9:.2f} GB"


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
