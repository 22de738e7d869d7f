"""The Python values that a trace depends on: `training`, a dropout's `p`, a global weight of a
loss.

A trace holds only while they stay as they were. They are found by name: any attribute, key or
global that the traced code mentions, and that can be reached from the model or the function.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .trace import Traced

# Longer lists are data, and only their lengths are watched.
MOST_ITEMS = 4096
_MISSING = object()
_PLAIN = (bool, int, float, str, type(None))
_OWN = __file__.rpartition("_torch")[0]
_LIBRARIES = tuple({sysconfig.get_path(it) for it in ("stdlib", "purelib", "platlib")})
_MODULE_DICTS = (
    *("_modules", "_parameters", "_buffers"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
)


def is_users(file: str) -> bool:
    return (
        not file.startswith(_LIBRARIES)
        and not file.startswith(_OWN)
        and not file.startswith("<frozen")
    )


def _names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(it for it in code.co_consts if isinstance(it, str))}


class Observer:
    """Learns which code runs, and what the globals of the user's code were before it did."""

    def __init__(self) -> None:
        self.names = {"training"}
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self._seen: set[types.CodeType] = set()

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)

    def _note(self, frame: types.FrameType, *_: object) -> None:
        if (code := frame.f_code) not in self._seen:
            self._seen.add(code)
            if not code.co_filename.startswith(_OWN):
                self.names |= _names_in(code)
            if is_users(code.co_filename):
                scope = frame.f_globals
                self.globals += [(scope, it, scope[it]) for it in code.co_names if it in scope]


class Watch:
    """What `roots` lead to now. Of an object's attributes, only those among `names` count."""

    def __init__(self, roots: Iterable[Any], names: set[str], all_of_modules: bool = False) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized: list[Any] = []
        self._names, self._all_of_modules = names, all_of_modules
        self._seen: set[int] = set()
        self.follow(roots)

    def follow(self, roots: Iterable[Any]) -> None:
        pending = list(roots)
        while pending:
            if (
                not isinstance(it := pending.pop(), (*_PLAIN, torch.Tensor))
                and id(it) not in self._seen
            ):
                self._seen.add(id(it))
                pending += self._contents(it)
        self._lengths = list(map(len, self._sized))

    def add(self, container: Any, keys: Iterable[Any]) -> list[Any]:
        """Watches some entries of a dict or its like, and returns their values."""
        start = len(self._keys)
        self._keys += keys
        self._dicts += [container] * (len(self._keys) - start)
        self._values += [container.get(key, _MISSING) for key in self._keys[start:]]
        return self._values[start:]

    def _whole(self, container: Any) -> list[Any]:
        self._sized.append(container)
        if len(container) > MOST_ITEMS:
            return []
        is_list = isinstance(container, list)
        return self.add(
            *((_Items(container), range(len(container))) if is_list else (container, container))
        )

    def _contents(self, it: Any) -> list[Any]:
        if isinstance(it, torch.nn.Module):
            own = vars(it)
            named = [key for key in own if self._all_of_modules or key in self._names]
            within = [value for name in _MODULE_DICTS for value in self._whole(own[name])]
            self._seen.update(id(own[name]) for name in _MODULE_DICTS)
            return self.add(own, named) + within
        if isinstance(it, list | dict):
            return self._whole(it)
        if isinstance(it, tuple):
            return list(it[:MOST_ITEMS])
        if isinstance(it, types.MethodType):
            return [it.__self__, it.__func__]
        if isinstance(it, functools.partial):
            return [it.func, it.args, it.keywords]
        if isinstance(it, types.FunctionType):
            if not is_users(it.__code__.co_filename):
                return [getattr(it, "__wrapped__", None)]
            cells = _Cells(dict(zip(it.__code__.co_freevars, it.__closure__ or (), strict=True)))
            return [*self.add(cells, cells.cells), it.__defaults__, it.__kwdefaults__]
        if isinstance(it, types.ModuleType | type):
            module = sys.modules.get(it.__module__) if isinstance(it, type) else it
            if not is_users(getattr(module, "__file__", None) or _OWN):
                return []
        elif not is_users_data(it):
            return []
        own = getattr(it, "__dict__", {})
        return self.add(own, [key for key in own if key in self._names])

    def changes(self) -> Iterator[tuple[Any, Any, Any, Any]]:
        """Each container, key, earlier value and present value that differ."""
        present = [it.get(key, _MISSING) for it, key in zip(self._dicts, self._keys, strict=True)]
        if all(map(operator.is_, present, self._values)):
            return
        for entry in zip(self._dicts, self._keys, self._values, present, strict=True):
            if not is_same(*entry[2:]):
                yield entry

    def has_grown(self) -> bool:
        return list(map(len, self._sized)) != self._lengths

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        """Takes `new` for `old` from now on, unless that is in several places."""
        places = [index for index, it in enumerate(self._values) if it is old]
        if len(places) == 1:
            self._values[places[0]] = new
        return len(places) == 1


def is_users_data(it: Any) -> bool:
    """Whether it may hold settings. An optimiser or a logger changes for other reasons."""
    module = type(it).__module__.partition(".")[0]
    return module in ("argparse", "types") or module not in {
        *sys.stdlib_module_names,
        "torch",
        "shardwise",
    }


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)


def holds_traced(it: Any) -> bool:
    if isinstance(it, list | tuple | dict):
        return any(map(holds_traced, it.values() if isinstance(it, dict) else it))
    return isinstance(it, Traced | torch.SymInt | torch.SymFloat | torch.SymBool)


class _Items:
    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def get(self, index: int, default: Any) -> Any:
        return self.items[index] if index < len(self.items) else default

    def __setitem__(self, index: int, value: Any) -> None:
        self.items[index] = value


class _Cells:
    def __init__(self, cells: dict[str, types.CellType]) -> None:
        self.cells = cells

    def get(self, name: str, default: Any) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        self.cells[name].cell_contents = value
