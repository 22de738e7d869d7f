"""The speed and the memory of training steps on one worker."""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import twins

from . import data
from .tools import (
    Missing,
    Rows,
    cargo,
    example,
    find,
    gigabytes,
    hardware,
    pick,
    precisions,
    scratch,
    script,
    shardwise,
    some,
    spread,
    table,
    train,
)


class Race(NamedTuple):
    rate: float
    fastest_peer: str
    ratio: float

    def cells(self) -> list[str]:
        return [f"{self.rate:,.1f}", f"{self.ratio:.2f}×"]


def races(words: str) -> list[Race]:
    """One result for each model."""
    output = script(f"race.py {words} {pick('', '--no-compile --rounds 1')}")
    found = re.findall(r": (\S+) .*\n.*: shardwise ([\d.]+)/s .* ([\d.]+)x the fastest", output)
    return [Race(float(rate), peer, float(ratio)) for peer, rate, ratio in found]


def race(words: str) -> Race:
    return races(words)[0]


def both_precisions(cells: list[str]) -> list[str]:
    return cells if len(precisions()) == 2 else [*cells, "no bf16 on this CPU", ""]


@table("pytorch", "Model | Batch × size | f32, a second | Ratio | bf16, a second | Ratio")
def against_pytorch() -> Rows:
    columns = [races(f"{pick('all', 'convnet')} --precision {it}") for it in precisions()]
    for model, *results in zip(some(twins.WORKLOADS), *columns, strict=True):
        cells = [cell for result in results for cell in result.cells()]
        yield [f"`{model}`", "{} × {}".format(*twins.WORKLOADS[model]), *both_precisions(cells)]
    means = [geometric_mean(result.ratio for result in column) for column in columns]
    cells = [cell for mean in means for cell in ("", f"**{mean:.2f}×**")]
    yield ["Geometric mean", "", *both_precisions(cells)]


@table("odd-sizes", "Model | Batch × side | f32, images/s | Ratio | bf16, images/s | Ratio")
def at_odd_sizes() -> Rows:
    for model, batch, side in some(
        [("convnet", 37, 45), ("alexnet", 11, 131), ("resnet18", 5, 97)]
    ):
        words = f"{model} --batch-size {batch} --size {side} --precision"
        cells = [cell for it in precisions() for cell in race(f"{words} {it}").cells()]
        yield [f"`{model}`", f"{batch} × {side}", *both_precisions(cells)]


@table("mobile", "Model | Images/s | Ratio")
def mobile_nets() -> Rows:
    for model in some(["mobilenetv3_large_100", "efficientnet_b0"]):
        yield [f"`{model}`", *race(f"{model} {pick('', '--batch-size 2 --size 64')}").cells()]


@table("threads", "Step | Threads | Time | Share of linear speed")
def simulated_threads() -> Rows:
    steps = ["-m resnet50 -b 64", "-m gpt2 -b 8 --seq-len 512"]
    for step in pick(steps, ["-m convnet"]):
        ways = ["--threads 1", "--threads 2", *(f"--simulate-threads {it}" for it in (2, 16, 64))]
        timed = [f"bench {step} --steps 1 {way}" for way in ways]
        rounds = [[shardwise(it)["step_seconds"] for it in timed] for _ in range(pick(3, 1))]
        for column, way in enumerate(ways):
            flag, threads = way.split()
            name = threads if flag == "--threads" else f"{threads}, simulated"
            share = median(it[0] / it[column] / int(threads) for it in rounds)
            yield [
                f"`{step}`",
                name,
                f"{median(it[column] for it in rounds):.3g} s",
                f"{share:.0%}",
            ]


@table("gpu", "Model, in bf16 | Batch | Step | Ratio")
def on_a_gpu() -> Rows:
    if not hardware()["cuda"]["gpus"]:
        raise Missing("this machine has no NVIDIA GPU")
    for model, batch, size in some(
        [("convnet", 128, 28), ("resnet50", 256, 224), ("gpt2", 16, 1024)]
    ):
        flags = f"--batch-size {batch} --size {size} --device cuda --precision bf16"
        rate, _, ratio = race(f"{model} {flags}")
        items = batch * size if model == "gpt2" else batch
        yield [f"`{model}`", f"{batch} × {size}", f"{1e3 * items / rate:.3g} ms", f"{ratio:.2f}×"]


