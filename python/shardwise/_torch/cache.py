"""Keeps a function's traces, and the plans made from them, within bounds."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .errors import Stale, UnsupportedError
from .nodes import Trace

T = TypeVar("T")

MOST_TRACES = 16
# A plan takes about 5 KB for each op of its trace.
MOST_PLANNED_OPS = 50_000
# What a plan counts for besides those.
_OPS_PER_PLAN = 100
_RETRACES_BEFORE_WARNING = 8


class Recent(Generic[T]):
    """A dict that forgets what was used longest ago, once its entries weigh more than `most`."""

    def __init__(self, most: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._room = most

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> T | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: T, weight: int = 1) -> T:
        self.drop(key)
        self._entries[key], self._room = (value, weight), self._room - weight
        while self._room < 0 and len(self._entries) > 1:
            self.drop(next(iter(self._entries)))
        return value

    def drop(self, key: Hashable) -> None:
        self._room += self._entries.pop(key, (None, 0))[1]


@dataclass(eq=False)
class Entry:
    """A trace, with the calls for which it holds."""

    trace: Trace
    structure: Any  # of what the function returns
    signature: Any = None  # all about the arguments but their sizes
    sizes: Any = None  # the only ones for which it holds, if it could not be traced for any


E = TypeVar("E", bound=Entry)


class Cache(Generic[E, T]):
    def __init__(self, warns: bool = True) -> None:
        self._warns = warns
        self.plans: Recent[T] = Recent(MOST_PLANNED_OPS)
        self._entries: list[E] = []
        self._stale: Recent[bool] = Recent(4096)
        self._retraces = 0

    def find(
        self,
        signature: Any,
        sizes: Hashable,
        settings: Hashable,
        changed: Callable[[E], str],
        trace: Callable[[bool], E],
        plan: Callable[[E], T],
    ) -> tuple[E, T]:
        """The plan for a call.

        `settings` is whatever else a plan depends on. `changed` says what keeps a trace from
        holding, if anything does. `trace` makes a new one, with symbolic sizes or without.
        """
        causes = []
        for entry in self._entries:
            key = entry, sizes, settings
            if entry.signature != signature:
                causes.append("an argument that is no tensor, or a tensor's type, has changed")
            elif cause := entry.trace.single_use or changed(entry):
                causes.append(cause)
            else:
                causes.append("Python reads a size that has changed, as `len` and `range` do")
                if entry.sizes not in (None, sizes) or self._stale.get(key):
                    continue
                try:
                    planned = self._planned(entry, key, plan)
                except (Stale, UnsupportedError):
                    # If these sizes are wrong, a new trace has PyTorch say so in its own words.
                    self._stale.put(key, True)
                    continue
                self._entries.remove(entry)
                self._entries.insert(0, entry)
                return entry, planned
        self._retraces += 1
        if self._warns and self._retraces == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"shardwise traces again and again, which is slow: {causes[0]}", stacklevel=4
            )
        entry = self._traced(trace, sizes)
        entry.signature = signature
        self._entries = [entry, *(it for it in self._entries if not it.trace.single_use)][
            :MOST_TRACES
        ]
        return entry, self._planned(entry, (entry, sizes, settings), plan)

    def _traced(self, trace: Callable[[bool], E], sizes: Hashable) -> E:
        try:
            return trace(True)
        except UnsupportedError:
            raise
        except Exception:
            # Some code needs plain sizes, as for a dict's key. Any other error comes again.
            pass
        entry = trace(False)
        entry.sizes = sizes
        return entry

    def _planned(self, entry: E, key: Hashable, plan: Callable[[E], T]) -> T:
        if entry.trace.single_use:
            return plan(entry)
        weight = len(entry.trace.steps) + _OPS_PER_PLAN
        return self.plans.get(key) or self.plans.put(key, plan(entry), weight)
