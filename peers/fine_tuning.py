#!/usr/bin/env python3
"""Holds the fine-tuning of each family to its own library in float64: transformers, PEFT or timm.

A case saves a small checkpoint with random weights. Both sides take three steps of SGD from it, and
the library opens the run. The error is the distance between the two results, as a share of how far
the steps have moved. It may be a floor plus a multiple of the library's own error in float32.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import peft
import timm
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from sklearn.utils import compute_class_weight
from torch import Tensor, nn

BINARY = Path(os.environ.get("SHARDWISE", "target/release/shardwise")).resolve()
STEPS, BATCH, RATE = 3, 5, 0.01
FLOOR, MULTIPLE = 2e-4, 10
CLASSES = ["0", "1", "2"]
LABELS = [0, 1, 2, 0, 0, 1, 0, 0, 2, 0, 1, 0, 0, 0, 1]
WORDS = ["The", "cat", "sat", "on", "caf\u00e9s,", "2024", "isn't", "\u732b", "mats."]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
TEMPLATE = (
    "{{ bos_token }}{% for it in messages %}<turn>{{ it.role }}: {% if it.role == 'assistant' %}"
    "{% generation %}{{ it.content | trim }}</turn>{% endgeneration %}"
    "{% else %}{{ it.content }}</turn>{% endif %} {% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
WAYS = {"one": "", "auto": "--workers 3 --strategy auto", "split": "--workers 3 --strategy"}


@dataclass
class Case:
    """A checkpoint in `base` and its data, both in the working directory."""

    flags: str
    open: Callable[[str], Any]
    #: The loss of a step, where the tokenizer is that of the given folder.
    loss: Callable[[Any, int, str], Tensor]
    #: A strategy's layers, with which workers hold parts of the weights.
    split: str


def words(most: int) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(1, most)))


@torch.no_grad()
def scrambled(model: Any) -> Any:
    """Biases and norms would otherwise start at 0 and 1, and hide mistakes."""
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    return model


def class_loss(logits: Tensor, step: int) -> Tensor:
    weights = compute_class_weight("balanced", classes=np.arange(3), y=LABELS)
    labels = torch.tensor(LABELS[step * BATCH :][:BATCH])
    return F.cross_entropy(logits, labels, torch.tensor(weights).to(logits), label_smoothing=0.1)


CLASS_FLAGS = f"-b {BATCH} --class-weights balanced --label-smoothing 0.1"


def chat(model_type: str, dtype: torch.dtype = torch.bfloat16, **keys: Any) -> Case:
    """Each step is of all conversations, so it does not matter how they are packed."""
    roles = ["system", "user", "assistant", "user", "assistant"]
    chats = [
        [{"role": role, "content": words(6)} for role in roles[first:last]]
        for first, last in [(0, 5), (1, 3), (1, 5), (0, 3), (1, 3), (1, 3), (1, 5)]
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": it}) + "\n" for it in chats))
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<|endoftext|>", "<turn>", "</turn>"]
    bpe.train_from_iterator(WORDS * 2, 280, special_tokens=special, show_progress=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=special[0], pad_token=special[0], chat_template=TEMPLATE
    ).save_pretrained("base")
    keys |= {"vocab_size": 280, "max_position_embeddings": 160, "bos_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, eos_token_id=0, **SIZES, **keys)
    model = scrambled(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained("base")

    def loss(model: Any, _: int, folder: str) -> Tensor:
        batch: Any = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
            chats, padding=True, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = batch.input_ids.where(batch.pop("assistant_masks").bool(), -100)
        logits = model(batch.input_ids, batch.attention_mask).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    split = '"*.*_proj" = { split = { c = 2 } }\n"lm_head" = { split = { c = 3 } }'
    opener = transformers.AutoModelForCausalLM.from_pretrained
    return Case("-d chats.jsonl -b 100 --accumulate 2", opener, keyworded(loss), split)


def keyworded(loss: Callable[[Any, int, str], Tensor]) -> Callable[[Any, int, str], Tensor]:
    """The families' `forward`s take their arguments in different orders."""

    def call(model: Any, step: int, folder: str) -> Tensor:
        return loss(lambda ids, mask: model(input_ids=ids, attention_mask=mask), step, folder)

    return call


def sentences(model_type: str, **keys: Any) -> Case:
    texts = [words(12) for _ in LABELS]
    Path("texts.tsv").write_text("".join(map("{}\t{}\n".format, texts, LABELS)))
    Path("base").mkdir()
    if model_type == "roberta":
        trained: Any = tokenizers.ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        trained.train_from_iterator(texts, 280, special_tokens=special, show_progress=False)
    else:
        trained = tokenizers.BertWordPieceTokenizer()
        trained.train_from_iterator(texts[:3], 50, show_progress=False)
    trained.save_model("base")
    keys |= {"vocab_size": 280, "max_position_embeddings": 80, "id2label": dict(enumerate(CLASSES))}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **keys)
    auto = transformers.AutoModelForSequenceClassification
    scrambled(auto.from_config(config)).save_pretrained("base")

    def loss(model: Any, step: int, folder: str) -> Tensor:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts[step * BATCH :][:BATCH], padding=True, return_tensors="pt")
        return class_loss(model(batch.input_ids, batch.attention_mask).logits, step)

    split = '"*.layer.0.*" = { split = { c = 2 } }'
    return Case(f"-d texts.tsv {CLASS_FLAGS}", auto.from_pretrained, keyworded(loss), split)


