"""Writes arrays in the formats that the commands read, which then check and map them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._columns import as_array, has_labels
from ._tables import TableWriter


class DataFrame(Protocol):
    """That of pandas, Polars or Arrow."""

    @property
    def columns(self) -> Any: ...


NamedRows = DataFrame | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
Data = str | os.PathLike[str] | tuple[ArrayLike | NamedRows, ...] | NamedRows | NDArray[Any]

TOKEN_FILE_HEADER = (20240801, 7)


def parts_of(data: Data | None) -> tuple[Data | None, Data | None]:
    """The training and the validation part of a table's four arrays. Other data is one part."""
    if isinstance(data, tuple) and len(data) == 4 and _is_table(data[0]):
        return data[:2], data[2:]
    return data, None


@contextmanager
def as_path(data: Data | None, tables: TableWriter) -> Iterator[str | os.PathLike[str] | None]:
    """The path of a data set, which for arrays is a temporary file."""
    if data is None or isinstance(data, str | os.PathLike):
        yield data
        return
    with TemporaryDirectory(prefix="shardwise-") as folder:
        stem = Path(folder, "arrays")
        if has_labels(data) and not isinstance(data, tuple):
            yield tables.write(stem.with_suffix(".tsv"), data)
        elif not isinstance(data, tuple):
            yield _write_tokens(stem.with_suffix(".bin"), as_array(data))
        elif len(data) not in (2, 4):
            raise ValueError(f"data is (x, y) or (x, y, x_val, y_val), not {len(data)} arrays")
        elif not _is_table(data[0]):
            yield _write_images(stem.with_suffix(".npz"), [*map(as_array, data)])
        elif len(data) == 2:
            yield tables.write(stem.with_suffix(".tsv"), *data)
        else:
            raise ValueError("a table to validate on is (x, y)")


def _is_table(x: Any) -> bool:
    return has_labels(x) or np.ndim(x) <= 2


def _write_images(path: Path, arrays: list[NDArray[Any]]) -> Path:
    named: dict[str, Any] = dict(
        zip(["x_train", "y_train", "x_test", "y_test"], arrays, strict=False)
    )
    for name, array in named.items():
        _check_numbers(name, array)
    np.savez(
        path, **{name: it.view(np.uint8) if it.dtype == bool else it for name, it in named.items()}
    )
    return path


def _write_tokens(path: Path, tokens: NDArray[Any]) -> Path:
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(
            "data is a path, a tuple (x, y), a DataFrame, or one axis of integer tokens; "
            f"this is {tokens.dtype} of the shape {list(tokens.shape)}"
        )
    if len(tokens) and not 0 <= tokens.min() <= tokens.max() < 2**31:
        raise ValueError(
            f"tokens are from 0 to 2³¹, and these from {tokens.min()} to {tokens.max()}"
        )
    header = np.zeros(256, "<i4")
    header[:3] = (*TOKEN_FILE_HEADER, len(tokens))
    with path.open("wb") as file:
        header.tofile(file)
        tokens.astype("<u4").tofile(file)
    return path


def _check_numbers(name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
