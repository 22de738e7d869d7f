#!/usr/bin/env python3
"""Runs pretrained models in shardwise and in the libraries that they come from.

pretrained.py timm/resnet18.a1_in1k     classifies the samples of scikit-image
pretrained.py openai-community/gpt2     continues five prompts greedily, and scores a text
"""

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


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        raise SystemExit(__doc__)
    with torch.no_grad():
        print((classifier if sys.argv[1].startswith("timm/") else language_model)(sys.argv[1]))
