"""Training."""

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NotRequired, TypedDict

from . import _native
from ._data import Data, lend, parts_of
from ._model import Model
from ._tables import Tables

Columns = str | int | Iterable[str | int]


class Step(TypedDict):
    """What is known after a step. `loss` is the epoch's mean so far."""

    step: int
    epoch: int
    loss: float
    samples_per_second: float


class Epoch(TypedDict):
    """What is known after validating, which is a row of `metrics.jsonl`."""

    step: int
    epoch: int
    learning_rate: float
    train_loss: float
    train_accuracy: NotRequired[float]
    val_loss: float
    val_accuracy: NotRequired[float]


class Run(Model):
    """A model that has just been trained. In a notebook it shows its report."""

    def __init__(self, summary: dict[str, Any]) -> None:
        super().__init__(summary["out"])
        #: What `shardwise train --json` prints.
        self.summary: dict[str, Any] = summary


def train(
    model: str | os.PathLike[str] | None = None,
    dataset: Data | None = None,
    *,
    val_dataset: Data | None = None,
    val_fraction: float | None = None,
    eval_every: int | None = None,
    keep: Literal["best", "last"] | None = None,
    patience: int | None = None,
    target: str | int | None = None,
    task: Literal["classify", "regress"] | None = None,
    inputs: Columns | None = None,
    ignore: Columns | None = None,
    resume: str | os.PathLike[str] | None = None,
    on_step: Callable[[Step], object] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    verbose: bool = True,
    **options: object,
) -> Run:
    """Trains `model` on `dataset`: by default `convnet`, on a built-in sample of Fashion-MNIST.

    `dataset` is a path; or `(x, y)` or `(x, y, x_val, y_val)` of images or of rows; or a DataFrame;
    or an array of tokens. `val_dataset` is another such to validate on, and without one
    `val_fraction` of the samples is held out. Validation follows each epoch, and every `eval_every`
    steps. The run stops after `patience` validations with no gain, and holds the weights of the
    best one unless `keep` is "last".

    Of a table, `target` is the column to predict, and `task` what to make of it. `inputs` names the
    input columns, or `ignore` those that are none.

    `options` are the other flags of `shardwise train`, as in `batch_size=32`, `workers=2`,
    `lora=16` or `freeze=["conv1", "layer1"]`. Ctrl-C, or an exception in a callback, saves a
    checkpoint and is then raised. `resume` goes on from it.
    """
    dataset, own_validation = parts_of(dataset)
    if own_validation and val_dataset is not None:
        raise ValueError("give either (x, y, x_val, y_val) or val_dataset")
    parent = resume or (None if model in ("linear", "mlp") else model)
    schema = _native.schema_of(parent) if parent else None
    tables = Tables(schema, target, task, _listed(inputs), _listed(ignore))
    # Of the models that take a table, only those of sentences have no schema.
    tables.of_texts = bool(parent) and schema is None
    data = lend(dataset, tables)
    options |= tables.keywords()
    val_data = lend(own_validation or val_dataset, tables)
    options |= {"model": model, "val_fraction": val_fraction, "eval_every": eval_every}
    options |= {"keep": keep, "patience": patience}
    # Only the command restarts workers.
    options.pop("restarts", None)
    callbacks = {name: it for name, it in [("step", on_step), ("epoch", on_epoch)] if it}
    if resume is not None:
        return Run(_native.resume(resume, data, val_data, options, callbacks, verbose))
    return Run(_native.train(data, val_data, options, callbacks, verbose))


def _listed(columns: Columns | None) -> list[Hashable]:
    if columns is None:
        return []
    if isinstance(columns, str):
        return [*columns.split(",")]
    return list(columns) if isinstance(columns, Iterable) else [columns]
