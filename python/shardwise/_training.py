"""Training, as the command does it."""

import os
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

from . import _commands
from ._arrays import Data, as_path
from ._model import Model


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
    on_step: Callable[[Step], object] | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    verbose: bool = True,
    **options: object,
) -> Run:
    """Trains `model` on `dataset`: by default `convnet`, on a built-in sample of Fashion-MNIST.

    `dataset` is a path; or `(x, y)` of images or of rows; or `(x, y, x_val, y_val)` of images; or
    an array of tokens. `options` are the flags of `shardwise train`, as in `batch_size=32`,
    `workers=2`, `nesterov=True` or `resume=run`.

    Ctrl-C, or an exception in a callback, saves a checkpoint and is then raised.
    """
    with as_path(dataset) as path:
        options |= {"model": model, "dataset": path}
        listeners = {"step": on_step, "epoch": on_epoch}
        return Run(_commands.run("train", options, listeners=listeners, verbose=verbose))