@table("memory", "Model | Batch | Peak resident size")
def memory() -> Rows:
    for model in some(["convnet", "resnet18", "resnet50"]):
        batch = twins.WORKLOADS[model][0]
        yield [f"`{model}`", batch, gigabytes(f"-m {model} -b {batch}")]


@table("real-data", "`convnet` on Fashion-MNIST | Share of the speed of `bench`")
def arrays() -> Rows:
    batch = 64
    bench = f"bench -b {batch} --steps {pick(400, 2)}"
    rates, shares = [shardwise(bench)["samples_per_second"]], []
    for _ in range(pick(3, 1)):  # A machine's speed can drift by a fifth within one run.
        run = train(f"-b {batch} -e 3", "-d", data.fashion_mnist())
        rates.append(shardwise(bench)["samples_per_second"])
        shares.append(batch * run["steps"] / run["seconds"] / median(rates[-2:]))
    yield ["Three epochs, with their validation and checkpoints", spread(shares, ".0%")]


@table("real-data", "`resnet18` on 500×375 JPEGs | Share of the speed of `bench`")
def photos() -> Rows:
    folder = data.photos(scratch(), pick(240, 40))
    for precision in some(precisions()):
        flags, shares = f"-m resnet18 -b {pick(16, 2)} --precision {precision}", []
        for _ in range(pick(6, 1)):
            bench = shardwise(f"bench {flags} --steps {pick(8, 2)}")["samples_per_second"]
            run = train(f"{flags} --steps 12 -p 4", "-d", folder)
            last = Path(run["out"], "timing.jsonl").read_text().splitlines()[-1]
            shares.append(json.loads(last)["samples_per_second"] / bench)
        yield [precision, spread(shares, ".0%")]


@table("gpt2", "Batch × length, in f32 | Tokens/s | Fastest peer | Ratio")
def gpt2_speed() -> Rows:
    for batch, length in pick([(4, 256), (2, 1024)], [(4, 16)]):
        rate, peer, ratio = race(f"gpt2 --batch-size {batch} --size {length}")
        yield [f"{batch} × {length:,}", f"{rate:.0f}", peer, f"{ratio:.2f}×"]


@table("gpt2", "Batch × length, in f32 | Peak resident size | With `--clip 1`, as in `train`")
def gpt2_memory() -> Rows:
    for length in some([64, 1024]):
        flags = f"-m gpt2 -b 4 --seq-len {length}"
        yield [f"4 × {length:,}", gigabytes(flags), gigabytes(f"{flags} --clip 1")]


@table("layers", "Against the built-in layer's time | Shape | Time")
def own_layers() -> Rows:
    found = re.findall(
        r"^(.+?) +\[(\d+), (\d+)\].* (\S+)$", cargo("bench --bench own_layers"), re.M
    )
    if not found:
        raise SystemExit("the benchmark printed no layer's time")
    for name, rows, columns, ratio in found:
        yield [name, f"{int(rows):,} × {int(columns):,}", f"{ratio}×"]


@table("layers", "Depthwise convolution against PyTorch | Geometric mean | The slowest layer")
def depthwise() -> Rows:
    quick = pick("", "--rounds 1 --seconds 0")
    output = script(f"race_depthwise.py {quick}", example("depthwise"))
    layers = [re.findall(r"([\d.]+)x", line) for line in output.splitlines() if line.endswith("x")]
    passes = zip(*(map(float, it) for it in layers if len(it) == 3), strict=True)
    for name, ratios in zip(("Forward", "Input gradient", "Weight gradient"), passes, strict=True):
        yield [name, f"{find(rf'{name.lower()}: (.+)x', output):.2f}×", f"{min(ratios):.2f}×"]
    yield ["All three", f"**{find(r'geometric mean: (.+)x', output):.2f}×**", ""]
