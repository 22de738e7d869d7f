"""Python's other homes for a value, each read and written as a dict is."""

import itertools
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

MISSING = object()
# Longer lists and arrays are data, and only their lengths are watched.
MOST_ITEMS = 4096


class Items:
    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def get(self, index: int, default: Any) -> Any:
        return self.items[index] if index < len(self.items) else default


class Entries:
    """What a subclass of `dict` stores. Its own methods may compute, load or raise."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        self._owner = owner

    def get(self, key: Any, default: Any) -> Any:
        return dict.get(self._owner, key, default)

    def __iter__(self) -> Iterator[Any]:
        return dict.__iter__(self._owner)

    def __len__(self) -> int:
        return dict.__len__(self._owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._owner[key]


class Contents:
    """A list as one value."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def get(self, *_: Any) -> list[Any]:
        return list(self.items)

    def __setitem__(self, _: Any, items: list[Any]) -> None:
        self.items[:] = items


class Cells:
    """The variables that a function has from the one around it."""

    def __init__(self, function: types.FunctionType) -> None:
        names = function.__code__.co_freevars
        self._cells = dict(zip(names, function.__closure__ or (), strict=True))

    def get(self, name: str, default: Any) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value


class Attributes:
    """Those of a class, a module or an object with slots."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, name: str, default: Any) -> Any:
        if isinstance(self._owner, type):
            # `getattr` would bind a class's methods anew each time.
            return vars(self._owner).get(name, default)
        return getattr(self._owner, name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class Digest:
    """The state of something that changes within itself, as bytes."""

    KINDS = (
        np.ndarray,
        set,
        random.Random,
        np.random.Generator,
        np.random.RandomState,
        itertools.count,
    )

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def get(self, *_: Any) -> bytes:
        it: Any = self._owner
        if isinstance(it, np.ndarray):
            return it.tobytes() if it.size <= MOST_ITEMS else b""
        if isinstance(it, np.random.RandomState):
            state: Any = it.get_state()
            return np.asarray(state[1]).tobytes() + repr(state[2:]).encode()
        if isinstance(it, np.random.Generator):
            return repr(it.bit_generator.state).encode()
        if isinstance(it, itertools.count | random.SystemRandom):
            return repr(it).encode()
        if isinstance(it, random.Random):
            return repr(hash(it.getstate())).encode()
        return repr(len(it) if len(it) > MOST_ITEMS else hash(frozenset(it))).encode()
