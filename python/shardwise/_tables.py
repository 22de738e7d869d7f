"""Lends rows to the library, which works out the roles of their columns as it does for a file."""

import re
import unicodedata
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import _native
from ._arrays import as_numbers
from ._columns import Column, Frame, as_column, check_order, has_labels, is_series

# Keeps a text such as "1" apart from the number.
NUMERAL_PREFIX = "text:"
# The classes of stored runs may have this before a number.
INTEGER_PREFIX = "integer:"
LEAST_ROWS_OF_A_COPY = 20


@dataclass
class Tables:
    """The tables of one call, and its keywords that name their columns."""

    #: The columns of the model's own table, unless the model is new.
    schema: dict[str, Any] | None = None
    target: Hashable | None = None
    task: str | None = None
    inputs: list[Hashable] = field(default_factory=list)
    ignore: list[Hashable] = field(default_factory=list)
    #: Whether the model reads one column of texts, and so its target need not be the last.
    of_texts: bool = False
    #: Whether the keywords name the columns of a table in memory, and not those of a file.
    _names_labels: bool = False

    def __post_init__(self) -> None:
        schema = self.schema or {}
        self._own_inputs: list[str] = schema.get("inputs", [])
        self._target_name: str | None = schema.get("target")
        own = [*self._own_inputs, self._target_name or "", *schema.get("left_out", [])]
        self._own_names = {name.casefold() for name in own if name}

    def keywords(self) -> dict[str, object]:
        """`target`, `task`, `inputs` and `ignore`, with the names that their columns got."""
        name = self._name if self._names_labels else str
        return {
            "target": None if self.target is None else name(self.target),
            "task": self.task,
            "inputs": [*map(name, self.inputs)] or None,
            "ignore": [*map(name, self.ignore)] or None,
        }

    def lend(self, x: Any, y: Any = None) -> _native.Data:
        """Without `y`, the target is a column of `x`."""
        check_order(x, y)
        frame, is_new = Frame.of(x), self._target_name is None
        if frame.is_array and not all(isinstance(it, str) for it in self.inputs + self.ignore):
            raise ValueError("inputs and ignore take an array's columns as 'x0', 'x1' and so on")
        self._names_labels = True
        if y is None:
            names, columns = self._named(frame)
            if is_new:
                ignored = {self._name(it).casefold() for it in self.ignore}
                last = next((it for it in names[::-1] if it.casefold() not in ignored), "")
                last = "" if self.of_texts else last
                self._target_name = last if self.target is None else self._name(self.target)
            if (at := _find(self._target_name or "", names)) is not None:
                columns[at] = self._labels(columns[at])
            return _native.Data.table([*map(_cells, columns)], names, None)

        y = _only_column(y) if has_labels(y) else y
        targets = _targets(y, len(frame))
        label = getattr(y, "name", None) if self.target is None else self.target
        if is_new and not frame.is_array:
            self._drop_copy(frame, label, targets)
        names, columns = self._named(frame)
        name = "y" if label is None else self._name(label)
        while name in names:
            name += "_"
        if is_new:
            self._target_name, self.target = name, None
        target = (name, _cells(self._labels(targets)), _is_encoded(y, targets))
        return _native.Data.table(
            [*map(_cells, columns)], None if frame.is_array else names, target
        )

    def lend_inputs(self, x: Any) -> _native.Data | None:
        """Rows to predict, or None if there is none."""
        if is_series(x) and not self.of_texts:
            # It is one row, unless the model takes one column and the index has no such name.
            index = [it.casefold() for it in x.index if isinstance(it, str)]
            x = [x] if len(self._own_inputs) > 1 or self._own_inputs[0].casefold() in index else x
        frame = Frame.of(x)
        names, columns = self._named(frame)
        if len(frame) == 0:
            return None
        return _native.Data.table([*map(_cells, columns)], None if frame.is_array else names, None)

    def _name(self, label: Hashable) -> str:
        """A number would mean a column's place, so column 0 is `x0` unless the model knows it."""
        name = " ".join(unicodedata.normalize("NFC", str(label)).split())
        is_plain = name[:1].isalpha() or name.startswith("_")
        return name if is_plain or name.casefold() in self._own_names else f"x{name}"

    def _named(self, frame: Frame) -> tuple[list[str], list[Column]]:
        """The columns, after those levels of the index that are asked for by name."""
        labels = list(frame.columns)
        is_numbered = labels == list(range(len(labels)))
        names = [f"x{it}" if is_numbered else self._name(it) for it in labels]
        asked = [*self._own_inputs, *self.inputs, self._target_name or self.target]
        wanted = {self._name(it).casefold() for it in asked} - {it.casefold() for it in names}
        levels = [it for it in frame.index if self._name(it).casefold() in wanted]
        columns = [as_column(frame.index[it]) for it in levels] + list(frame.columns.values())
        return [*map(self._name, levels), *names], columns

    def _drop_copy(self, frame: Frame, name: Hashable | None, y: Column) -> None:
        """Drops the column of x that `y` was taken from, and which would give the answer away."""
        ignored = {self._name(it).casefold(): it for it in self.ignore}
        for label, column in [*frame.columns.items()]:
            key = self._name(label).casefold()
            if key in ignored:
                # Its name is left to `y`.
                if label == name:
                    del frame.columns[label]
                    self.ignore.remove(ignored[key])
            # A `y` that went through NumPy has lost its name. Only a short one is equal by chance.
            elif (len(y) >= LEAST_ROWS_OF_A_COPY or label == name) and np.array_equal(
                column, y, equal_nan=y.dtype.kind == column.dtype.kind == "f"
            ):
                del frame.columns[label]
                _warn(f"column {label!r} of x is the target, so it is no input")
        if not frame.columns and not self.inputs:
            raise ValueError("x has no column but the target")
        if isinstance(name, str) and name in frame.columns:
            _warn(f"column {name!r} of x has y's name; drop it if y is made from it")

    def _labels(self, targets: Column) -> Column:
        """The targets as a model names its classes. Most numbers need no name."""
        stored = set(self.schema["classes"] if self.schema else [])
        if self.task == "regress" or self.schema and not stored:
            return targets
        is_text = targets.dtype == object
        # Past 2⁵³, neighbours would become one float.
        is_exact = targets.dtype.kind not in "iu" or np.abs(targets).max(initial=0) < 2**53
        has_prefixes = any(it.startswith((NUMERAL_PREFIX, INTEGER_PREFIX)) for it in stored)
        if not is_text and is_exact and not has_prefixes:
            return targets

        def name(label: object) -> str | None:
            label = label.item() if isinstance(label, np.generic) else label
            if label is None or label != label:
                return None
            if not isinstance(label, str | int | float):
                raise TypeError(f"y must hold numbers or text, not {type(label).__name__}")
            text = str(label if isinstance(label, str) or label % 1 else int(label))
            for known in (NUMERAL_PREFIX + text, INTEGER_PREFIX + text, text):
                if known in stored:
                    return known
            is_word = text.strip() in ("", "?") or any(
                it.isalpha() for it in re.sub("[eE]", "", text)
            )
            return NUMERAL_PREFIX + text if is_text and not is_word else text

        return np.array([*map(name, targets.tolist())], object)


