"""Tells what kind of data set a caller has given, and lends it to the library."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._arrays import as_array, as_numbers
from ._columns import has_labels
from ._tables import Tables


class DataFrame(Protocol):
    """That of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


NamedRows = DataFrame | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
Data = str | os.PathLike[str] | tuple[ArrayLike | NamedRows, ...] | NamedRows | NDArray[Any]


def parts_of(data: Data | None) -> tuple[Data | None, Data | None]:
    """The training and the validation part of a table's four arrays. Other data is one part."""
    if isinstance(data, tuple) and len(data) == 4 and _is_table(data[0]):
        return data[:2], data[2:]
    return data, None


def lend(data: Data | None, tables: Tables) -> str | os.PathLike[str] | _native.Data | None:
    """A path stays as it is."""
    if data is None or isinstance(data, str | os.PathLike):
        return data
    if not isinstance(data, tuple):
        return tables.lend(data) if has_labels(data) else _tokens(as_array(data))
    if len(data) not in (2, 4):
        raise ValueError(f"data is (x, y) or (x, y, x_val, y_val), not {len(data)} arrays")
    if not _is_table(data[0]):
        x, y, *others = map(as_numbers, data, ["x", "y", "x_val", "y_val"])
        return _native.Data.images((x, y), (others[0], others[1]) if others else None)
    if len(data) == 4:
        raise ValueError("a table to validate on is (x, y)")
    return tables.lend(*data)


def _is_table(x: Any) -> bool:
    return has_labels(x) or np.ndim(x) <= 2


def _tokens(tokens: NDArray[Any]) -> _native.Data:
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(
            "data is a path, a tuple (x, y), a DataFrame, or one axis of integer tokens; "
            f"this is {tokens.dtype} of the shape {list(tokens.shape)}"
        )
    return _native.Data.tokens(as_numbers(tokens, "tokens"))
