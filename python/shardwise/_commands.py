"""Calls a command with keyword arguments for its flags."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native

# -P keeps a folder named `shardwise` in the working directory from being taken for the package.
PROGRAM = [sys.executable, "-P", "-m", "shardwise"]

SWITCHES = {"all", "local_batch_norm", "nesterov", "no_shuffle", "probabilities", "profile"}

Listeners = Mapping[str, Callable[[Any], object] | None]


def flags_of(options: Mapping[str, object]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, tuple | list):
            value = ("x" if name == "image_size" else ",").join(map(str, value))
        if name in SWITCHES:
            flags += [flag] if value else []
        elif value is not None:
            flags.append(f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}")
    return flags


def run(
    command: str,
    options: Mapping[str, object],
    paths: Sequence[str | os.PathLike[str]] = (),
    listeners: Listeners | None = None,
    verbose: bool = False,
) -> dict[str, Any]:
    """The command's JSON. `listeners` get its events, by their kinds."""
    heard = {kind: listener for kind, listener in (listeners or {}).items() if listener}
    if not verbose:
        heard["notice"] = lambda text: warnings.warn(text, stacklevel=5)

    def listen(kind: str, content: str) -> None:
        heard[kind](json.loads(content))

    arguments = [command, *flags_of(options), "--", *(os.fspath(path) for path in paths)]
    try:
        result: dict[str, Any] = json.loads(
            _native.run(PROGRAM, arguments, verbose, [*heard], listen)
        )
    except (ValueError, _native.Error) as error:
        if error.__traceback__ and not error.__traceback__.tb_next:
            error.args = (_in_pythons_words(str(error)),)
        raise
    return result


def _in_pythons_words(message: str) -> str:
    message = re.sub(
        r"shardwise train --resume '?([^'\n]*)'?", r"shardwise.train(resume='\1')", message
    )
    flag = r"(?<![\w/-])--([a-z][a-z-]*)(?: <[^>]*>)?"
    return re.sub(flag, lambda found: found[1].replace("-", "_"), message)
