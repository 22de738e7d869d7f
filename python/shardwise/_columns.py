"""The columns of rows that are held in memory, and which of them a model takes."""

import json
import os
import sys
import unicodedata
import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]


def as_array(values: object) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
    return np.asarray(values)


def as_column(values: object) -> Column:
    """Numbers, with NaN for a gap, or else objects, with None."""
    is_list = isinstance(values, list | tuple) and any(isinstance(it, str) for it in values)
    # NumPy would turn a NaN among texts into the text "nan".
    array = np.array(values, object) if is_list else as_array(values)
    if array.dtype.kind in "biuf" or array.ndim != 1:
        return array
    if array.dtype.kind in "MmS":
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


def plain_name(label: Hashable) -> str:
    return " ".join(unicodedata.normalize("NFC", str(label)).split())


def header_name(label: Hashable) -> str:
    """A header holds no numbers, so column 0 is `x0`."""
    name = plain_name(label)
    return name if name[:1].isalpha() or name.startswith("_") else f"x{name}"


@dataclass
class Frame:
    """Columns of one length. Those of an array are labelled from 0."""

    columns: dict[Hashable, Column]
    is_array: bool = False
    #: The named levels of a pandas index, which count only where they are asked for by name.
    index: dict[Hashable, Column] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("x has no columns")
        for label, column in self.columns.items():
            if column.shape != (len(self),):
                raise ValueError(
                    f"column {label!r} has the shape {list(column.shape)}, not [{len(self)}]"
                )
        # Later entries win: a column over the index, and a name over its other spellings.
        labels = [*self.index, *reversed(self.columns)]
        self._by_name = {
            spell(label): label for spell in (header_name, plain_name) for label in labels
        }
        self._by_folded_name = {name.casefold(): label for name, label in self._by_name.items()}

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
            index={it: as_column(data.index.get_level_values(it)) for it in levels if it},
        )

    @classmethod
    def _of_records(cls, records: list[Any]) -> Self:
        rows = [_as_dict(record) for record in records]
        labels = {label: None for row in rows for label in row}
        return cls({label: as_column([row.get(label) for row in rows]) for label in labels})

    def __len__(self) -> int:
        return len(np.atleast_1d(next(iter(self.columns.values()))))

    def __getitem__(self, label: Hashable) -> Column:
        return self.columns[label] if label in self.columns else self.index[label]

    def find(self, name: Hashable) -> Hashable | None:
        """The label of a column, whose name may be in another letter case."""
        name = plain_name(name)
        return self._by_name.get(name, self._by_folded_name.get(name.casefold()))

    def label(self, name: Hashable, keyword: str) -> Hashable:
        """The same, for a column that a keyword argument names."""
        if self.is_array and not isinstance(name, str):
            raise ValueError(f"{keyword} takes an array's columns as 'x0', 'x1' and so on")
        if (label := self.find(name)) is None:
            raise ValueError(f"{keyword} names {name!r}, but x has only {excerpt(self.columns)}")
        return label


@dataclass(frozen=True)
class Schema:
    """The columns of the table that a model was trained on, as its `config.json` has them."""

    inputs: list[str]
    target: str
    classes: list[str]
    has_header: bool
    #: The number of that table's columns, and the places among them of the inputs and the target.
    width: int
    places: list[int]
    target_place: int

    @classmethod
    def of(cls, run: str | os.PathLike[str]) -> Self | None:
        """None for any other kind of model. If the file is damaged, the command will say so."""
        try:
            stored = json.loads(Path(run, "config.json").read_bytes())["model"]["schema"]
            inputs, at = stored["inputs"], stored["target_place"]
            return cls(
                inputs,
                stored["target"],
                stored["classes"],
                stored["has_header"],
                len(inputs) + 1 + len(stored.get("left_out", [])),
                stored.get("places") or [it for it in range(len(inputs) + 1) if it != at],
                at,
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def frame(self, data: Any) -> Frame:
        """A Series is one row, unless the model takes one column and its index has no such name."""
        if is_series(data):
            names = [it.casefold() for it in data.index if isinstance(it, str)]
            if len(self.inputs) > 1 or self.inputs[0].casefold() in names:
                return Frame.of([data])
        return Frame.of(data)

    def match(self, frame: Frame, with_target: bool) -> list[Hashable]:
        """The labels of the inputs, and then that of the target if it is wanted too."""
        names, given = [*self.inputs, self.target][: len(self.inputs) + with_target], frame.columns
        found = [frame.find(name) if self.has_header else None for name in names]
        # `T` is no other spelling of `t` if the model's table had both.
        others = {*self.inputs, self.target}
        found = [
            None if plain_name(it) in others and plain_name(it) != name else it
            for name, it in zip(names, found, strict=True)
        ]
        if not frame.is_array and None not in found:
            return found
        if list(given) != list(range(len(given))):
            had_names = self.has_header and self.inputs != [f"x{it}" for it in self.places]
            if had_names or any(it is not None for it in found[: len(self.inputs)]):
                lacking = [name for name, it in zip(names, found, strict=True) if it is None]
                raise ValueError(
                    f"the model takes {excerpt(lacking)}, and the columns are {excerpt(given)}"
                )
            warnings.warn("the model's columns had no names, so these go by order", stacklevel=2)
        labels = list(given)
        if with_target and len(labels) == self.width:
            return [labels[place] for place in [*self.places, self.target_place]]
        if not with_target and len(labels) == self.width - 1:
            inputs = [labels[place - (place > self.target_place)] for place in self.places]
            # With one column left out, as many remain if it is that one which the rows lack.
            if len(labels) == len(inputs) + 1:
                [spare] = set(labels) - set(inputs)
                if frame[spare].dtype.kind == "f" and (frame[spare] % 1).any():
                    raise ValueError(
                        f"x has {len(labels)} columns that go by order, and could lack either the "
                        f"target or the one that was left out; give only {excerpt(names)}"
                    )
            return inputs
        if not with_target and len(labels) == len(names):
            return labels
        raise ValueError(f"x has {len(labels)} columns, and the model takes {excerpt(names)}")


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


def excerpt(labels: Iterable[Hashable]) -> str:
    shown = [repr(label) for label in labels]
    return ", ".join(shown[:8]) + (f" and {len(shown) - 8} more" if len(shown) > 8 else "")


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
