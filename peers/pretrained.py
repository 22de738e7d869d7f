#!/usr/bin/env python3
"""Runs pretrained models in shardwise and in the libraries that they come from.

pretrained.py timm/resnet18.a1_in1k     classifies the samples of scikit-image
pretrained.py openai-community/gpt2     continues five prompts greedily, and scores a text
pretrained.py MODEL_OR_RUN chats.jsonl  replies to five messages greedily, and scores the replies
pretrained.py MODEL_OR_RUN texts.tsv    classifies lines of a text, a tab and its class's number
"""

import json
import sys
import tempfile
from pathlib import Path

import skimage
import timm
import torch
import transformers
import twins
from PIL import Image, ImageOps

PROMPTS = ["Once upon a time", "The capital of France is", "def main():", "1, 2, 3,", "Él dijo que"]
MESSAGES = [
    "Where is my parcel?",
    "Explain how rainbows form.",
    "Write a Python function that reverses a list.",
    "Tell me a story about a lighthouse.",
    "Plan a weekend in Kraków for two.",
]
TOKENS, WINDOW = 50, 64
TEXT = Path(__file__).parent.parent / "LICENSE-APACHE"


def as_seen(file: str) -> Image.Image:
    """Upright and on white, as a viewer shows it."""
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def classifier(name: str) -> str:
    files = sorted(it for it in Path(skimage.data_dir).iterdir() if it.suffix in (".png", ".jpg"))
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    predictions = twins.shardwise("predict", name, *files, "--probabilities")["predictions"]
    ours = torch.tensor([it["probabilities"] for it in predictions])
    theirs = model(torch.stack([prepare(as_seen(it["file"])) for it in predictions])).softmax(1)
    same, distance = (ours.argmax(1) == theirs.argmax(1)).sum(), (ours - theirs).abs().max()
    return (
        f"timm's class for {same} of {len(files)} images, and probabilities within {distance:.2g}"
    )


def language_model(name: str) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    same = 0
    for prompt in PROMPTS:
        given = tokenizer(prompt, return_tensors="pt")
        made = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)[0]
        theirs = tokenizer.decode(made[given.input_ids.numel() :], skip_special_tokens=True)
        ours = twins.shardwise("generate", name, "--prompt", prompt, "-n", TOKENS, "-t", 0)
        same += ours["text"] == theirs

    tokens = torch.tensor(tokenizer(TEXT.read_text()).input_ids[: 8 * WINDOW + 1])
    loss = twins.loss_of(model(tokens[:-1].view(-1, WINDOW)).logits, tokens[1:]).item()
    with tempfile.TemporaryDirectory() as folder:
        for part in "train", "val":
            twins.write_tokens(Path(folder, f"{part}.bin"), tokens)
        distance = abs(
            twins.shardwise("eval", name, "-d", folder, "--seq-len", WINDOW)["loss"] - loss
        )
    text = f"transformers' {TOKENS} greedy tokens on {same} of {len(PROMPTS)} prompts"
    return f"{text}, and its loss within {distance:.0e}"


def chat_model(name: str, data: Path) -> str:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    same = tokens = 0
    for message in MESSAGES:
        turns = [{"role": "user", "content": message}]
        given = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        made = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)[0]
        theirs = tokenizer.decode(made[given.input_ids.numel() :], skip_special_tokens=True)
        flags = "--chat", "--prompt", message, "-n", TOKENS, "-t", 0
        ours = twins.shardwise("generate", name, *flags)
        same, tokens = same + (ours["text"] == theirs), tokens + ours["tokens"]

    chats = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    loss = twins.loss_of_replies(model, [twins.tokenised_chat(tokenizer, it) for it in chats])
    ours = twins.shardwise("eval", name, "-d", data, "--all")
    text = f"transformers' greedy reply to {same} of {len(MESSAGES)} messages ({tokens} tokens)"
    return f"{text}, and a loss of {ours['loss']:.5f} where it has {loss:.5f}"


def encoder(name: str, data: Path) -> str:
    texts, labels = twins.labelled_texts(data)
    pipeline = transformers.pipeline("text-classification", name, batch_size=32)
    theirs = pipeline(texts)
    right = sum(
        pipeline.model.config.label2id[it["label"]] == y
        for it, y in zip(theirs, labels, strict=True)
    )
    ours = twins.shardwise("eval", name, "-d", data, "--all")
    predictions = twins.shardwise("predict", name, data)["predictions"]
    same = sum(a["label"] == b["label"] for a, b in zip(predictions, theirs, strict=True))
    text = f"{ours['accuracy'] * ours['samples']:.0f} of {ours['samples']} right"
    return f"{text}, where transformers has {right}, and its class for {same}"


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    with torch.no_grad():
        if len(sys.argv) == 3:
            compare = chat_model if sys.argv[2].endswith(".jsonl") else encoder
            print(compare(sys.argv[1], Path(sys.argv[2])))
        else:
            print((classifier if sys.argv[1].startswith("timm/") else language_model)(sys.argv[1]))
