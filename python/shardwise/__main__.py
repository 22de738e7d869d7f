"""The `shardwise` command."""

import signal
import sys

from . import _native

# How it starts workers. -P keeps a folder named `shardwise` from being taken for the package.
PROGRAM = [sys.executable, "-P", "-m", "shardwise"]


def main() -> int:
    # Python's own handler would wait for the command to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(PROGRAM, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
