"""The `shardwise` command."""

import signal
import sys

from . import _native
from ._commands import PROGRAM


def main() -> int:
    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(PROGRAM, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
