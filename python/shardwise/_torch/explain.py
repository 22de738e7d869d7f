"""Tells what a call has imported, fused and left to PyTorch, and where its time went."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .runtime import Executable

_ROWS = 12


class Unit(NamedTuple):
    """One pass over memory: a kernel with all that is fused into it."""

    layer: str
    backward: bool
    work: str
    shape: list[int]
    flops: int
    seconds: float


@dataclass
class Explanation:
    """What `explain` has found. It prints as tables."""

    result: Any = None  # of the call
    seconds: float = 0.0  # of the call
    # How often each ATen op was imported by a rule, decomposed, or computed once as a constant.
    imported: Counter[str] = field(default_factory=Counter)
    decomposed: Counter[str] = field(default_factory=Counter)
    computed: Counter[str] = field(default_factory=Counter)
    # For each call that PyTorch has made in the engine's place: the op, its line and the cause.
    left_to_pytorch: list[str] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{title}: {_listed(ops)}"
            for title, ops in (
                ("Imported", self.imported),
                ("Decomposed", self.decomposed),
                ("Computed once, as constants", self.computed),
            )
        ]
        lines.append(f"Left to PyTorch:{'' if self.left_to_pytorch else ' nothing'}")
        lines += [f"  {it}" for it in dict.fromkeys(self.left_to_pytorch)]
        engine = sum(it.seconds for it in self.units)
        lines.append(
            f"\nThe call took {self.seconds * 1e3:.1f} ms: {engine * 1e3:.1f} in {len(self.units)} "
            "units of fused work, and the rest in Python, PyTorch and any tracing or planning."
        )
        return "\n".join([*lines, *self._table("work"), *self._table("layer")])

    def _table(self, by: str) -> list[str]:
        groups: dict[str, list[Unit]] = {}
        for unit in self.units:
            groups.setdefault(getattr(unit, by) or "(none)", []).append(unit)
        rows = [(sum(it.seconds for it in units), name, units) for name, units in groups.items()]
        rows.sort(key=lambda row: -row[0])
        if len(rows) > _ROWS + 1:
            rest = [unit for *_, units in rows[_ROWS:] for unit in units]
            rows[_ROWS:] = [(sum(it.seconds for it in rest), f"{len(rows) - _ROWS} others", rest)]
        lines = ["", f"{'ms':>9} {'units':>6} {'GFLOP/s':>8}  {by}"]
        for seconds, name, units in rows:
            flops = sum(it.flops for it in units)
            rate = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            lines.append(f"{seconds * 1e3:9.2f} {len(units):6} {rate:>8}  {name}")
        return lines


def _listed(ops: Counter[str]) -> str:
    return ", ".join(f"{op} ×{count}" for op, count in ops.most_common()) or "nothing"


# Not one for each thread, as autograd has threads of its own.
_open: list[Explanation] = []


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `function` once, and tells what shardwise has done meanwhile.

    It is a step from `compile_step`, which so takes a real step, or any code that calls a model
    with the backend. A first call's time includes tracing and planning.
    """
    explanation, start = Explanation(), time.perf_counter()
    _open.append(explanation)
    try:
        explanation.result = function(*args, **kwargs)
    finally:
        _open.pop()
    explanation.seconds = time.perf_counter() - start
    return explanation


@contextlib.contextmanager
def observed(executable: Executable, counts: Counter[tuple[str, str]], part: int) -> Iterator[None]:
    """Times a run of one of the plans, if anyone is asking."""
    if not _open:
        yield
        return
    for (way, op), count in counts.items():
        getattr(_open[-1], way)[op] += count
    executable.plans[part].start_profile()
    try:
        yield
    finally:
        _open[-1].units += [Unit(*it) for it in executable.plans[part].stop_profile()]


def leave_to_pytorch(cause: str) -> None:
    if _open:
        _open[-1].left_to_pytorch.append(cause)
