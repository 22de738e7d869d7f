"""Why a trace or an import stops."""

from .._native import Error


class UnsupportedError(Error):
    """A model does something that shardwise cannot import. The message names it and its line."""

    __module__ = "shardwise.torch"


class Refusal(Exception):
    """The cause of an `UnsupportedError`, from code that does not know the op or the line."""


class Stale(Exception):
    """At these sizes the traced function would take another path."""


def unsupported(what: str, line: str, cause: object) -> UnsupportedError:
    return UnsupportedError(f"cannot import {what}{' at ' + line if line else ''}: {cause}")
