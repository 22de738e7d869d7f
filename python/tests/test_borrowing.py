"""Arrays are read where they lie: no file is written for them, and no copy is made."""

import contextlib
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shardwise
import torch


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(count=24):
    return np.random.default_rng(0).random((count, 8, 8, 3), np.float32), np.arange(count) % 3


def test_no_temporary_file_is_made_and_workers_are_threads(tmp_path, monkeypatch):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    # Any entry that is made, even for a moment, moves a folder's time.
    os.utime(temporary, (0, 0))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    threads = set()

    def look(_):
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                threads.add((task / "comm").read_text().strip())

    (x, y), options = images(), dict(steps=2, threads=1, workers=2, on_step=look)
    frame = pd.DataFrame(x[:, 0, 0], columns=["a", "b", "c"])
    for dataset, inputs in [((x, y), x), (frame, frame), (np.arange(3000) % 97, None)]:
        run = shardwise.train(dataset=dataset, **options)
        assert run.summary["workers"] == 2
        assert run.evaluate(dataset, all=True, workers=2)["samples"] > 0
        assert inputs is None or len(run.predict(inputs)) == 24
    assert temporary.stat().st_mtime == 0 and "worker 1" in threads


@pytest.mark.parametrize("lend", ["x", "torch.from_numpy(x).permute(0, 3, 1, 2)[:, :, 1:]"])
def test_images_take_no_memory_twice(lend):
    script = f"""
import re, numpy as np, shardwise, torch

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

x, y = np.ones((1000, 128, 128, 3), np.uint8), np.arange(1000) % 2
x[:, 1, :2, 0] = np.arange(1000, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
options = dict(steps=1, batch_size=4, image_size=8, threads=1, val_fraction=0.002)
shardwise.train(dataset=(x[:20], y[:20]), **options)
before = peak()
shardwise.train(dataset=({lend}, y), **options)
assert peak() - before < x.nbytes / 2, (peak() - before, x.nbytes)
"""
    subprocess.check_call([sys.executable, "-c", script])


def test_a_view_is_the_same_data_as_its_copy():
    x, y = images(48)
    wide = np.zeros((48, 8, 9, 4), np.float32)
    wide[:, :, 1:, :3] = x
    records = np.zeros(48, [("flag", "u1"), ("image", "f4", (8, 8, 3))])
    records["image"] = x
    options = dict(steps=3, batch_size=8, threads=1)
    whole = shardwise.train(dataset=(x, y), **options)
    for at, view in enumerate(
        [
            wide[:, :, 1:, :3],
            x.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1),
            x[::-1].copy()[::-1],
            x.astype(">f4"),
            records["image"],
        ]
    ):
        with pytest.raises(ZeroDivisionError):
            shardwise.train(dataset=(x, y), out=f"run-{at}", on_step=lambda _: 1 / 0, **options)
        run = shardwise.train(resume=f"run-{at}", dataset=(view, y.repeat(2)[::2]))
        assert run.summary["val_loss"] == whole.summary["val_loss"]
        assert (run.probabilities(view) == whole.probabilities(x)).all()
    halves = torch.from_numpy(x).bfloat16()
    assert whole.probabilities(halves) == pytest.approx(whole.probabilities(x), abs=0.02)


def test_samples_in_memory_are_recorded_though_the_data_is_not_kept():
    x, y = images(100)
    first = shardwise.train(dataset=(x[:60], y[:60]), steps=1, threads=1)
    with pytest.raises(shardwise.Error, match="add `dataset`"):
        first.evaluate()
    with pytest.warns(UserWarning, match="54 of the 100 images are trained on"):
        assert first.evaluate((x, y))["samples"] == 46
    second = shardwise.train(first, (x, y), steps=1, threads=1, val_fraction=0.9)
    assert second.summary["val_samples"] <= 46


def test_arrays_are_let_go_after_the_call():
    x, y = images()
    shardwise.train(dataset=(x, y), steps=1, threads=1, workers=2).predict(x)
    lent = weakref.ref(x)
    del x
    gc.collect()
    assert lent() is None
