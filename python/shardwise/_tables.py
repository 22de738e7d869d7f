"""Writes rows that are held in memory as a table for the commands."""

import re
import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ._columns import (
    Column,
    Frame,
    Schema,
    as_column,
    check_order,
    excerpt,
    has_labels,
    header_name,
    plain_name,
)

# Keeps a text such as "1" apart from the number.
NUMERAL_PREFIX = "text:"
# The classes of stored runs may have this before a number.
INTEGER_PREFIX = "integer:"
GAP = "NaN"
CELLS_AT_ONCE = 1 << 18
LEAST_ROWS_OF_A_COPY = 20


@dataclass
class TableWriter:
    """Writes the tables of one call: as a model has its columns or, without one, as they come."""

    schema: Schema | None = None
    target: Hashable | None = None
    task: str | None = None
    inputs: Sequence[Hashable] | None = None
    ignore: Sequence[Hashable] = ()
    #: For each file, what becomes of the four keywords above.
    flags: dict[str, dict[str, object]] = field(default_factory=dict)
    #: The header of the table that is trained on, once that is written.
    _header: list[str] = field(default_factory=list)

    def write(self, path: Path, x: Any, y: Any = None) -> Path:
        """Without `y`, the target is a column of `x`."""
        check_order(x, y)
        if has_labels(y):
            y = _only_column(y)
        write = self._write_validation if self._header else self._write_new
        write = write if self.schema is None else self._write_known
        self.flags[str(path)] = write(path, Frame.of(x), y)
        return path

    def _write_new(self, path: Path, frame: Frame, y: Any) -> dict[str, object]:
        ignored = {frame.label(name, "ignore") for name in self.ignore}
        labels = [label for label in frame.columns if label not in ignored]
        if y is not None:
            name = getattr(y, "name", None) if self.target is None else self.target
            targets = _targets(y, len(frame))
            own = _own_column(frame, labels, name, targets)
        elif self.target is None and not labels:
            raise ValueError("ignore leaves no column")
        else:
            name = own = labels[-1] if self.target is None else frame.label(self.target, "target")
            targets = frame[own]
        if self.inputs is not None:
            labels = [frame.label(it, "inputs") for it in self.inputs]
            if clash := [label for label in labels if label == own or label in ignored]:
                raise ValueError(f"inputs names {clash[0]!r}, which is the target or is ignored")
        labels = [label for label in labels if label != own]
        if not labels:
            raise ValueError("no column is left to be an input")
        names = [header_name(label) for label in labels]
        target_name = "y" if name is None else header_name(name)
        while target_name in names:
            target_name += "_"
        self._header = [*names, target_name]

        if self.task is None and y is not None and _is_encoded(y, targets):
            self.task = "classify"
        # Text is left to the command, which takes it for an id or refuses it.
        inputs = [_input(frame, label, may_be_text=not frame.is_array) for label in labels]
        columns = [*inputs, _target_cells(targets, self.task, classes=[])]
        _write(path, self._header, columns)
        return {
            "target": None if y is None and self.target is None else target_name,
            "task": self.task,
            "inputs": None if self.inputs is None else names,
            "ignore": None,
        }

    def _write_validation(self, path: Path, frame: Frame, y: Any) -> dict[str, object]:
        *names, target = self._header
        found = {name: frame.find(name) for name in names}
        if frame.is_array and len(frame.columns) == len(names):
            found = dict(zip(names, frame.columns, strict=True))
        # Only the command knows which are ids, so it is left to say if an input is missing.
        labels = {name: label for name, label in found.items() if label is not None}
        if not labels:
            raise ValueError(f"the rows to validate on have none of the columns {excerpt(names)}")
        targets = frame[frame.label(target, "target")] if y is None else _targets(y, len(frame))
        inputs = [_input(frame, it, may_be_text=not frame.is_array) for it in labels.values()]
        _write(path, [*labels, target], [*inputs, _target_cells(targets, self.task, classes=[])])
        return {}

    def _write_known(self, path: Path, frame: Frame, y: Any) -> dict[str, object]:
        schema = self.schema
        assert schema is not None
        labels = schema.match(frame, with_target=y is None)
        targets = frame[labels.pop()] if y is None else _targets(y, len(frame))
        # With no header, the columns are where the model's table had them.
        columns = [np.zeros(len(frame))] * schema.width
        for place, label in zip(schema.places, labels, strict=True):
            columns[place] = _input(frame, label)
        task = "classify" if schema.classes else "regress"
        columns[schema.target_place] = _target_cells(targets, task, schema.classes)
        _write(path, None, columns)

        def spelled(label: Hashable) -> str:
            is_own = plain_name(label) in [*schema.inputs, schema.target]
            return plain_name(label) if is_own else header_name(label)

        return {
            "target": None if self.target is None else spelled(self.target),
            "inputs": self.inputs and [spelled(label) for label in self.inputs],
            "ignore": [spelled(label) for label in self.ignore] or None,
        }


