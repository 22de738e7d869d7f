#!/usr/bin/env python3
"""Takes one step of other people's models through `compile_step`, and prints a table of those that
agree.

The models are the smallest member of each of timm's families, torchvision's classifiers, and small
transformers. Each takes a step of SGD in shardwise, in PyTorch and in float64 PyTorch. A tensor
agrees if it is about as near to the last as PyTorch's own is. Dropout is off, as its draws would
differ.
"""

import argparse
import copy
import gc
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import shardwise.torch
import timm
import torch
import torchvision
import transformers
from torch.nn import functional as F

CLASSES = 10
# The share of each library's models that must agree.
TARGETS = {"timm": 0.9, "torchvision": 1.0, "transformers": 0.9}
# A larger model takes long and much memory, three times over.
MOST_PARAMETERS = 150e6
# By a panic or a signal. No target allows for that.
CRASHED = "its process crashed"


@dataclass
class Case:
    model: torch.nn.Module
    batch: dict[str, torch.Tensor]
    loss_of: Callable[..., torch.Tensor]


def classify(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    logits = model(x)
    heads = logits if isinstance(logits, tuple) else [logits]
    return sum(F.cross_entropy(it, y) for it in heads if it is not None)


def images(model: torch.nn.Module, sides: list[int]) -> Case:
    """At the first of `sides` that the model takes."""
    for side in sides:
        batch = {"x": torch.randn(4 if side < 128 else 2, 3, side, side)}
        batch["y"] = torch.randint(CLASSES, (len(batch["x"]),))
        try:
            with torch.no_grad():
                classify(copy.deepcopy(model), **batch)
            break
        except (AssertionError, RuntimeError, ValueError):
            continue
    return Case(model, batch, classify)


def from_timm(family: str) -> Case:
    # By these words in its name, a member is likely to be small.
    words = "test atto zepto femto pico nano xxs micro xs tiny ti t0 b0".split()
    words += "050 002 18 _t small _s 26 50".split()
    names = timm.list_models(module=family)
    names.sort(
        key=lambda name: (
            min((at for at, it in enumerate(words) if it in name), default=99),
            len(name),
        )
    )

    def size(name: str) -> int:
        try:
            with torch.device("meta"):
                return sum(
                    it.numel() for it in timm.create_model(name, num_classes=CLASSES).parameters()
                )
        except (NotImplementedError, RuntimeError):
            return int(MOST_PARAMETERS)

    name = min(names[:4], key=size)
    if size(name) > MOST_PARAMETERS:
        raise MemoryError(f"its smallest member, {name}, is too large to try")
    model = timm.create_model(name, num_classes=CLASSES)
    return images(model, [64, model.pretrained_cfg["input_size"][1]])


def from_torchvision(name: str) -> Case:
    # A ViT's name ends with the side of its patches, which must fill the image.
    is_vit = name.startswith("vit")
    side = 64 - 64 % int(name[-2:]) if is_vit else 64
    options = {"image_size": side} if is_vit else {}
    model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    # ViT's head starts as zeros, which would leave all other gradients zero.
    for weight in (it for it in model.parameters() if it.ndim == 2 and not it.any()):
        torch.nn.init.normal_(weight, std=0.02)
    return images(model, [side, 224, 299])


TRANSFORMERS = {
    "AutoModelForMaskedLM": "albert bert deberta-v2 distilbert electra modernbert roberta",
    "AutoModelForCausalLM": "bloom falcon gemma2 gpt2 gpt_neox gptj llama mistral opt phi qwen3",
    "AutoModelForSeq2SeqLM": "bart marian mbart pegasus t5",
}
SMALL = {
    **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(
        ("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"), 2
    ),
    **dict.fromkeys(
        ("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4
    ),
    **dict.fromkeys(
        (
            "intermediate_size",
            "hidden_dim",
            "ffn_dim",
            "encoder_ffn_dim",
            "decoder_ffn_dim",
            "d_ff",
        ),
        96,
    ),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), 300),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 1),
    **{"num_key_value_heads": 2, "head_dim": 16, "d_kv": 16, "rotary_dim": 8, "use_cache": False},
}


