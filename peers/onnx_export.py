#!/usr/bin/env python3
"""Holds the ONNX file of a run of each family to `predict`, or for language models to transformers.

Each file passes `onnx.checker`, runs in onnxruntime at several batch sizes and lengths, and goes
through the manual's own example. The error is the largest difference of any probability. The
spread is how far the samples' probabilities lie apart, without which a small error says nothing.
"""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unicodedata import normalize

import fine_tuning
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch
import transformers
from fine_tuning import BINARY, LABELS, LLAMA, words
from numpy.typing import NDArray
from PIL import Image

MANUAL = (Path(__file__).resolve().parents[1] / "docs/onnx.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## (A [\w ]+)$.*?```python\n(.*?)```", MANUAL, re.M | re.S))
ALLOWED = 1e-3
#: The logits of onnxruntime, and the probabilities that they should give.
Trials = Iterator[tuple[NDArray[Any], NDArray[Any]]]


def shardwise(line: str, *more: str) -> Any:
    done = subprocess.run([BINARY, *line.split(), *more, "--json"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"shardwise {line}\n{done.stderr}")
    return json.loads(done.stdout)


def exported(flags: str, file: str) -> Any:
    shardwise(f"train -o run --val-fraction 0 --threads 1 {flags}")
    shardwise(f"export run -o {file}")
    onnx.checker.check_model(file, full_check=True)
    return onnxruntime.InferenceSession(file)


def predicted(*files: str) -> list[Any]:
    return shardwise("predict run --probabilities --threads 1", *files)["predictions"]


def probabilities(predictions: list[Any]) -> NDArray[Any]:
    return np.array([it["probabilities"] for it in predictions])


def example(title: str) -> tuple[dict[str, Any], str]:
    """The variables that an example of the manual leaves, and what it prints."""
    variables: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(EXAMPLES[title], variables)
    return variables, printed.getvalue().removesuffix("\n")


def picture(height: int, width: int) -> Any:
    colours = np.random.randint(256, size=(3, 4, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def image_trials(flags: str) -> Trials:
    # These steps bring batch norm's statistics near those of the data.
    session = exported(f"{flags} -b 5 --steps 30 --lr 1e-4 --optimizer sgd", "pets.onnx")
    picture(150, 211).save("cat.png")
    (variables, printed), expected = example("A photo"), predicted("cat.png")
    assert printed == expected[0]["label"]
    yield variables["logits"], probabilities(expected)

    steps, pixels = variables["steps"], np.load("images.npz")["x_train"][:6]
    np.save("new.npy", pixels)
    expected = predicted("new.npy")
    images = ((pixels / 255 - steps["mean"]) / steps["std"]).astype(np.float32)
    for count in [1, 6]:
        (logits,) = session.run(None, {"images": images[:count].transpose(0, 3, 1, 2)})
        yield logits, probabilities(expected[:count])


def save_images(height: int, width: int, channels: int = 3) -> None:
    pictures = [picture(height, width).convert("RGB" if channels == 3 else "L") for _ in LABELS]
    np.savez("images.npz", x_train=np.stack(list(map(np.atleast_3d, pictures))), y_train=LABELS)


def built_in(name: str, side: int, channels: int = 3) -> Trials:
    save_images(side, side, channels)
    return image_trials(f"-m {name} -d images.npz --image-size {side}")


def of_timm(name: str, **arguments: Any) -> Trials:
    fine_tuning.images(name, **arguments)
    save_images(67, 70)
    return image_trials("-m base -d images.npz")


def sentences(name: str, flags: str = "") -> Trials:
    fine_tuning.CASES[name]()
    session = exported(f"-m base -d texts.tsv --steps 2 {flags}", "reviews.onnx")
    variables, printed = example("A sentence")
    # The last is longer than the context.
    texts = [*variables["texts"], *(words(9) for _ in range(4)), "cat " * 100]
    Path("new.txt").write_text("\n".join(texts), encoding="utf-8")
    expected = predicted("new.txt")
    assert printed == str([it["label"] for it in expected[:2]])
    yield variables["logits"], probabilities(expected[:2])
    for count in [1, len(texts)]:
        batch = variables["tokenizer"].encode_batch(texts[:count])
        ids, mask = [it.ids for it in batch], [it.attention_mask for it in batch]
        (logits,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        yield logits, probabilities(expected[:count])


def language(checkpoint: Callable[[], object], flags: str = "") -> Trials:
    checkpoint()
    session = exported(f"-m base -d chats.jsonl --steps 2 --lr 0.01 {flags}", "writer.onnx")
    variables, printed = example("A language model")
    written = shardwise("generate run -n 12 -t 0 --threads 1 --prompt", "The cat")["text"]
    assert printed == "The cat" + re.sub("</?turn>", "", written), (printed, written)
    theirs = transformers.AutoModelForCausalLM.from_pretrained("run").double().eval()
    for shape in [(1, 1), (3, 23), (2, int(variables["metadata"]["max_length"]))]:
        ids = np.random.randint(theirs.config.vocab_size, size=shape)
        with torch.no_grad():
            expected = theirs(input_ids=torch.from_numpy(ids)).logits.softmax(-1).numpy()
        yield session.run(None, {"input_ids": ids})[0], expected


def rides(count: int) -> Any:
    """Every kind of column, each with gaps."""
    start = pd.Timestamp("1969-06-01") + pd.to_timedelta(np.random.randint(10**8, size=count), "s")
    columns = {
        "pickup": start,
        "dropoff": start + pd.to_timedelta(np.random.randint(3000, size=count), "s"),
        "distance": np.random.lognormal(size=count),
        "zone": np.random.choice(["Harbour", *(f"Old  Town {it}" for it in range(39))], count),
        "payment": np.random.choice(["card", "cash", "7.0"], count),
        "shared": np.random.choice(["yes", "no"], count),
        "riders": np.random.randint(1, 6, count),
        "year": np.full(count, 1970),
    }
    return pd.DataFrame(columns).mask(np.random.rand(count, len(columns)) < 0.05)


def table(name: str, task: str = "classify") -> Trials:
    rows = rides(400)
    rows.assign(kind=(rows.distance > 1) + np.random.randint(2, size=400)).to_csv("rides.csv")
    session = exported(f"-m {name} -d rides.csv --task {task} --steps 60", "rides.onnx")
    if task == "classify":
        variables, printed = example("A row")
        pd.DataFrame([variables["row"]]).reindex(columns=rows.columns).to_csv("row.csv")
        assert printed == predicted("row.csv")[0]["label"]
    value: Any = {"np": np, "pd": pd, "re": re, "normalize": normalize}
    exec(EXAMPLES["A row"][EXAMPLES["A row"].index("def ") :].split("\n\n\n")[0], value)
    new = rides(50)
    new.loc[:3, ["zone", "payment", "distance"]] = ["Airport", "gold", 1e9 if name == "tabm" else 9]
    new.to_csv("new.csv")
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    values = [[value["value"](row[it["name"]], it) for it in columns] for _, row in new.iterrows()]
    predictions = predicted("new.csv")
    for count in [1, len(new)]:
        (found,) = session.run(None, {"rows": values[:count]})
        if task == "classify":
            yield found, probabilities(predictions[:count])
        else:
            # A value is compared as the logit of one class of two.
            expected = 1 / (1 + np.exp([[-it["value"], it["value"]] for it in predictions[:count]]))
            yield np.c_[found, 0 * found], expected


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
WINDOWS = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
QWEN2 = partial(fine_tuning.chat, "qwen2", rope_parameters=YARN, **WINDOWS, **LLAMA)
CASES: dict[str, partial[Trials]] = {
    "convnet": partial(built_in, "convnet", 28, channels=1),
    "alexnet": partial(built_in, "alexnet", 100),
    "vgg": partial(built_in, "vgg16", 64),
    "inception": partial(built_in, "inception_v3", 107),
    "densenet": partial(built_in, "densenet121", 64),
    "resnet": partial(of_timm, "resnet18d"),
    "resnext": partial(of_timm, "resnext50_32x4d"),
    "mobilenet": partial(of_timm, "mobilenetv3_small_075"),
    "efficientnet": partial(of_timm, "tf_efficientnet_b0"),
    "convnext": partial(of_timm, "convnext_atto"),
    "vit": partial(of_timm, "vit_tiny_patch16_224", img_size=(67, 70)),
    "bert": partial(sentences, "bert", "--lora 3"),
    "distilbert": partial(sentences, "distilbert"),
    "roberta": partial(sentences, "roberta"),
    "gpt2": partial(language, fine_tuning.CASES["gpt2"]),
    "opt": partial(language, fine_tuning.CASES["opt"]),
    "llama": partial(language, fine_tuning.CASES["llama"], "--lora 3"),
    "mistral": partial(language, fine_tuning.CASES["mistral"]),
    "qwen2": partial(language, QWEN2, "--lora 3"),
    "qwen3": partial(language, fine_tuning.CASES["qwen3"], "--freeze *.mlp"),
    "linear": partial(table, "linear"),
    "line": partial(table, "linear", "regress"),
    "mlp": partial(table, "mlp"),
    "tabm": partial(table, "tabm"),
    "tabm-values": partial(table, "tabm", "regress"),
}


def compare(name: str) -> bool:
    errors, spread = [], 0.0
    for logits, expected in CASES[name]():
        found = torch.from_numpy(logits).double().softmax(-1).numpy()
        assert found.shape == expected.shape, (found.shape, expected.shape)
        errors.append(np.abs(found - expected).max())
        spread = max(spread, np.ptp(expected.reshape(-1, expected.shape[-1]), axis=0).max())
    is_right = bool(np.max(errors) < min(ALLOWED, spread / 20))
    shown = ", ".join(f"{it:.1e}" for it in errors)
    print(f"{name}: {shown} of a spread of {spread:.1e}{'' if is_right else ' WRONG'}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=[*CASES, "all"])
    cases = parser.parse_args().cases
    transformers.logging.disable_progress_bar()
    results = []
    for name in CASES if "all" in cases else cases:
        transformers.set_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            results.append(compare(name))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
