#!/usr/bin/env python3
"""Holds the models of examples/own_models to transformers and timm in float64.

The example takes three steps, on one worker and on three with the strategy `auto`. PyTorch
repeats them from the same weights. For each tensor, the error is the distance between the two
results, over the distance that PyTorch's has moved.

An error may be 1e-3, or three times that of PyTorch in float32. After one step, that is its error
in the same tensor. In later steps rounding flips some ReLUs, anywhere, so it is that in its worst.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

SAMPLES = 8
STEPS = 3
TOLERANCE = 1e-3

Batch = dict[str, Tensor]
Weights = dict[str, Tensor]
Peer = tuple[nn.Module, Callable[[Batch], Tensor]]


class Run(NamedTuple):
    # Before the first step, and after each.
    weights: list[Weights]
    batches: list[dict[str, list[float]]]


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


def run_example(example: str, name: str, workers: int) -> Run:
    with tempfile.TemporaryDirectory() as place:
        command = [example, name, str(workers), str(STEPS), place]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        weights = [load_file(f"{place}/{step}.safetensors") for step in range(STEPS + 1)]
        return Run(weights, json.loads(Path(place, "batches.json").read_text()))


def train(name: str, run: Run, dtype: torch.dtype) -> list[Weights]:
    """PyTorch's weights after each step."""
    model, loss = PEERS[name]()
    missing, unexpected = model.load_state_dict(run.weights[0], strict=False)
    assert not unexpected and set(missing) <= {"lm_head.weight"}, (missing, unexpected)
    optimizer = torch.optim.SGD(model.to(dtype).train().parameters(), lr=0.02, momentum=0.9)
    weights = []
    for batch in run.batches:
        optimizer.zero_grad()
        loss({key: torch.tensor(it).view(SAMPLES, -1) for key, it in batch.items()}).backward()
        optimizer.step()
        weights.append({key: it.clone() for key, it in model.state_dict().items()})
    return weights


def errors(found: Weights, exact: Weights, before: Weights) -> dict[str, float]:
    moved = {key: (exact[key] - before[key]).double().norm().item() for key in before}
    # A tensor whose gradient cancels, such as the keys' bias, has not moved at all. Nor can one
    # move by less than its own last digit.
    least = 1e-3 * statistics.median(moved.values())

    def error(key: str) -> float:
        scale = max(moved[key], least, 1e-3 * before[key].double().norm().item())
        return float((found[key].double() - exact[key]).norm()) / scale

    return {key: error(key) for key in before}


def agrees(example: str, name: str) -> bool:
    runs = {workers: run_example(example, name, workers) for workers in (1, 3)}
    exact, single = (train(name, runs[1], it) for it in (torch.float64, torch.float32))
    all_agree = True
    for (workers, run), steps in itertools.product(runs.items(), (1, STEPS)):
        ours = errors(run.weights[steps], exact[steps - 1], run.weights[0])
        theirs = errors(single[steps - 1], exact[steps - 1], run.weights[0])
        if steps > 1:
            theirs = dict.fromkeys(theirs, max(theirs.values()))
        allowed = {key: max(TOLERANCE, 3 * it) for key, it in theirs.items()}
        # NaN counts as the worst.
        _, _, worst = max(
            (not it <= allowed[key], it / allowed[key], key) for key, it in ours.items()
        )
        all_agree &= ours[worst] <= allowed[worst]
        median = statistics.median(ours.values())
        print(
            f"{name}, workers {workers}, steps {steps}: median {median:.1e}, "
            f"and {ours[worst]:.1e} of the {allowed[worst]:.1e} allowed in {worst}"
        )
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", help="the built example: target/release/examples/own_models")
    parser.add_argument("models", nargs="*", default=list(PEERS))
    arguments = parser.parse_args()
    results = [agrees(arguments.example, name) for name in arguments.models]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
