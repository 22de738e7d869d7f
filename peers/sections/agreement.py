"""How closely results agree with those of PyTorch and the libraries on it."""

import re

import twins

from . import data
from .tools import Rows, example, pick, scratch, script, some, table

IMAGE_MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
LANGUAGE_MODELS = ["distilbert/distilgpt2", "openai-community/gpt2"]


@table("agreement", "`peers/parity.py` with | Result")
def parity() -> Rows:
    for case in some([*twins.WORKLOADS, "convnet --precision bf16", "gpt2 --precision bf16"]):
        yield [f"`{case}`", script(f"parity.py {case}").split(": ")[-1].strip()]


@table("agreement", "Script | The largest error, against the distance moved")
def three_steps() -> Rows:
    output = script("own_models.py", example("own_models"), *pick([], ["bert"]))
    medians = map(float, re.findall(r"steps 3: median (\S+),", output))
    yield ["`own_models.py`, the median tensor", f"{max(medians):.1e}"]
    output = script(f"fine_tuning.py {pick('all', 'gpt2 --ways one')}")
    errors = map(float, re.findall(r": (\S+) of ", output))
    yield ["`fine_tuning.py all`", f"{max(errors):.1e}"]


@table("agreement", "`peers/pretrained.py` with | Result")
def pretrained() -> Rows:
    for name in some([*IMAGE_MODELS, *LANGUAGE_MODELS]):
        yield [f"`{name}`", script(f"pretrained.py {name}").strip()]
    for name, file in [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", data.chats(scratch())[1]),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            data.supplied("sst2-dev.tsv"),
        ),
    ]:
        yield [f"`{name}`", script(f"pretrained.py {name}", file).strip()]


@table("onnx", "Models | The largest difference of a probability")
def onnx() -> Rows:
    from onnx_export import CASES  # It takes seconds, which other sections need not wait.

    def errors(*kinds: str) -> list[list[float]]:
        cases = (name for name, it in CASES.items() if it.func.__name__ in kinds)
        output = script("onnx_export.py", *some(cases))
        return [
            list(map(float, it.split(", "))) for it in re.findall(r": (.+) of a spread", output)
        ]

    images = errors("built_in", "of_timm")
    for name, found in [
        ("Image classifiers, on the same pixels", [it[1:] for it in images]),
        ("Image classifiers, on a photo that is resized", [it[:1] for it in images]),
        ("Text classifiers", errors("sentences")),
        ("Models of tables", errors("table")),
        ("Language models", errors("language")),
    ]:
        yield [name, f"{max(map(max, found)):.0e}"]
