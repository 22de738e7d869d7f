#!/usr/bin/env python3
"""Trains one model in shardwise and in float64 PyTorch, and compares every tensor.

convnet and gpt2 take two steps. Deeper nets amplify rounding too much for that and take one. A
tensor's allowance grows with the error that PyTorch itself makes at the same precision.
Arguments after `--` go to `shardwise train`, for example:
    parity.py resnet18 -- --workers 3 --strategy auto
"""

import argparse
import copy
import math
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import twins
from safetensors.torch import load_file, save_file

LR, MOMENTUM, BETAS, CLASSES = 2e-3, 0.9, (0.8, 0.95), 5
Batches = list[tuple[torch.Tensor, torch.Tensor]]
State = dict[str, torch.Tensor]


def image_case(a: argparse.Namespace, tmp: Path) -> tuple[torch.nn.Module, Batches, list]:
    side = a.size or {"inception_v3": 139, "convnet": 28}.get(a.model, 96)
    model = twins.image_model(a.model, 3, side, CLASSES)
    for name, value in model.named_parameters():
        if name.endswith("bn3.weight"):  # calm each residual branch, as a trained net's are
            value.data.fill_(0.1)
    count = 2 * a.batch_size - 1 if a.model == "convnet" else a.batch_size  # a short last batch
    x, y = torch.randn(count, 3, side, side), torch.arange(count) % CLASSES
    x_test, y_test = torch.randn(7, 3, side, side), torch.arange(7) % CLASSES
    np.savez(tmp / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    save_file(model.state_dict(), tmp / "init.safetensors")
    flags = ["--model", a.model, "--init", tmp / "init.safetensors", "--dataset", tmp / "data.npz"]
    flags += ["--image-size", side, "--augment", "none"]
    return model, list(zip(x.split(a.batch_size), y.split(a.batch_size), strict=True)), flags


def gpt2_case(a: argparse.Namespace, tmp: Path) -> tuple[torch.nn.Module, Batches, list]:
    length, vocab = a.size or 37, 1003
    model = twins.gpt2(vocab_size=vocab, n_positions=length + 3, n_embd=192, n_head=6, n_layer=3)
    model.save_pretrained(tmp / "init")
    span = a.batch_size * length
    tokens = torch.randint(vocab, (40 * span,))
    twins.write_tokens(tmp / "tokens.bin", tokens)
    windows = [tokens[k * span : (k + 1) * span + 1] for k in range(2)]
    batches = [(w[:-1].view(-1, length), w[1:].view(-1, length)) for w in windows]
    flags = ["--model", tmp / "init", "--dataset", tmp / "tokens.bin", "--seq-len", length]
    return model, batches, flags


def trained(model: torch.nn.Module, batches: Batches, a: argparse.Namespace, mode: str) -> State:
    dtype = torch.float64 if mode == "f64" else torch.float32
    model = copy.deepcopy(model).to(dtype)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": a.wd},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]
    if a.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, LR, momentum=MOMENTUM)
    else:
        optimizer = torch.optim.AdamW(groups, LR, betas=BETAS)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "bf16"):
            out = model(x.to(dtype) if x.is_floating_point() else x)
        twins.loss_of(getattr(out, "logits", out), y).backward()
        if a.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), a.clip)
        optimizer.step()
    return model.state_dict()


def load_result(model: torch.nn.Module, run: Path) -> torch.nn.Module:
    """Opens the run as a PyTorch user would; a missing or extra tensor is an error."""
    if hasattr(model, "from_pretrained"):
        loaded, report = type(model).from_pretrained(run, output_loading_info=True)
        if report["missing_keys"] or report["unexpected_keys"]:
            raise SystemExit(f"transformers cannot load the run: {report}")
    else:
        loaded = copy.deepcopy(model)
        loaded.load_state_dict(load_file(run / "model.safetensors"))
    return loaded


