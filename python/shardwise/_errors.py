"""The exception that the native module cannot declare."""

from ._native import Error


class DataError(Error, ValueError):
    """A data set cannot be used. The message names the place and the cause."""

    __module__ = "shardwise"
