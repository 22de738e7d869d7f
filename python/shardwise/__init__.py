"""Trains neural networks, and sums arrays between processes.

`train` and `load` do what the commands do. `Communicator` sums NumPy arrays and PyTorch tensors in
place. `shardwise.torch` trains PyTorch's models.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import _accelerate
from ._communicator import Communicator, IdHolder
from ._errors import DataError
from ._model import Model, load
from ._native import VERSION, CommunicationError, Error
from ._training import Epoch, Run, Step, train

__version__: str = VERSION
NcclIdHolder = IdHolder
_accelerate.register()

__all__ = [
    "CommunicationError",
    "Communicator",
    "DataError",
    "Epoch",
    "Error",
    "IdHolder",
    "Model",
    "NcclIdHolder",
    "Run",
    "Step",
    "load",
    "train",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        # PyTorch is no dependency, and takes seconds to import.
        if name == "torch":
            return import_module(".torch", __name__)
        raise AttributeError(f"module 'shardwise' has no attribute {name!r}")
