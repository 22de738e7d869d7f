"""Takes apart what users pass and return: nested lists, tuples, mappings and dataclasses."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_BY_VALUE = (bool, int, float, str, type(None), slice, torch.dtype, torch.device)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Its leaves, and a structure that compares equal for trees of one form."""
    leaves: list[Any] = []

    def walk(it: Any) -> Any:
        if isinstance(it, torch.Tensor):
            return leaves.append(it)
        if isinstance(it, list | tuple):
            return type(it), None, [walk(child) for child in it]
        if isinstance(it, Mapping):
            kind = dict if isinstance(it, defaultdict) else type(it)
            return kind, list(it), [walk(child) for child in it.values()]
        if dataclasses.is_dataclass(it) and not isinstance(it, type):
            names = [field.name for field in dataclasses.fields(it) if field.init]
            if any(isinstance(getattr(it, name), torch.Tensor) for name in names):
                return type(it), names, [walk(getattr(it, name)) for name in names]
        return leaves.append(it)

    return leaves, walk(tree)


def unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    return _build(iter(leaves), structure)


def _build(leaves: Iterator[Any], structure: Any) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    built = [_build(leaves, child) for child in children]
    if keys is None:
        return kind(*built) if hasattr(kind, "_fields") else kind(built)
    named = dict(zip(keys, built, strict=True))
    return kind(**named) if hasattr(kind, "__dataclass_fields__") else kind(named)


def identity(leaf: Any) -> Any:
    """What must stay the same about a leaf that is no tensor, for a trace to hold."""
    if isinstance(leaf, np.ndarray):
        raise TypeError("an argument is a NumPy array; pass a tensor")
    return (type(leaf), leaf) if isinstance(leaf, (*_BY_VALUE, np.generic)) else (id(leaf), leaf)