def from_transformers(head: str, architecture: str) -> Case:
    usual = transformers.AutoConfig.for_model(architecture)
    known = {*usual.to_dict(), *usual.attribute_map, "decoder_start_token_id", "pad_token_id"}
    settings = {key: value for key, value in SMALL.items() if key in known}
    settings |= {
        key: 0.0
        for key, value in usual.to_dict().items()
        if "drop" in key and isinstance(value, float)
    }
    model = getattr(transformers, head).from_config(
        transformers.AutoConfig.for_model(architecture, **settings)
    )
    tokens, mask = (
        torch.randint(3, 300, (3, 17)),
        torch.arange(17) < torch.tensor([[17], [12], [9]]),
    )
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
    return Case(model, batch, lambda model, **batch: model(**batch).loss)


def cases() -> Iterator[tuple[str, str, Callable[[], Case]]]:
    for family in timm.list_modules():
        yield "timm", family, partial(from_timm, family)
    for name in torchvision.models.list_models(torchvision.models):
        yield "torchvision", name, partial(from_torchvision, name)
    for head, architectures in TRANSFORMERS.items():
        for architecture in architectures.split():
            yield "transformers", architecture, partial(from_transformers, head, architecture)


def without_dropout(model: torch.nn.Module) -> None:
    for module in model.train().modules():
        for name in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout", "attn_drop_p"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)


def change(case: Case, way: str) -> dict[str, torch.Tensor]:
    """What one step does to each tensor."""
    gc.collect()  # the largest models take gigabytes for each copy
    dtype = torch.float64 if way == "exact" else torch.float32
    model = copy.deepcopy(case.model).to(dtype)
    batch = {
        name: it.to(dtype) if it.is_floating_point() else it for name, it in case.batch.items()
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if way == "ours":
        shardwise.torch.compile_step(case.loss_of, model, optimizer)(**batch)
    else:
        case.loss_of(model, **batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    start = case.model.state_dict()
    changes = {
        name: (it.double() - start[name].double()).float()
        for name, it in model.state_dict().items()
        if it.numel()
    }
    # Mapped from a file, they leave the memory to the next way.
    with tempfile.NamedTemporaryFile() as file:
        torch.save(changes, file.name)
        return dict(torch.load(file.name, mmap=True))


def miss(case: Case) -> str:
    """Why the case does not agree, if it does not."""
    without_dropout(case.model)
    ours, own = change(case, "ours"), change(case, "own")
    # Where the two are this near, float64 has nothing to decide.
    if all(error <= 1e-3 for error in errors(ours, own).values()):
        return ""
    exact = change(case, "exact")
    found, allowed = errors(ours, exact), errors(own, exact)
    typical = statistics.median(allowed.values())
    if typical > 0.1:
        return f"cannot be judged: PyTorch's own error is {typical:.1e}"
    # Batch norm amplifies a ReLU that rounding has flipped.
    floor = 0.06 if any("running_mean" in name for name in exact) else 0.01
    wrong = [name for name in found if not found[name] <= floor + 5 * max(allowed[name], typical)]
    return f"{len(wrong)} tensors differ; {wrong[0]} by {found[wrong[0]]:.1e}" if wrong else ""


def errors(found: dict[str, Any], exact: dict[str, Any]) -> dict[str, float]:
    sizes = {name: float(it.square().mean().sqrt()) for name, it in exact.items()}
    least = statistics.median(it for it in sizes.values() if it) / 100
    return {
        name: float((found[name] - it).square().mean().sqrt()) / max(sizes[name], least)
        for name, it in exact.items()
    }


def judge(make: Callable[[], Case], seed: int) -> str:
    torch.manual_seed(seed)
    try:
        return miss(make())
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def judge_apart(make: Callable[[], Case], seed: int) -> str:
    """In a process of its own, which returns all its memory, and may die without the others."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        verdict = pool.submit(judge, make, seed)
        return CRASHED if verdict.exception() else verdict.result()


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("names", nargs="*", help="libraries or models; by default all")
    p.add_argument("--seed", type=int, default=0)
    a = p.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    agreed: dict[str, list[bool]] = {}
    has_crashed = False
    for library, name, make in cases():
        if a.names and not {library, name, f"{library}/{name}"} & set(a.names):
            continue
        cause = judge_apart(make, a.seed)
        has_crashed |= cause == CRASHED
        agreed.setdefault(library, []).append(not cause)
        print(f"{library:13}{name:28}{cause or 'agrees'}", flush=True)
    for library, results in agreed.items():
        print(f"{library}: {sum(results)} of {len(results)} agree")
    is_short = any(statistics.mean(it) < TARGETS[library] for library, it in agreed.items())
    sys.exit(has_crashed or is_short)


if __name__ == "__main__":
    main()
