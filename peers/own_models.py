#!/usr/bin/env python3
"""Holds the models of examples/own_models to transformers and timm in float64.

The example takes three steps on one worker, and on three with the strategy `auto`. PyTorch repeats
them from the same weights. For each tensor, the error is the distance between the two results, over
the distance that PyTorch's has moved.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

SAMPLES = 8
STEPS = 3
# An error of f32's rounding, unless PyTorch's own in float32 shows that the steps amplify it more.
TOLERANCE = 1e-3

Batch = dict[str, Tensor]
Weights = dict[str, Tensor]
Peer = tuple[nn.Module, Callable[[Batch], Tensor]]


def llama() -> Peer:
    config = transformers.LlamaConfig(
        vocab_size=211,
        hidden_size=96,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        rms_norm_eps=1e-6,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    return model, lambda batch: F.cross_entropy(model(batch["tokens"]).logits.mT, batch["labels"])


def bert() -> Peer:
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=64,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=23,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    model = transformers.BertForSequenceClassification(config)

    def loss(batch: Batch) -> Tensor:
        logits = model(batch["tokens"], attention_mask=batch["mask"]).logits
        return F.cross_entropy(logits, batch["labels"].flatten())

    return model, loss


def mobilenet() -> Peer:
    model = timm.create_model("mobilenetv3_small_100", num_classes=3)

    def loss(batch: Batch) -> Tensor:
        images = batch["images"].view(SAMPLES, 64, 64, 3).permute(0, 3, 1, 2)
        logits = model(images.to(next(model.parameters()).dtype))
        return F.cross_entropy(logits, batch["labels"].flatten(), label_smoothing=0.1)

    return model, loss


PEERS = {"llama": llama, "bert": bert, "mobilenet": mobilenet}


def train(name: str, folder: Path, dtype: torch.dtype) -> Weights:
    model, loss = PEERS[name]()
    missing, unexpected = model.load_state_dict(load_file(folder / "before.safetensors"), False)
    assert not unexpected and set(missing) <= {"lm_head.weight"}, (missing, unexpected)
    optimizer = torch.optim.SGD(model.to(dtype).train().parameters(), lr=0.02, momentum=0.9)
    for batch in json.loads((folder / "batches.json").read_text()):
        optimizer.zero_grad()
        loss({key: torch.tensor(it).view(SAMPLES, -1) for key, it in batch.items()}).backward()
        optimizer.step()
    return model.state_dict()


def worst_error(found: Weights, exact: Weights, before: Weights) -> tuple[float, str]:
    moved = {key: (exact[key] - before[key]).double().norm().item() for key in before}
    # A tensor whose gradient cancels, such as the keys' bias, has not moved at all. Nor can one
    # move by less than its own last digit.
    least = 1e-3 * sorted(moved.values())[len(moved) // 2]

    def error(key: str) -> float:
        scale = max(moved[key], least, 1e-3 * before[key].double().norm().item())
        return float((found[key].double() - exact[key]).norm()) / scale

    return max((error(key), key) for key in before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", help="the built example: target/release/examples/own_models")
    parser.add_argument("models", nargs="*", default=list(PEERS))
    arguments = parser.parse_args()
    agree = True
    for name in arguments.models:
        for workers in (1, 3):
            with tempfile.TemporaryDirectory() as place:
                folder = Path(place)
                command = [arguments.example, name, str(workers), str(STEPS), place]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                before, ours = (load_file(folder / f"{it}.safetensors") for it in ("before", "after"))
                exact, single = (train(name, folder, it) for it in (torch.float64, torch.float32))
            (error, key), (theirs, _) = (worst_error(it, exact, before) for it in (ours, single))
            allowed = max(TOLERANCE, 3 * theirs)
            agree &= error <= allowed
            print(
                f"{name}, workers {workers}: error {error:.1e} in {key}; "
                f"float32 PyTorch {theirs:.1e}, allowed {allowed:.1e}"
            )
    sys.exit(not agree)


if __name__ == "__main__":
    main()
