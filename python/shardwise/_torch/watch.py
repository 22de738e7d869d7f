"""The Python values that a trace depends on, such as `training` or a global weight of a loss.

A trace holds only while they stay as they were. They are found by name: whenever new code starts to
run, any attribute or global that it mentions is followed, from the model and the function on.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
import os
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.nn.modules import module as modules

from .containers import MISSING, MOST_ITEMS, Attributes, Cells, Contents, Digest, Entries, Items

_PLAIN = (bool, int, float, str, bytes, type(None))
_OWN = __file__.rpartition("_torch")[0]
# These serve the tracing itself. Any other package may hold the user's model.
_PLUMBING = (_OWN, "<frozen", *(f"{it.__path__[0]}{os.sep}" for it in (np, sympy, torch)))
_STANDARD = sysconfig.get_path("stdlib")
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_MODULE_DICTS = ("_modules", "_parameters", "_buffers", *(f"_{it}" for it in _HOOKS))
# The state of the standard library's objects, such as a logger's, changes for other reasons.
_UNWATCHED = {*sys.stdlib_module_names, "shardwise"} - {"argparse", "types"}


class Change(NamedTuple):
    container: Any
    key: Any
    old: Any
    new: Any


def _is_users(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return not (is_standard or file.startswith(_PLUMBING))


class Watch:
    def __init__(self, roots: Iterable[Any]) -> None:
        # Three columns, since each step compares them all.
        self._containers: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        # Each list or dict with a copy of it. Between steps only the lengths count.
        self._copies: list[tuple[Any, Any]] = []
        self._names = {"training"}
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        self._labels: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}
        self._users_code: list[types.CodeType] = []
        self._follow([*roots, *(getattr(modules, f"_global_{it}") for it in _HOOKS)])

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)

    def _note(self, frame: types.FrameType, *_: object) -> None:
        if id(code := frame.f_code) in self._seen:
            return
        self._seen[id(code)] = code
        if code.co_filename.startswith(_OWN):
            return
        new = {*code.co_names, *(it for it in code.co_consts if isinstance(it, str))} - self._names
        self._names |= new
        named = [(container, name) for name in new for container in self._unnamed.pop(name, ())]
        if _is_users(code.co_filename):
            self._users_code.append(code)
            named += [(frame.f_globals, it) for it in code.co_names if it in frame.f_globals]
        self._follow([it for container, name in named for it in self._add(container, [name])])

    def _follow(self, pending: list[Any]) -> None:
        while pending:
            it = pending.pop()
            if not isinstance(it, (*_PLAIN, torch.Tensor)) and id(it) not in self._seen:
                self._seen[id(it)] = it
                pending += self._contents(it)

    def _add(self, container: Any, keys: Iterable[Any]) -> list[Any]:
        """Watches some entries of a dict or its like, and returns their values."""
        keys = list(keys)
        values = [container.get(key, MISSING) for key in keys]
        self._containers += [container] * len(keys)
        self._keys += keys
        self._values += values
        self._labels |= {
            id(it): key for key, it in zip(keys, values, strict=True) if type(it) is list
        }
        return values

    def _add_all(self, it: list[Any] | dict[Any, Any] | Entries) -> list[Any]:
        if len(it) > MOST_ITEMS:
            return self._add(Digest(it), ["a list or a dict"])
        self._copies.append((it, list(it)))
        return self._add(Items(it), range(len(it))) if isinstance(it, list) else self._add(it, it)

    def _add_named(self, container: Any, keys: Iterable[str]) -> list[Any]:
        for key in (keys := list(keys)):
            if key not in self._names:
                self._unnamed[key].append(container)
        return self._add(container, [key for key in keys if key in self._names])

    def _contents(self, it: Any) -> list[Any]:
        if isinstance(it, list) or type(it) is dict:
            return self._add_all(it)
        if isinstance(it, dict):
            return self._add_all(Entries(it))
        if isinstance(it, tuple):
            return list(it[:MOST_ITEMS])
        if isinstance(it, Digest.KINDS):
            return self._add(Digest(it), [type(it).__name__])
        if isinstance(it, types.MethodType):
            return [it.__self__, it.__func__]
        if isinstance(it, functools.partial):
            return [it.func, it.args, it.keywords]
        if isinstance(it, types.FunctionType):
            if not _is_users(it.__code__.co_filename):
                return [getattr(it, "__wrapped__", None)]
            return [
                *self._add(Cells(it), it.__code__.co_freevars),
                it.__defaults__,
                it.__kwdefaults__,
            ]
        if isinstance(it, types.ModuleType | type):
            module = sys.modules.get(it.__module__) if isinstance(it, type) else it
            is_library = getattr(module, "__name__", "") != "__main__" and not _is_users(
                getattr(module, "__file__", None) or _OWN
            )
            names = [name for name in vars(it) if not name.startswith("__")]
            return [] if is_library else self._add_named(Attributes(it), names)
        if type(it).__module__.partition(".")[0] in _UNWATCHED:
            return []
        own, found = getattr(it, "__dict__", {}), list(type(it).__mro__)
        self._copies.append((own, list(own)))
        tables = _MODULE_DICTS if isinstance(it, torch.nn.Module) else ()
        found += [own[name] for name in tables]
        found += self._add_named(own, own.keys() - tables)
        return found + self._add_named(Attributes(it), getattr(it, "__slots__", ()))

    def changes(self) -> list[Change]:
        present = [
            it.get(key, MISSING) for it, key in zip(self._containers, self._keys, strict=True)
        ]
        if all(map(operator.is_, present, self._values)):
            return []
        entries = map(Change, self._containers, self._keys, self._values, present)
        return [it for it in entries if not is_same(it.old, it.new)]

    def has_grown(self) -> bool:
        return any(len(it) != len(copy) for it, copy in self._copies)

    def effects(self) -> list[Change]:
        """What the function has changed while it was observed. A list counts as one value."""
        found = [it for it in self.changes() if not isinstance(it.container, Items)]
        for it, copy in self._copies:
            if not isinstance(it, list):
                added = set(it) - set(copy)
                found += [Change(it, key, MISSING, it.get(key, MISSING)) for key in added]
            elif len(it) != len(copy) or not all(map(is_same, it, copy)):
                found.append(Change(Contents(it), self._labels.get(id(it)), copy, list(it)))
        return found

    def is_only_counted(self, name: Any) -> bool:
        """Whether the user's code mentions `name` just once, to add to it, as a tally."""
        uses = []
        for code in self._users_code:
            all = list(dis.get_instructions(code))
            loads = (
                at
                for at, it in enumerate(all)
                if it.opname.startswith("LOAD") and it.argval == name
            )
            uses += [any(it.argrepr == "+=" for it in all[at : at + 7]) for at in loads]
        return uses == [True]

    def settle(self, ignored: list[Change]) -> None:
        """Takes the present values for those that the trace depends on, apart from `ignored`."""
        apart = {(id(it.container), it.key) for it in ignored}
        lists = {id(it.container.items) for it in ignored if isinstance(it.container, Contents)}
        places = [
            (container, key)
            for container, key in zip(self._containers, self._keys, strict=True)
            if (id(container), key) not in apart and not isinstance(container, Items)
        ]
        copies = [it for it, _ in self._copies if id(it) not in lists]
        self._containers, self._keys, self._values, self._copies = [], [], [], []
        for it in copies:
            self._copies.append((it, list(it)))
            places += [(Items(it), at) for at in range(len(it))] if isinstance(it, list) else []
        self._follow([it for container, key in places for it in self._add(container, [key])])
        self._seen, self._unnamed = {}, defaultdict(list)

    def replace(self, old: Any, new: Any) -> bool:
        """Takes `new` for `old` from now on, unless that is in several places."""
        places = [index for index, it in enumerate(self._values) if it is old]
        is_one_place = len({(id(self._containers[it]), self._keys[it]) for it in places}) == 1
        for index in places if is_one_place else ():
            self._values[index] = new
        return is_one_place


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)
