from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Self, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "VERSION",
    "CommunicationError",
    "Data",
    "Error",
    "Gpu",
    "Pending",
    "World",
    "check_compression",
    "describe",
    "evaluate",
    "generate",
    "machine",
    "main",
    "predict",
    "random_group",
    "resume",
    "schema_of",
    "train",
]

_Path: TypeAlias = str | PathLike[str]
_Labelled: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
_Cells: TypeAlias = NDArray[Any] | list[str]
_Keywords: TypeAlias = dict[str, object]
_Callbacks: TypeAlias = Mapping[str, Callable[[Any], object]]

VERSION: str

class Error(Exception): ...
class CommunicationError(Error): ...

@final
class Data:
    @staticmethod
    def images(train: _Labelled, validation: _Labelled | None) -> Data: ...
    @staticmethod
    def unlabelled_images(images: NDArray[Any]) -> Data: ...
    @staticmethod
    def tokens(tokens: NDArray[Any]) -> Data: ...
    @staticmethod
    def table(
        columns: Sequence[_Cells],
        names: Sequence[str] | None,
        target: tuple[str, _Cells, bool] | None,
    ) -> Data: ...

@final
class Pending:
    def wait(self) -> None: ...

@final
class World:
    def __new__(cls, place: tuple[int, int, str] | None, limit: int, timeout: float) -> Self: ...
    @property
    def rank(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def transport(self) -> str: ...
    @property
    def bytes_sent(self) -> int: ...
    def start(
        self,
        arrays: Sequence[NDArray[np.float32]],
        compression: str,
        accumulation: NDArray[np.float32] | None,
    ) -> Pending: ...
    def gather(self, part: bytes) -> list[bytes]: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...

@final
class Gpu:
    def __new__(cls, world: World, ordinal: int) -> Self: ...
    @property
    def stream(self) -> int: ...
    def sum(self, address: int, bytes: int) -> None: ...
    def gather(self, address: int, bytes: int) -> None: ...
    def transpose(self, address: int, bytes: int, result: int) -> None: ...
    def wait(self) -> None: ...

def check_compression(text: str) -> None: ...
def machine() -> str | None: ...
def random_group() -> str: ...
def train(
    dataset: _Path | Data | None,
    val_dataset: _Path | Data | None,
    keywords: _Keywords,
    callbacks: _Callbacks,
    verbose: bool,
) -> dict[str, Any]: ...
def resume(
    run: _Path,
    dataset: _Path | Data | None,
    val_dataset: _Path | Data | None,
    keywords: _Keywords,
    callbacks: _Callbacks,
    verbose: bool,
) -> dict[str, Any]: ...
def evaluate(run: _Path, dataset: _Path | Data | None, keywords: _Keywords) -> dict[str, Any]: ...
def predict(
    run: _Path, inputs: Sequence[_Path | Data], keywords: _Keywords
) -> list[dict[str, Any]]: ...
def generate(
    run: _Path, prompt: str, keywords: _Keywords, callbacks: _Callbacks
) -> dict[str, Any]: ...
def describe(run: _Path) -> dict[str, Any]: ...
def schema_of(run: _Path) -> dict[str, Any] | None: ...
def main(program: Sequence[str], arguments: Sequence[str]) -> int: ...
