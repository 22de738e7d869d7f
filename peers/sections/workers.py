"""Many workers: their transfers, their strategies, and the search for those."""

import json
import re
from functools import cache
from statistics import mean
from typing import NamedTuple

from . import data
from .tools import (
    Rows,
    find,
    gigabytes,
    pick,
    program,
    require_slow_link,
    scratch,
    script,
    shardwise,
    some,
    table,
    train,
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


@table("workers", "`peers/race_workers.py` with | Ours | Ratio")
def against_other_workers() -> Rows:
    gloo = [f"gloo {size}" for size in (4096, 1_000_000, 26_000_000)]
    mpi = [f"openmpi {size}" for size in (4096, 65_536, 1_000_000, 4_000_000, 26_000_000)]
    for case in some([*gloo, *mpi, "ddp resnet18"]):
        if case.startswith("openmpi"):
            program("mpirun.openmpi")
        output = script(f"race_workers.py {case}")
        seconds, ratio = find(r"shardwise (\S+) s", output), find(r"([\d.]+)x the peer", output)
        ours = f"{seconds * 1e6:.3g} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3g} ms"
        yield [f"`{case}`", ours, f"{ratio:.2f}×"]


class Planned(NamedTuple):
    speed: str
    memory: str
    #: The simulator's, if the workers had cores of their own.
    error: float | None


@cache
def race_plan(case: str) -> Planned:
    output = script(f"race_plans.py {case} {pick('', '--rounds 1 --steps 1')}")
    speed, spread, memory = re.findall(r"(\S+)x the speed (\(.*\)), (\S+) of", output)[0]
    error = re.findall(r"predicted (\S+)%", output)
    return Planned(f"{speed}× {spread}", memory, float(error[0]) / 100 if error else None)


THREADS = [
    f"{way}-{it}" for it in ("resnet18", "gpt2", "short-gpt2") for way in ("workers", "auto")
]
BUDGETS = ["recompute-resnet50", "recompute-gpt2", "shard-two-gpt2", "shard-gpt2"]
PIPELINES = ["pipeline-gpt2"]


def planned(cases: list[str]) -> Rows:
    for case in some(cases):
        yield [f"`{case}`", race_plan(case).speed, race_plan(case).memory]


@table("workers", "`peers/race_plans.py` with | Speed | Memory")
def against_threads() -> Rows:
    return planned(THREADS)


@table("budgets", "`peers/race_plans.py` with | Speed | Memory")
def budgets() -> Rows:
    return planned(BUDGETS)


@table("budgets", "Step | Ours | The fastest FSDP | Ratio")
def against_fsdp() -> Rows:
    quick = pick("", "--variants fsdp1-keep --no-compile --rounds 1 --steps 1")
    output = script(f"race_fsdp.py {quick} -- --memory 1.3")
    ours, theirs = re.findall(r": shardwise (.+); (.+)", output)[-1]
    ratio, spread = re.findall(r"(\S+)x the peer (.+)", output)[-1]
    yield ["`gpt2`, 4 × 64", ours, theirs, f"{ratio}× {spread}"]


@table("pipelines", "`peers/race_plans.py` with | Speed | Memory")
def pipelines() -> Rows:
    require_slow_link()
    return planned(PIPELINES)


@table("predictions", "Cases of `peers/race_plans.py` | The simulator's mean error")
def predictions() -> Rows:
    require_slow_link()
    found = (race_plan(it).error for it in some([*THREADS, *BUDGETS, *PIPELINES]))
    errors = [abs(it) for it in found if it is not None]
    yield [len(errors), f"{mean(errors):.0%} ({min(errors):.0%} to {max(errors):.0%})"]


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
    for case in pick(cases, ["convnet:16"]):
        times = re.findall(r"([\d.]+) ms, predicted", script(f"simulator.py {link} {case}"))
        plain, found = float(times[0]), float(times[-1])
        yield [f"`{case}`", f"{plain:,.0f} ms", f"{found:,.0f} ms", f"{plain / found:.2f}×"]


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
    (folder := scratch()).joinpath("config.json").write_text(json.dumps(LLAMA_8B))
    workers = pick(512, 2)
    for cluster in some(
        [
            f"-b {workers} --nodes {workers} --memory 64",
            f"-b {workers} --nodes {workers} --memory 21",
            f"-b {4 * workers} --nodes {workers // 8} --workers-per-node 8 --memory 16",
        ]
    ):
        flags = f"--seq-len 2048 {cluster}"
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
