#!/usr/bin/env python3
"""Measures the figures of docs/performance.md, and prints them as that page's tables.

    eval "$(peers/setup --figures)"
    peers/figures.py                   everything, which takes hours
    peers/figures.py memory othello    some sections
    peers/figures.py --quick           only shows that each measurement runs

Run it from the project's root. It builds the binary, unless $SHARDWISE names one. What this machine
cannot measure is left out, with the reason. The output of the other scripts goes to standard error.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple, TypeVar

import figure_data as data
import twins
from figure_data import Missing

FASHION_RECIPE = (
    "-m timm/resnet18.a1_in1k --image-size 64 -b 128 -e 5 --augment shift-flip --precision bf16"
)

#: The sizes of Llama 3 8B.
LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}

T = TypeVar("T")
Rows = Iterator[list[object]]
options = argparse.Namespace()
#: For each section, what prints its tables.
SECTIONS: dict[str, list[Callable[[], None]]] = {}


def table(section: str, head: str) -> Callable[[Callable[[], Rows]], Callable[[], Rows]]:
    """Adds a table, whose rows are printed as they are measured."""

    def add(rows: Callable[[], Rows]) -> Callable[[], Rows]:
        def show() -> None:
            for number, row in enumerate(rows()):
                if number == 0:
                    print(f"| {head} |\n" + "| --- " * len(row) + "|")
                print("| " + " | ".join(map(str, row)) + " |", flush=True)

        SECTIONS.setdefault(section, []).append(show)
        return rows

    return add


def pick(full: T, quick: T) -> T:
    return quick if options.quick else full


def some(cases: Iterable[T]) -> list[T]:
    return list(cases)[: pick(None, 1)]


def shardwise(words: str, *more: object) -> dict[str, Any]:
    print("shardwise", words, *more, file=sys.stderr)
    return twins.shardwise(*words.split(), *more)


def scratch() -> Path:
    return Path(tempfile.mkdtemp(dir=options.folder))


def train(words: str, *more: object) -> dict[str, Any]:
    return shardwise(f"train {words}", *more, *pick([], ["--steps", 4]), "-o", scratch())


def script(words: str) -> str:
    """The output of another script of this folder."""
    name, *arguments = words.split()
    print(words, file=sys.stderr)
    command = [sys.executable, str(Path(__file__).with_name(name)), *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    sys.stderr.write(done.stdout)
    if done.returncode:
        raise SystemExit(f"{words} failed")
    return done.stdout


def find(pattern: str, output: str) -> float:
    return float(re.findall(pattern, output)[-1])


@cache
def hardware() -> dict[str, Any]:
    return twins.shardwise("info")


def precisions() -> list[str]:
    return ["f32", "bf16"] if hardware()["fast_bf16"] else ["f32"]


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


def gigabytes(words: str) -> str:
    return f"{shardwise(f'bench {words} --steps 3')['peak_memory_bytes'] / 1e9:.2f} GB"


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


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


@table("accuracy", "Command | Accuracy | Seconds")
def accuracy() -> Rows:
    run = train("")
    yield ["`shardwise train`", f"{run['val_accuracy']:.2%}", f"{run['seconds']:.0f}"]
    for flags in "-e 3", FASHION_RECIPE:
        run = train(flags, "-d", data.fashion_mnist())
        command = f"`shardwise train -d FASHION_MNIST {flags}`"
        yield [command, f"{run['val_accuracy']:.2%}", f"{run['seconds']:.0f}"]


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


@table("agreement", "Script | Result")
def agreement() -> Rows:
    steps = [*twins.WORKLOADS, "convnet --precision bf16", "gpt2 --precision bf16"]
    for case in some(steps):
        yield [f"`parity.py {case}`", script(f"parity.py {case}").split(": ")[-1].strip()]
    for name in some(["timm/resnet18.a1_in1k", "distilbert/distilgpt2", "openai-community/gpt2"]):
        yield [f"`pretrained.py {name}`", script(f"pretrained.py {name}").strip()]


@table("gpt2", "Batch × length | Precision | Tokens/s | Fastest peer | Ratio")
def gpt2_speed() -> Rows:
    length = pick(256, 16)
    for precision in some(precisions()):
        rate, peer, ratio = race(f"gpt2 --size {length} --precision {precision}")
        yield [f"4 × {length}", precision, f"{rate:.0f}", peer, f"{ratio:.2f}×"]


@table("gpt2", "Batch × length, in f32 | Peak resident size | With `--clip 1`, as in `train`")
def gpt2_memory() -> Rows:
    for length in some([64, 1024]):
        flags = f"-m gpt2 -b 4 --seq-len {length}"
        yield [f"4 × {length:,}", gigabytes(flags), gigabytes(f"{flags} --clip 1")]


@table("text", "Command | Result")
def text() -> Rows:
    file, gpt2 = options.text or data.text(scratch()), "openai-community/gpt2"
    for precision in some(["f32", "f16"]):
        flags = f"-m gpt2-tiny --steps 2000 -b 12 --seq-len 64 --threads 1 --precision {precision}"
        loss = train(flags, "-d", file)["val_loss"]
        yield [f"`shardwise train -d TEXT {flags}`", f"A validation loss of {loss:.3f}"]
    for flags in pick([f"-m {gpt2} --steps 40"], []):
        # `eval` would score all of the text, and not the run's held-out part.
        before = train(f"-m {gpt2} --steps 1 --lr 0", "-d", file)["val_loss"]
        after = train(flags, "-d", file)["val_loss"]
        result = f"The validation loss goes from {before:.2f} to {after:.2f}"
        yield [f"`shardwise train -d TEXT {flags}`", result]
    words = f"generate {gpt2} -n {pick(200, 5)} --prompt"
    runs = [shardwise(words, "Once upon a time") for _ in range(pick(9, 1))]
    rate = median(it["tokens_per_second"] for it in runs)
    share = spread([it["tokens_per_second"] / it["peak_tokens_per_second"] for it in runs], ".0%")
    result = f"{rate:.0f} tokens/s, which is {share} of a bare read of the weights"
    yield [f"`shardwise generate {gpt2}`", result]


@table("workers", "`peers/race_workers.py` with | Ours | Ratio")
def against_other_workers() -> Rows:
    gloo = [f"gloo {size}" for size in (4096, 1_000_000, 26_000_000)]
    mpi = [f"openmpi {size}" for size in (4096, 65_536, 1_000_000, 4_000_000, 26_000_000)]
    for case in some([*gloo, *mpi, "ddp resnet18"]):
        if case.startswith("openmpi"):
            data.program("mpirun.openmpi")
        output = script(f"race_workers.py {case}")
        seconds, ratio = find(r"shardwise (\S+) s", output), find(r"([\d.]+)x the peer", output)
        ours = f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"
        yield [f"`{case}`", ours, f"{ratio:.2f}×"]


def planned(cases: list[str]) -> Rows:
    rounds = pick("", "--rounds 1 --steps 1")
    for case in some(cases):
        line = script(f"race_plans.py {case} {rounds}").splitlines()[0]
        speed, *rest = line.removeprefix(case).strip().replace("x the speed", "×").split(", ")
        yield [f"`{case}`", speed, rest[0].split()[0], rest[1].split()[1] if rest[1:] else ""]


@table("workers", "`peers/race_plans.py` with | Speed | Memory | Prediction's error")
def against_threads() -> Rows:
    ways, models = ("workers", "auto"), ("resnet18", "gpt2", "short-gpt2")
    return planned([f"{way}-{model}" for model in models for way in ways])


@table("budgets", "`peers/race_plans.py` with | Speed | Memory | Prediction's error")
def budgets() -> Rows:
    return planned(["recompute-resnet50", "recompute-gpt2", "shard-gpt2", "shard-two-gpt2"])


@table("pipelines", "`peers/race_plans.py` with | Speed | Memory | Prediction's error")
def pipelines() -> Rows:
    require_slow_link()
    return planned(["pipeline-gpt2"])


def require_slow_link() -> None:
    for name in "mpirun.openmpi", "tc":
        data.program(name)
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        raise Missing("peers/slow-link needs root, to make a network namespace")


@table(
    "compression",
    "`train -d FASHION_MNIST -e 3 --workers 4` with | Test accuracy | Sent by a worker",
)
def compression() -> Rows:
    for flags in some(
        ["--compress none", "--compress f16", "--compress topk:0.01", "--sync-every 20"]
    ):
        run = train(f"-e 3 --workers 4 --threads 1 {flags}", "-d", data.fashion_mnist())
        yield [f"`{flags}`", f"{run['val_accuracy']:.2%}", f"{run['bytes_sent'] / 1e6:,.0f} MB"]


def simulated(link: str, cases: list[str]) -> Rows:
    errors: list[float] = []
    for case in pick(cases, ["convnet:16"]):
        output = script(f"simulator.py {link} {case}")
        times = re.findall(r"([\d.]+) ms, predicted +([\d.]+)", output)
        errors += [abs(float(guess) / float(time) - 1) for time, guess in times]
        plain, found = float(times[0][0]), float(times[-1][0])
        yield [f"`{case}`", f"{plain:,.0f} ms", f"{found:,.0f} ms", f"{plain / found:.2f}×"]
    yield ["The simulator's error", "", "", spread(errors, ".0%")]


@table("strategies", "Model and batch, over shared memory | `data` | `auto` | Gain")
def over_shared_memory() -> Rows:
    return simulated("shm", ["alexnet:16", "vgg16:8"])


@table("strategies", "Model and batch, over 1 Gbit/s | `data` | `auto` | Gain")
def over_a_slow_link() -> Rows:
    require_slow_link()
    return simulated(
        "1000", ["alexnet:16", "gpt2:4", "inception_v3:2", "resnet50:2", "resnet101:2"]
    )


@table("strategies", "Command | Result")
def search_and_sharding() -> Rows:
    for model in pick(["inception_v3", "gpt2"], ["convnet"]):
        words = f"plan -m {model} -b 512 --nodes 64 --memory 64"
        yield [f"`shardwise {words}`", f"Searches for {shardwise(words)['search_seconds']:.1f} s"]
    (folder := scratch()).joinpath("config.json").write_text(json.dumps(LLAMA_8B))
    flags = f"-b 512 --seq-len 2048 --nodes {pick(512, 2)} --memory 64"
    seconds = shardwise(f"plan {flags} -m", folder)["search_seconds"]
    yield [f"`shardwise plan -m LLAMA_8B {flags}`", f"Searches for {seconds:.1f} s"]
    for flags in "--workers 1", "--workers 4 -s examples/strategies/gpt2-sharded.toml":
        words = f"-m {pick('gpt2', 'gpt2-tiny')} -b 4 --seq-len 64 {flags}"
        yield [f"`shardwise bench {words}`", f"A worker holds {gigabytes(words)}"]


@table("clusters", "Model | Samples per node | Strategy | 1 node | 8 | 64 | 512")
def clusters() -> Rows:
    for model, each in pick([("resnet50", 8), ("gpt2", 1), ("alexnet", 8)], [("convnet", 8)]):
        flags = f"-m {model} --bandwidth 10 --threads 2 --memory 64"
        plans = [shardwise(f"plan {flags} -b {each * it} --nodes {it}") for it in (1, 8, 64, 512)]
        for name, key in ("`data`", "data_parallel_step_seconds"), ("`auto`", "step_seconds"):
            yield [f"`{model}`", each, name, *(f"{plan[key]:.2f}" for plan in plans)]


def scaling() -> None:
    print(script("scaling.py"), end="")


SECTIONS["scaling"] = [scaling]


@table("othello", "Net | Thinks for | GRhino's level | Won, drawn, lost | Score")
def against_grhino() -> Rows:
    rhino, untrained = data.program("/usr/games/gtp-rhino"), scratch()
    shardwise("othello train --minutes 0 -o", untrained)
    matches: list[tuple[str, object, str, str, int]] = [
        ("Embedded", "default", "5 seconds a game", f"--minutes {5 / 60},0", 4),
        ("Embedded", "default", "16 simulations", "--sims 16", 3),
        ("Embedded", "default", "No search, not even at the end", "--sims 0 --exact 0", 1),
        ("Untrained", untrained, "16 simulations", "--sims 16", 1),
    ]
    for name, net, thinking, flags, level in some(matches):
        games, peer = pick(100, 2), f"gtp:{rhino} -l {level}"
        match = shardwise(f"othello match {flags} --games {games} --balanced", net, peer)
        score = (match["wins"] + match["draws"] / 2) / games
        yield [name, thinking, level, "{wins}, {draws}, {losses}".format(**match), f"{score:.0%}"]


@table("othello", "What | Result")
def othello_speed() -> Rows:
    for empties in some([16, 20, 24]):
        solved = shardwise("othello solve", data.endgames(scratch(), pick(10, 2), empties))
        yield [
            f"Seconds to solve a random position of {empties} empty squares",
            spread([it["seconds"] for it in solved["positions"]], ".3f"),
        ]
    if not options.quick:
        output = script("othello.py race")
        rate = median(map(float, re.findall(r"self-play (\d+)/s", output)))
        yield ["Positions that a ResNet's self-play evaluates in a second", f"{rate:,.0f}"]
        yield ["Against PyTorch running the net alone", f"{find(r'ratio (.+)', output):.1f}×"]


@table("python", "Model | A step with the hook | With gloo | Ratio")
def hook() -> Rows:
    if "SHARDWISE" not in os.environ:
        subprocess.run("maturin develop --release --locked".split(), stdout=sys.stderr, check=True)
    elif not importlib.util.find_spec("shardwise"):
        raise Missing("the Python package is not installed: run maturin develop --release")
    output = script(f"race_hook.py alexnet {pick(4, 1)}")
    ours, gloo = (find(rf"{side} ([\d.]+) s", output) for side in ("hook", "gloo"))
    yield ["`alexnet`", f"{ours:.2f} s", f"{gloo:.2f} s", f"{gloo / ours:.2f}×"]


def main() -> None:
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    p.add_argument(
        "--quick", action="store_true", help="one small case of each, whose figures mean nothing"
    )
    p.add_argument("--text", type=Path, help="for `text`, in place of the King James Bible")
    p.parse_args(namespace=options)
    if unknown := set(options.sections) - set(SECTIONS):
        p.error(f"there is no section {min(unknown)}; choose from {', '.join(SECTIONS)}")
    if "SHARDWISE" not in os.environ:
        subprocess.run("cargo build --release --locked".split(), check=True)

    print("{cpu}, {threads} threads, {isa}\n".format(**hardware()))
    failed = []
    for name in options.sections or SECTIONS:
        print(f"## {name}\n")
        for show in SECTIONS[name]:
            try:
                with tempfile.TemporaryDirectory() as options.folder:
                    show()
            except Missing as reason:
                print(f"Left out: {reason}.")
            except SystemExit as failure:  # One failure must not cost the hours that follow it.
                print(f"\nFailed: {failure}")
                failed.append(name)
            print(flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
