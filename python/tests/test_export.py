"""Runs as ONNX files."""

import json

import numpy as np
import onnxruntime
import pytest
import shardwise


def test_a_run_is_exported_and_gives_its_own_probabilities(tmp_path):
    labels = np.arange(30) % 3
    pixels = np.random.default_rng(0).integers(0, 128, (30, 8, 8, 3), np.uint8)
    pixels[np.arange(30), :, :, labels] += 127
    run = shardwise.train(dataset=(pixels, labels), steps=20, out=tmp_path / "run", threads=1)

    summary = run.export(tmp_path / "model.onnx")
    assert summary["inputs"] == [
        {"name": "images", "dtype": "float32", "shape": ["batch", 3, 8, 8]}
    ]
    session = onnxruntime.InferenceSession(summary["out"])
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    images = ((pixels / 255 - steps["mean"]) / steps["std"]).astype(np.float32)
    odds = np.exp(session.run(None, {"images": images.transpose(0, 3, 1, 2)})[0])
    found = odds / odds.sum(1, keepdims=True)
    np.testing.assert_allclose(found, run.probabilities(pixels), atol=1e-4)

    with pytest.raises(ValueError, match=r"end it in \.onnx"):
        run.export(tmp_path / "model.pt")
