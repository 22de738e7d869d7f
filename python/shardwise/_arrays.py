"""Arrays in a form that the library can read in place."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_array(values: object) -> NDArray[Any]:
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        # NumPy has no such type.
        values = values.float() if values.dtype == torch.bfloat16 else values
    return np.asarray(values)


def as_numbers(values: object, name: str) -> NDArray[Any]:
    """A view of `values`, or a copy if their type or their strides are unusual."""
    array = np.atleast_1d(as_array(values))
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    dtype = array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.dtype(np.float64)
    steps = [step for step, length in zip(array.strides, array.shape, strict=True) if length > 1]
    if dtype == array.dtype and all(step > 0 and step % array.itemsize == 0 for step in steps):
        return array
    return array.astype(dtype, order="C")
