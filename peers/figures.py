#!/usr/bin/env python3
"""Measures the figures of docs/performance.md, and prints them as that page's tables.

    eval "$(peers/setup --figures)"
    peers/figures.py                   everything, which takes hours
    peers/figures.py memory othello    some sections
    peers/figures.py --quick           only shows that each measurement runs

Run it from the project's root. It builds the binary, unless $SHARDWISE names one. What this machine
cannot measure is left out, with the reason. The output of the other scripts goes to standard error.
"""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from sections.tools import SECTIONS, Missing, cargo, hardware, options

for module in "steps pytorch_models learning inputs workers agreement othello".split():
    import_module(f"sections.{module}")


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    p.add_argument(
        "--quick", action="store_true", help="one small case of each, whose figures mean nothing"
    )
    p.add_argument("--text", type=Path, help="for `text`, in place of the King James Bible")
    p.add_argument("--data", type=Path, help="a folder with the public files that no package holds")
    p.parse_args(namespace=options)
    if unknown := set(options.sections) - set(SECTIONS):
        p.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if "SHARDWISE" not in os.environ:
        cargo("build --release")

    print("{cpu}, {threads} threads, {isa}\n".format(**hardware()))
    failed = []
    for name in options.sections or SECTIONS:
        print(f"## {name}\n")
        for show in SECTIONS[name]:
            try:
                with tempfile.TemporaryDirectory() as options.folder:
                    show()
            except Missing as reason:
                print(f"Left out: {reason}.")
            except (SystemExit, Exception) as failure:  # It must not cost the hours that follow.
                print(f"\nFailed: {failure!r}")
                failed.append(name)
            print(flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
