"""Lets transformers' `Trainer` take `torch_compile_backend="shardwise"`.

It passes the name to Accelerate, which refuses any that is not in its enum `DynamoBackend`. This
adds one, at once or when Accelerate is imported. Importing that here would cost every user seconds.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HOME = "accelerate.utils.dataclasses"
_NAME = "SHARDWISE"


def register() -> None:
    if _HOME in sys.modules:
        _add_backend(sys.modules[_HOME])
    else:
        sys.meta_path.insert(0, _Finder())


def _add_backend(module: ModuleType) -> None:
    backends: Any = getattr(module, "DynamoBackend", None)
    if backends is not None and _NAME not in backends.__members__:
        member = str.__new__(backends, _NAME)
        member._name_ = member._value_ = _NAME
        backends._member_map_[_NAME] = backends._value2member_map_[_NAME] = member


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _HOME else None
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _add_backend(module)

            loader.exec_module = exec_module
        return spec
