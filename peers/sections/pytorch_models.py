"""PyTorch's own models, through the Python package."""

import os
import re
import sys
from statistics import geometric_mean
from unittest.mock import patch

from runner import Sample

from .tools import (
    PEERS,
    Rows,
    find,
    options,
    output_of,
    pick,
    require_package,
    require_slow_link,
    script,
    table,
)

WAYS = {"eager": "Eager", "channels-last": "Channels-last", "compiled": "Inductor"}


def zoo_race(model: str) -> tuple[dict[str, Sample], list[float]]:
    """A sample of each way, and the ratios of our step and our backend."""
    # Inductor's first step counts from an empty cache, as ours does.
    with patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=options.folder):
        output = script(f"zoo_race.py {model} --way both --rounds {pick(5, 1)}")
    found = re.findall(r"(\S+): (\S+) s, the first (\S+) s, (\S+) GB", output)
    samples = {name: Sample(*map(float, figures)) for name, *figures in found}
    return samples, [find(rf"{it} .* ([\d.]+)x the fastest", output) for it in ("step", "backend")]


@table(
    "zoo",
    "Model | Fastest peer | Step | Backend | The first step in seconds: step, backend, Inductor"
    " | Peak GB: step, backend, eager",
)
def zoo_models() -> Rows:
    import zoo  # It takes seconds, which other sections need not wait.

    require_package()
    ratios = []
    for model in pick(list(zoo.CASES), ["recommender"]):
        samples, (step, backend) = zoo_race(model)
        fastest = min(WAYS.keys() & samples, key=lambda it: samples[it].seconds)
        first = (f"{samples[it].first_seconds:.1f}" for it in ("step", "backend", "compiled"))
        peaks = (f"{samples[it].peak_gigabytes:.2f}" for it in ("step", "backend", "eager"))
        ratios.append((step, backend))
        speeds = f"{step:.2f}×", f"{backend:.2f}×"
        yield [f"`{model}`", WAYS[fastest], *speeds, ", ".join(first), ", ".join(peaks)]
    means = (f"**{geometric_mean(it):.2f}×**" for it in zip(*ratios, strict=True))
    yield ["Geometric mean", "", *means, "", ""]


@table("zoo", "Model | Against eager mode")
def lengths() -> Rows:
    require_package()
    if not options.quick:
        ratio = find(r"([\d.]+)x", script("zoo_lengths.py"))
        yield ["`bert`, on 50 batches of different lengths", f"{ratio:.2f}×"]


def on_two_ranks(link: int | None, flags: str) -> list[str]:
    """The seconds of a step, ours and the peer's, and their ratio."""
    require_package()
    race = PEERS / "zoo_ranks.py", pick("llama", "recommender"), *flags.split()
    if link:
        require_slow_link()
        output = output_of(
            PEERS / "slow-link", link, 2, sys.executable, *race, "--transport", "mpi"
        )
    else:
        torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
        output = output_of(sys.executable, *torchrun.split(), *race)
    ours, theirs, ratio = re.findall(r"shardwise (\S+) s, the peer (\S+) s, (\S+)x", output)[-1]
    return [f"{ours}, {theirs}", f"{ratio}×"]


@table("ranks", "Link | Option | Seconds for a step: ours, the peer's | Ratio")
def against_ddp() -> Rows:
    yield ["One machine", "", *on_two_ranks(None, "")]
    for way in pick(["bf16", "topk:0.01"], ["bf16"]):
        yield ["500 Mbit/s", f'`compress="{way}"`', *on_two_ranks(500, f"--compress {way}")]


@table("pipelines", "`llama` through `compile_step` | Seconds for a step: two ranks, one | Speed")
def pipeline() -> Rows:
    for batches in pick([4, 1], [1]):
        flags = f"--strategy auto --alone --batches {batches}"
        yield [f"{2 * batches} × 256", *on_two_ranks(100, flags)]


@table("python", "Model | A step with the hook | With gloo | Ratio | The weights differ by")
def hook() -> Rows:
    require_package()
    output = script(f"race_hook.py alexnet {pick(4, 1)}")
    ours, gloo = (find(rf"{side} ([\d.]+) s", output) for side in ("hook", "gloo"))
    distance = find(r"at most (\S+)", output)
    yield ["`alexnet`", f"{ours:.2f} s", f"{gloo:.2f} s", f"{gloo / ours:.2f}×", distance]