def write_inputs(path: Path, schema: Schema, x: Any) -> Path | None:
    """None if there is no row."""
    frame = schema.frame(x)
    _write(path, None, [_input(frame, it) for it in schema.match(frame, with_target=False)])
    return path if len(frame) else None


def labels_of(class_names: list[str], of_table: bool) -> list[Any]:
    """The labels that these classes stand for: numbers if all are, and else texts."""
    numbers = [name.removeprefix(INTEGER_PREFIX) for name in class_names]
    if all(re.fullmatch("0|-?[1-9][0-9]*", it) for it in numbers):
        return [int(it) for it in numbers]
    if of_table and all(re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", it) for it in numbers):
        return [float(it) for it in numbers]
    return [name.removeprefix(NUMERAL_PREFIX) for name in class_names]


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


def _own_column(
    frame: Frame, labels: list[Hashable], name: Hashable | None, y: Column
) -> Hashable | None:
    """The column of x that `y` was taken from, and which would give the answer away."""
    if frame.is_array:
        return None
    # A `y` that went through NumPy has lost its name. Only a short one is equal by chance.
    for label in labels if len(y) >= LEAST_ROWS_OF_A_COPY else [it for it in labels if it == name]:
        column = frame[label]
        if np.array_equal(column, y, equal_nan=y.dtype.kind == column.dtype.kind == "f"):
            warnings.warn(f"column {label!r} of x is the target, so it is no input", stacklevel=2)
            return label
    if isinstance(name, str) and name in labels:
        warnings.warn(
            f"column {name!r} of x has y's name; drop it if y is made from it", stacklevel=2
        )
    return None


def _is_encoded(y: Any, targets: Column) -> bool:
    """Whether `y` is categorical, or numbers its classes from 0 or 1 as an encoder does."""
    if str(getattr(y, "dtype", "")) == "category":
        return True
    if targets.dtype.kind not in "iu":
        return False
    codes = np.unique(targets).tolist()
    is_run = len(codes) > 1 and codes[0] in (0, 1) and codes[-1] - codes[0] == len(codes) - 1
    return is_run and len(codes) <= max(5, len(targets) // 2)


def _input(frame: Frame, label: Hashable, may_be_text: bool = False) -> Column:
    column = frame[label]
    try:
        column = column.astype(np.float64) if column.dtype == object else column
    except (TypeError, ValueError) as cause:
        if not may_be_text:
            raise TypeError(f"column {label!r} of x must hold numbers: {cause}") from None
        # A line that starts with # would be a comment.
        return np.array([_quoted(plain_name(it).lstrip("#")) for it in column], object)
    if not np.isfinite(column).all():
        row = np.flatnonzero(~np.isfinite(column))[0]
        raise ValueError(f"x[{row}, {label!r}] is {column[row]}; fill it in or drop its row")
    return column


def _target_cells(targets: Column, task: str | None, classes: list[str]) -> Column:
    if targets.dtype.kind == "f":
        known = targets[~np.isnan(targets)]
        may_be_classes = task == "classify" or (task is None and (known == known.round()).all())
        if (faults := np.isinf(targets) | np.isnan(targets) & (not may_be_classes)).any():
            row = np.flatnonzero(faults)[0]
            raise ValueError(f"y[{row}] is {targets[row]}; fill it in or drop its row")
    if targets.dtype != object and task == "regress":
        return targets
    stored = set(classes)

    def cell(label: object) -> str:
        if label is None or label != label:
            return GAP
        if not isinstance(label, str | int | float):
            raise TypeError(f"y must hold numbers or text, not {type(label).__name__}")
        is_whole = not isinstance(label, str) and label == int(label)
        text = str(int(label)) if is_whole else str(label)
        for name in (NUMERAL_PREFIX + text, INTEGER_PREFIX + text, text):
            if name in stored:
                return _quoted(name)
        if targets.dtype != object:
            return text if is_whole else f"{label:.17e}"
        is_word = text.strip() in ("", "?") or any(it.isalpha() and it not in "eE" for it in text)
        return _quoted(text if is_word or task == "regress" else NUMERAL_PREFIX + text)

    labels = [it.item() if isinstance(it, np.generic) else it for it in targets.tolist()]
    return np.array([cell(label) for label in labels], object)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _write(path: Path, header: list[str] | None, columns: list[Column]) -> None:
    """Columns of objects hold cells that are ready."""

    def cells(part: Column) -> Iterable[str]:
        # With an exponent, no number can be read as having a thousands separator.
        return part if part.dtype == object else [f"{it:.17e}" for it in part.tolist()]

    with path.open("w", newline="", encoding="utf-8") as file:
        if header:
            file.write("\t".join(map(_quoted, header)) + "\n")
        step = max(1, CELLS_AT_ONCE // len(columns))
        for first in range(0, len(columns[0]), step):
            rows = zip(*(cells(column[first : first + step]) for column in columns), strict=True)
            file.writelines("\t".join(row) + "\n" for row in rows)
