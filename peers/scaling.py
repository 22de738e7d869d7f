#!/usr/bin/env python3
"""Runs each job on some data and on ten times as much, and compares CPU time and peak memory.

scaling.py [JOB...]    all jobs, or those that are named
"""

import os
import random
import struct
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

BINARY = Path(os.environ.get("SHARDWISE", "target/release/shardwise")).resolve()
GROWTH = 10
# Timings vary, and larger data fits the caches less well.
MOST_TIME_RATIO = 1.25 * GROWTH
# What allocators and huge pages round up.
SPARE_BYTES = 16e6
CLASSES = 10
SIDE = 28
PHOTO_SIDE = 64


# A child's peak memory is at least its parent's, so all data is written a piece at a time.
def noise(count: int, length: int) -> Iterator[bytes]:
    return (random.randbytes(length) for _ in range(count))


def labels(count: int) -> bytes:
    return bytes(index % CLASSES for index in range(count))


def png(side: int) -> bytes:
    def chunk(content: bytes) -> bytes:
        return (
            struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4, "big")
        )

    header = b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + random.randbytes(3 * side)) * side, 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def write_folder(path: Path, images: int) -> None:
    for index in range(images):
        folder = path / f"class-{index % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.png").write_bytes(png(PHOTO_SIDE))


def write_idx(path: Path, images: int) -> None:
    path.mkdir()
    with (path / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">4I", 0x803, images, SIDE, SIDE))
        file.writelines(noise(images, SIDE * SIDE))
    header = struct.pack(">2I", 0x801, images)
    (path / "train-labels-idx1-ubyte").write_bytes(header + labels(images))


def write_npz(path: Path, images: int) -> None:
    def header(*shape: int) -> bytes:
        text = repr({"descr": "|u1", "fortran_order": False, "shape": shape}).encode() + b"\n"
        return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text

    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("y_train.npy", header(images) + labels(images))
        with archive.open("x_train.npy", "w") as member:
            member.write(header(images, SIDE, SIDE))
            member.writelines(noise(images, SIDE * SIDE))


def write_text(path: Path, length: int) -> None:
    lines = [random.randbytes(20).hex(" ", 3).encode() + b"\r\n" for _ in range(1000)]
    with path.open("wb") as file:
        file.writelines(random.choice(lines) for _ in range(length // len(lines[0])))


def write_texts(path: Path, length: int) -> None:
    """With so little to validate on, reading the text takes most of the time."""
    path.mkdir()
    write_text(path / "train.txt", length)
    write_text(path / "val.txt", 1000)


def write_table(path: Path, rows: int, columns: int) -> None:
    cells = [f"{random.random():.5f}" for _ in range(1000)]
    with path.open("w") as file:
        print(",".join(f"column {place}" for place in range(columns)), file=file)
        for _ in range(rows):
            print(",".join(random.choices(cells, k=columns)), file=file)


@dataclass(frozen=True)
class Job:
    data: str
    write: Callable[[Path, int], None]
    items: int
    # The memory that the job needs for each further item, in bytes.
    need: int
    flags: str
    scores_again: bool = False


# Small models, so that handling the data is a good share of the time.
IMAGES = "--epochs 1 --image-size 8"
TEXT = "--model gpt2-tiny --seq-len 64"
TABLE = "--model linear --epochs 1"
JOBS = {
    # A name for each image, and none of its 12 kB of pixels.
    "folder": Job("photos", write_folder, 6_000, 512, IMAGES),
    # The pixels count once, though the system may drop those of a mapped file.
    "idx": Job("digits", write_idx, 15_000, SIDE * SIDE + 64, IMAGES),
    "npz": Job("digits.npz", write_npz, 15_000, SIDE * SIDE + 64, IMAGES),
    # The text, and beside it the file or the tokens.
    "text-epoch": Job("book.txt", write_text, 25_000, 2, f"{TEXT} --epochs 1"),
    "text-start": Job("books", write_texts, 20_000_000, 2, f"{TEXT} --steps 1"),
    # For each of ten cells its 8 bytes of text, and its number in f64 and in f32.
    "rows": Job("table.csv", lambda path, n: write_table(path, n, 10), 200_000, 200, TABLE),
    # Its twenty cells, and its name, scale and weight in the model, the config and the report.
    "columns": Job(
        "table.csv", lambda path, n: write_table(path, 20, n), 8_000, 2_000, TABLE, True
    ),
}


def measure(folder: Path, command: str) -> tuple[float, int]:
    """The CPU seconds and the peak bytes of one command."""
    log = folder / "log"
    with log.open("w") as file:
        words = [str(BINARY), *command.split(), "--threads", "1"]
        child = subprocess.Popen(words, cwd=folder, stdout=file, stderr=file)
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit(f"`shardwise {command}` failed:\n{log.read_text()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def run(job: Job, items: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job.write(folder / job.data, items)
        commands = [f"train --dataset {job.data} --out run {job.flags}"]
        commands += [f"eval run --dataset {job.data}"] * job.scores_again
        seconds, peaks = zip(*(measure(folder, command) for command in commands), strict=True)
        return sum(seconds), max(peaks)


def scales(name: str, job: Job) -> bool:
    (seconds, peak), (more_seconds, higher) = run(job, job.items), run(job, GROWTH * job.items)
    added = (GROWTH - 1) * job.items
    is_fine = more_seconds <= MOST_TIME_RATIO * seconds
    is_fine &= higher - peak <= job.need * added + SPARE_BYTES
    print(
        f"{name:10} {job.items:>10,}: {seconds:5.2f} to {more_seconds:5.2f} s "
        f"({more_seconds / seconds:4.1f}x), {peak / 1e6:3.0f} to {higher / 1e6:3.0f} MB "
        f"({higher / peak:3.1f}x), {(higher - peak) / added:.1f} of {job.need} bytes an item"
        f"{'' if is_fine else '  GROWS TOO FAST'}",
        flush=True,
    )
    return is_fine


def main() -> None:
    names = sys.argv[1:] or list(JOBS)
    if not JOBS.keys() >= set(names):
        raise SystemExit(f"{__doc__}\nThe jobs are {', '.join(JOBS)}.")
    random.seed(0)
    results = [scales(name, JOBS[name]) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