def labels_of(class_names: list[str], of_table: bool) -> list[Any]:
    """The labels that these classes stand for: numbers if all are, and else texts."""
    numbers = [name.removeprefix(INTEGER_PREFIX) for name in class_names]
    if all(re.fullmatch("0|-?[1-9][0-9]*", it) for it in numbers):
        return [int(it) for it in numbers]
    if of_table and all(re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", it) for it in numbers):
        return [float(it) for it in numbers]
    return [name.removeprefix(NUMERAL_PREFIX) for name in class_names]


def _find(name: str, names: list[str]) -> int | None:
    """The place of a name, if need be in another letter case."""
    places = [at for at, it in enumerate(names) if it.casefold() == name.casefold()]
    return names.index(name) if name in names else next(iter(places), None)


def _cells(column: Column) -> Column | tuple[Column, list[str]] | dict[str, Column]:
    if not len(column):
        raise ValueError("x has no rows")
    if column.dtype == object:
        places: dict[str, int] = {}
        codes = (-1 if it is None else places.setdefault(str(it), len(places)) for it in column)
        return np.fromiter(codes, np.int32, len(column)), list(places)
    if column.dtype.kind in "Mm":
        since = column - np.datetime64(0, "s") if column.dtype.kind == "M" else column
        return {"seconds": since / np.timedelta64(1, "s")}
    return as_numbers(column, "a column")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)


def _only_column(y: Any) -> Any:
    columns = Frame.of(y).columns
    if len(columns) > 1:
        raise ValueError(f"y has {len(columns)} columns, and a model predicts one")
    [(label, column)] = columns.items()
    return y[label] if hasattr(y, "iloc") else column


def _targets(y: Any, rows: int) -> Column:
    targets = as_column(y)
    if targets.shape not in [(rows,), (rows, 1)]:
        raise ValueError(f"x has {rows} rows, but y has the shape {list(targets.shape)}")
    return targets if targets.ndim == 1 else as_column(targets[:, 0])


def _is_encoded(y: Any, targets: Column) -> bool:
    """Whether `y` is categorical, or numbers its classes from 0 or 1 as an encoder does."""
    if str(getattr(y, "dtype", "")) == "category":
        return True
    if targets.dtype.kind not in "iu":
        return False
    codes = np.unique(targets).tolist()
    is_run = len(codes) > 1 and codes[0] in (0, 1) and codes[-1] - codes[0] == len(codes) - 1
    return is_run and len(codes) <= max(5, len(targets) // 2)
