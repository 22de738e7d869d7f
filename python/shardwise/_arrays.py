"""Writes arrays in the formats that the commands read, which then check and map them."""

import csv
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Data = str | os.PathLike[str] | tuple[ArrayLike, ...] | NDArray[np.integer[Any]]

# A table's target is taken for classes only if it is text.
INTEGER_PREFIX, NUMERAL_PREFIX = "integer:", "text:"
TOKEN_FILE_HEADER = (20240801, 7)


def as_array(values: object) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    return np.asarray(values)


@contextmanager
def as_path(data: Data | None) -> Iterator[str | os.PathLike[str] | None]:
    """The path of a data set, which for arrays is a temporary file."""
    if data is None or isinstance(data, str | os.PathLike):
        yield data
        return
    with TemporaryDirectory(prefix="shardwise-") as folder:
        stem = Path(folder, "arrays")
        if not isinstance(data, tuple):
            yield _write_tokens(stem.with_suffix(".bin"), as_array(data))
        elif len(data) not in (2, 4):
            raise ValueError(f"data is (x, y) or (x, y, x_val, y_val), not {len(data)} arrays")
        elif (x := as_array(data[0])).ndim > 2:
            yield _write_images(stem.with_suffix(".npz"), [x, *map(as_array, data[1:])])
        elif len(data) == 2:
            yield write_table(stem.with_suffix(".csv"), x, as_array(data[1]))
        else:
            raise ValueError("a table is (x, y), of which a tenth is held out for validation")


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


def write_table(path: Path, x: NDArray[Any], y: NDArray[Any] | None = None) -> Path:
    """A target of floats makes a regression, and any other a classifier."""
    x = x[:, None] if x.ndim == 1 else x
    x = x.astype(np.float64) if x.dtype == object else x
    y = np.array(y.tolist()) if y is not None and y.dtype == object else y
    _check_numbers("x", x)
    if x.ndim != 2:
        raise ValueError(f"the rows of a table have the shape [n, columns], not {list(x.shape)}")
    if y is not None and y.shape not in [(len(x),), (len(x), 1)]:
        raise ValueError(f"x has {len(x)} rows, but y has the shape {list(y.shape)}")
    for name, array in (("x", x), ("y", y)):
        if array is not None and array.dtype.kind == "f" and not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(array))[0].tolist()
            raise ValueError(f"{name}{place} is {array[tuple(place)]}; fill it in or drop its row")

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        # With an exponent, no number can be read as having a thousands separator.
        rows = (",".join(f"{value:.17e}" for value in row.tolist()) for row in x)
        if y is None:
            # With no header, columns are taken in order, whatever the run calls them.
            file.writelines(f"{row}\r\n" for row in rows)
            return path
        writer.writerow([*(f"x{column}" for column in range(x.shape[1])), "y"])
        for row, target in zip(rows, y.reshape(-1).tolist(), strict=True):
            file.write(f"{row},")
            if y.dtype.kind == "f":
                file.write(f"{target:.17e}\r\n")
            else:
                writer.writerow([_class_name(target)])
    return path


def _class_name(label: object) -> str:
    if isinstance(label, int):
        return f"{INTEGER_PREFIX}{label:d}"
    if not isinstance(label, str):
        raise TypeError(f"y must hold numbers or text, not {type(label).__name__}")
    return label if any(it.isalpha() and it not in "eE" for it in label) else NUMERAL_PREFIX + label


def labels_of(class_names: list[str]) -> list[str] | list[int]:
    """The labels that these classes stand for. Numbered ones are integers."""
    numbers = [name.removeprefix(INTEGER_PREFIX) for name in class_names]
    if all(re.fullmatch("0|-?[1-9][0-9]*", it) for it in numbers):
        return [int(it) for it in numbers]
    return [name.removeprefix(NUMERAL_PREFIX) for name in class_names]


def _write_tokens(path: Path, tokens: NDArray[Any]) -> Path:
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise ValueError(
            "data is a path, a tuple (x, y), or one axis of integer tokens; "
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