def check_validation(loaded: torch.nn.Module, data: Path, reported: float, precision: str) -> None:
    """The reported loss must be that of the saved weights, in inference mode."""
    x, y = (torch.tensor(np.load(data)[name]) for name in ("x_test", "y_test"))
    loss = twins.loss_of(loaded.eval()(x), y).item()
    if not math.isclose(reported, loss, rel_tol=1e-3 if precision == "f32" else 3e-2):
        raise SystemExit(f"val_loss is {reported}, but the saved weights give {loss}")


def check_placement(summary: dict, words: list[str]) -> None:
    for flag, key in ("--workers", "workers"), ("-np", "workers"), ("--device", "device"):
        if flag in words and str(summary[key]) != words[words.index(flag) + 1]:
            raise SystemExit(f"{flag} was ignored: {key} is {summary[key]}")


def errors(state: State, exact: State, start: State) -> dict[str, float]:
    """Each tensor's distance from the exact result, relative to how far training moved it."""
    return {
        name: float((state[name] - value).norm() / (value - start[name]).norm().clamp(min=1e-12))
        for name, value in exact.items()
        if value.is_floating_point()
    }


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("model", choices=twins.WORKLOADS)
    p.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    p.add_argument("--batch-size", type=int, default=8)
    p.add_argument("--size", type=int, help="image side or sequence length")
    p.add_argument("--optimizer", choices=("sgd", "adamw"), default="sgd", help="adamw: for gpt2")
    p.add_argument("--wd", type=float, default=0)
    p.add_argument("--clip", type=float, default=0)
    p.add_argument("--seed", type=int, default=0)
    p.add_argument("--launcher", default="", help="for example 'mpirun -np 2'")
    a = p.parse_args(sys.argv[1:split])
    torch.manual_seed(a.seed)
    with tempfile.TemporaryDirectory() as folder:
        tmp = Path(folder)
        model, batches, flags = (gpt2_case if a.model == "gpt2" else image_case)(a, tmp)
        sgd = a.optimizer == "sgd"
        flags += ["--momentum", MOMENTUM] if sgd else ["--betas", ",".join(map(str, BETAS))]
        launcher, extra = shlex.split(a.launcher), sys.argv[split + 1 :]
        summary = twins.shardwise(
            "train", *flags, "--out", tmp / "run", "--steps", len(batches), "-b", a.batch_size,
            "--optimizer", a.optimizer, "--lr", LR, "--wd", a.wd, "--clip", a.clip,
            "--schedule", "constant", "--dropout", 0, "--no-shuffle", "--precision", a.precision,
            *extra, launcher=tuple(launcher),
        )  # fmt: skip
        check_placement(summary, launcher + extra)
        result = load_result(model, tmp / "run")
        if a.model != "gpt2":
            check_validation(result, tmp / "data.npz", summary["val_loss"], a.precision)

    start, exact = model.state_dict(), trained(model, batches, a, "f64")
    ours = errors(result.state_dict(), exact, start)
    theirs = errors(trained(model, batches, a, a.precision), exact, start)
    typical, factor = statistics.median(theirs.values()), 5 if a.precision == "f32" else 2
    if factor * typical > 0.4:
        raise SystemExit(f"cannot judge: PyTorch's own error is {typical:.1e}; try another model")
    floor = {"gpt2": 0.002, "convnet": 0.02}.get(a.model, 0.06)  # Winograd flips a few ReLUs
    allowed = {name: floor + factor * max(error, typical) for name, error in theirs.items()}
    wrong = [name for name in ours if not ours[name] <= allowed[name]]
    for name in wrong[:10]:
        print(f"{name}: error {ours[name]:.2g}, allowed {allowed[name]:.2g}")
    print(
        f"{a.model} {a.precision}: {len(wrong)} of {len(ours)} tensors wrong; median error "
        f"{statistics.median(ours.values()):.1e}, PyTorch's own {typical:.1e}"
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