def images(name: str, **arguments: Any) -> Case:
    pixels = np.random.randint(256, size=(len(LABELS), 67, 70, 3), dtype=np.uint8)
    np.savez("images.npz", x_train=pixels, y_train=np.array(LABELS))
    model: Any = timm.create_model(name, num_classes=len(CLASSES), **arguments)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) if parameter.ndim == 1 else 0
    model.pretrained_cfg |= {"input_size": (3, 67, 70), "crop_pct": 1.0}
    timm.models.save_for_hf(model, "base", model_args=arguments, safe_serialization=True)

    def loss(model: Any, step: int, folder: str) -> Tensor:
        steps = json.loads(Path(folder, "config.json").read_text())["pretrained_cfg"]
        batch = (pixels[step * BATCH :][:BATCH] / 255 - steps["mean"]) / steps["std"]
        inputs = torch.from_numpy(batch).permute(0, 3, 1, 2).to(next(model.parameters()))
        return class_loss(model(inputs), step)

    def opener(folder: str) -> Any:
        return timm.create_model(f"local-dir:{folder}", pretrained=True).train()

    split = '"*s.1.*" = { split = { c = 2 } }\n"*fc*" = { split = { c = 3 } }'
    split = split if "res" not in name else '"layer2.*" = { split = { c = 2 } }'
    return Case(f"-d images.npz --augment none {CLASS_FLAGS}", opener, loss, split)


CASES: dict[str, Callable[[], Case]] = {
    "llama": lambda: chat("llama", tie_word_embeddings=True, **LLAMA),
    "mistral": lambda: chat("mistral", torch.float16, sliding_window=5, **LLAMA),
    "qwen2": lambda: chat("qwen2", **LLAMA),
    "qwen3": lambda: chat("qwen3", **LLAMA),
    "gpt2": lambda: chat("gpt2", torch.float32),
    "opt": lambda: chat("opt", ffn_dim=24, word_embed_proj_dim=16, pad_token_id=None),
    "bert": lambda: sentences("bert", intermediate_size=24),
    "distilbert": lambda: sentences("distilbert", hidden_dim=24),
    "roberta": lambda: sentences("roberta", intermediate_size=24),
    "resnet": lambda: images("resnet18d"),
    "resnext": lambda: images("resnext50_32x4d"),
    "mobilenet": lambda: images("mobilenetv3_small_075"),
    "efficientnet": lambda: images("tf_efficientnet_b0"),
    "convnext": lambda: images("convnext_atto"),
    "vit": lambda: images("vit_tiny_patch16_224", img_size=(67, 70)),
}
WITHOUT_LINEAR_LAYERS = {"resnet", "resnext", "mobilenet", "efficientnet", "convnext"}


def train(case: Case, run: str, flags: str) -> None:
    line = (
        f"train -m base -o {run} {case.flags} --steps {STEPS} --val-fraction 0 --no-shuffle "
        f"--dropout 0 --optimizer sgd --momentum 0 --wd 0 --clip 0 --schedule constant {flags}"
    )
    done = subprocess.run([BINARY, *line.split(), "--threads", "1"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"shardwise {line}\n{done.stderr}")


def flat(model: nn.Module) -> Tensor:
    tensors = [it for it in model.state_dict().values() if it.is_floating_point()]
    return torch.cat([it.flatten().double() for it in tensors])


def stepped(case: Case, dtype: torch.dtype, has_lora: bool) -> Any:
    model = case.open("base").to(dtype)
    if has_lora:
        # The steps start from the same adapter.
        model = peft.PeftModel.from_pretrained(model, "start/adapter", is_trainable=True).to(dtype)
    optimizer = torch.optim.SGD([it for it in model.parameters() if it.requires_grad], RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        case.loss(model, step, "base").backward()
        optimizer.step()
    return model.merge_and_unload() if has_lora else model


def compare(name: str, case: Case, has_lora: bool, ways: list[str]) -> bool:
    lora = "--lora 3" if has_lora else ""
    if has_lora:
        train(case, "start", f"{lora} --lr 0")
    start, reference = flat(case.open("base")), stepped(case, torch.float64, has_lora)
    end, passes = flat(reference), True

    def error(model: Any) -> float:
        return float((flat(model) - end).norm() / (end - start).norm())

    allowed = FLOOR + MULTIPLE * error(stepped(case, torch.float32, has_lora))
    Path("split.toml").write_text(f"version = 1\n[layers]\n{case.split}\n")
    for way in ways:
        run = f"{way}-lora" if has_lora else way
        train(case, run, f"{lora} --lr {RATE} {WAYS[way]} {'split.toml' * (way == 'split')}")
        opened = [case.open(run).double()]
        if has_lora:
            adapted = peft.PeftModel.from_pretrained(case.open("base").double(), f"{run}/adapter")
            opened.append(adapted.double().merge_and_unload())
        worst = max(map(error, opened))
        # The run's own config, tokenizer and preprocessing must mean the same as the checkpoint's.
        same = case.open("base").double()
        same.load_state_dict(opened[0].state_dict())
        means_the_same = torch.isclose(case.loss(opened[0], 0, run), case.loss(same, 0, "base"))
        is_right = worst <= allowed < 0.5 and bool(means_the_same)
        print(
            f"{name} {run}: {worst:.1e} of {allowed:.1e}{'' if is_right else ' WRONG'}", flush=True
        )
        passes &= is_right
    return passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "all"])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["one", "auto"])
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    results = []
    for name in CASES if "all" in arguments.cases else arguments.cases:
        transformers.set_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            case = CASES[name]()
            for has_lora in [False] if name in WITHOUT_LINEAR_LAYERS else [False, True]:
                results.append(compare(name, case, has_lora, arguments.ways))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
