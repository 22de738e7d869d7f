"""The columns of whatever holds rows: DataFrames, arrays, dicts, records and named tuples."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ._arrays import as_array

Column = NDArray[Any]


def as_column(values: object) -> Column:
    """Numbers, with NaN for a gap, times, with NaT, or else objects, with None."""
    is_list = isinstance(values, list | tuple) and any(isinstance(it, str) for it in values)
    # NumPy would turn a NaN among texts into the text "nan".
    array = np.array(values, object) if is_list else as_array(values)
    if array.dtype.kind in "biufMm" or array.ndim != 1:
        return array
    if array.dtype.kind == "S":
        array = array.astype(str)
    gap = getattr(sys.modules.get("pandas"), "NA", None)
    items = [None if it is gap or it != it else it for it in array.tolist()]
    if all(it is None or isinstance(it, Real | np.bool_) for it in items):
        return np.array([np.nan if it is None else it for it in items])
    return np.fromiter(items, object, len(items))


def is_series(data: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.Series)


def has_labels(data: object) -> bool:
    """Whether `data` is a DataFrame, or anything else whose columns have names."""
    first = data[0] if isinstance(data, list) and data else data
    return _labels(first) is not None or (first is not data and is_series(first))


@dataclass
class Frame:
    """Columns of one length. Those of an array are labelled from 0."""

    columns: dict[Hashable, Column]
    is_array: bool = False
    #: The named levels of a pandas index, which count only where they are asked for by name.
    index: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("x has no columns")
        for label, column in self.columns.items():
            if column.shape != (len(self),):
                raise ValueError(
                    f"column {label!r} has the shape {list(column.shape)}, not [{len(self)}]"
                )

    @classmethod
    def of(cls, data: Any) -> Self:
        if is_series(data) and data.name is not None:
            data = data.to_frame()
        if isinstance(data, list) and has_labels(data):
            return cls._of_records(data)
        labels = _labels(data)
        if labels is None:
            array = as_array(data)
            array = array[:, None] if array.ndim == 1 else array
            if array.ndim != 2:
                shape = list(array.shape)
                raise ValueError(f"the rows of a table have the shape [n, columns], not {shape}")
            return cls(dict(enumerate(map(as_column, array.T))), is_array=True)
        if len(set(labels)) < len(labels):
            twin = next(label for at, label in enumerate(labels) if label in labels[:at])
            raise ValueError(f"two columns are named {twin!r}; rename one")
        values = _as_dict(data) if isinstance(data, tuple) else data
        columns = {label: values[label] for label in labels}
        if all(np.ndim(it) == 0 for it in columns.values()):
            return cls._of_records([columns])
        if isinstance(data, Mapping):
            check_order(*columns.values())
        levels = getattr(getattr(data, "index", None), "names", [])
        return cls(
            {label: as_column(column) for label, column in columns.items()},
            index={it: data.index.get_level_values(it) for it in levels if it},
        )

    @classmethod
    def _of_records(cls, records: list[Any]) -> Self:
        rows = [_as_dict(record) for record in records]
        labels = {label: None for row in rows for label in row}
        return cls({label: as_column([row.get(label) for row in rows]) for label in labels})

    def __len__(self) -> int:
        return len(np.atleast_1d(next(iter(self.columns.values()), [])))


def check_order(*parts: Any) -> None:
    """Rows are paired by position, which is wrong if pandas would pair them otherwise."""
    indices = [it.index for it in parts if hasattr(getattr(it, "index", None), "equals")]
    for index in indices[1:]:
        if len(index) == len(indices[0]) and not index.equals(indices[0]):
            if set(index) == set(indices[0]):
                raise ValueError(
                    "the same index is in two orders; pair the rows by it with y.loc[x.index], "
                    "or by position with y.to_numpy()"
                )


def _as_dict(record: Any) -> dict[Hashable, Any]:
    return dict(record._asdict() if hasattr(record, "_fields") else record)


def _labels(data: Any) -> list[Hashable] | None:
    if isinstance(data, Mapping):
        return list(data)
    if isinstance(data, np.ndarray | np.void):
        return list(data.dtype.names) if data.dtype.names else None
    if isinstance(data, tuple):
        return list(data._fields) if hasattr(data, "_fields") else None
    # pandas and Polars say `columns`, where Arrow has the values. A class's attributes are asked
    # for, as pandas also makes one of each label.
    for attribute in ("column_names", "columns"):
        if hasattr(type(data), attribute):
            return list(getattr(data, attribute))
    return None
