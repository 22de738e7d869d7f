"""A model whose weights lie apart, as each rank of a pipeline updates only those of its stage.

They are gathered when the model or the optimiser is used outside the step. Any one rank can ask
for that: the others answer at their next step, or as they exit.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

from .. import _native
from . import ranks

_GATHER, _LEAVE = "gather", "leave"
_PATIENCE = 10.0
_WAITING = (
    "this rank waits for the others to send it their stages' weights; if they wait for it in turn, "
    "call step.gather() on all ranks first"
)


class Stages:
    """Those of all steps of one team, since two steps may share a model."""

    def __init__(self, team: _native.Team) -> None:
        self._team, self._is_stepping = team, False
        # By its id, each tensor whose current values some ranks lack, and the ranks that have them.
        self._apart: dict[int, tuple[torch.Tensor, list[int]]] = {}
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        atexit.register(self._leave)

    @property
    def are_apart(self) -> bool:
        return bool(self._apart)

    def exchange(self, own: Any) -> list[Any]:
        """As `ranks.exchange`, after answering any rank that asks for the weights."""
        while _GATHER in (values := ranks.exchange(self._team, own)):
            self._send()
        if _LEAVE in values and own != _LEAVE:
            raise _native.Error(f"rank {values.index(_LEAVE)} has ended")
        return values

    def gather(self) -> None:
        if not self._apart:
            return
        reminder = threading.Timer(_PATIENCE, warnings.warn, [_WAITING])
        reminder.start()
        try:
            ranks.exchange(self._team, _GATHER)
        finally:
            reminder.cancel()
        self._send()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Tracing runs the model, but reads no weight."""
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False

    def scatter(
        self, used: Iterable[torch.Tensor], held: Sequence[tuple[torch.Tensor, list[int]]]
    ) -> bool:
        """All ranks call this before a step that reads `used`, and leaves some `held` by few.

        Returns whether any of those were whole until now.
        """
        wanted = {id(tensor): holders for tensor, holders in held}
        apart = (it for it in map(id, used) if it in self._apart)
        if any(self._apart[it][1] != wanted.get(it) for it in apart):
            self._send()
        fresh = [it for it in held if id(it[0]) not in self._apart]
        for tensor, holders in fresh:
            self._apart[id(tensor)] = tensor, holders
            # An outdated weight must not pass for a current one.
            if self._team.rank not in holders and tensor.is_floating_point():
                tensor.fill_(math.nan)
        return bool(fresh)

    def watch(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Has any use of them gather the weights first."""
        hook = _Hook(self)
        for owner in (*model.modules(), optimizer):
            if owner in self._watched:
                continue
            self._watched.add(owner)
            owner.register_state_dict_pre_hook(hook)
            owner.register_load_state_dict_pre_hook(hook)
            if isinstance(owner, torch.nn.Module):
                owner.register_forward_pre_hook(hook)
                # A copy or a pickle takes the attributes in their order.
                owner.__dict__ = {"_shardwise_stages": hook, **vars(owner)}

    def use(self) -> None:
        if not self._is_stepping:
            self.gather()

    def _send(self) -> None:
        for tensor, holders in self._apart.values():
            ranks.copy_from(self._team, holders[0], tensor)
        self._apart.clear()

    def _leave(self) -> None:
        if self._apart:
            with contextlib.suppress(_native.Error):
                self.exchange(_LEAVE)


@cache
def stages_of(team: _native.Team) -> Stages:
    return Stages(team)


class _Hook:
    """Gathers the weights when it is called or copied. Its copy does nothing."""

    def __init__(self, stages: Stages | None = None) -> None:
        self._stages = stages

    def __call__(self, *_: Any) -> None:
        if self._stages:
            self._stages.use()

    def __reduce__(self) -> tuple[Any, ...]:
        self()
        return _Hook, ()
