#!/usr/bin/env python3
"""Everything that needs an NVIDIA GPU, in 20 minutes, and the most valuable first.

    peers/gpu.py pack KIT                     where Rust is: builds and packs what the stages run
    python KIT/gpu.py run -o DIR [STAGE...]   where the GPU is: needs no Rust and no network

Each stage has a time limit, and a failure stops no other. Each command's output goes to DIR/log.txt
and its verdict to DIR/results.jsonl as they come, so a machine that is lost takes little with it.
`run --rehearse` needs no GPU: the stand-in does a little of each test, and the CPU each race.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

ARCHIVE = "programs.tar.xz"
#: The test programs, by the arguments of `cargo test` that build them.
TESTS = {"ops": "--test ops", "cuda-tests": "-p shardwise-cuda --lib"}
ZOO = "resnet18 vit unet bert lstm recommender|mobilenetv3 efficientnet convnext|llama llama-lora"


class Stage(NamedTuple):
    seconds: int
    #: Shell commands, to be run among the unpacked programs.
    commands: list[str]


def stages(rehearses: bool, cores: int) -> dict[str, Stage]:
    def pick(real: str, rehearsal: str) -> str:
        return rehearsal if rehearses else real

    device, python = pick("cuda", "cuda-stand-in"), f"'{sys.executable}'"
    on_gpu = pick("--device cuda", "--no-compile --rounds 1") + " --precision bf16"
    # The most telling counts come first, and one thread takes longest.
    ways = [f"--threads {cores}", f"--simulate-threads {cores}"]
    ways += [f"--threads {it}" for it in (64, 32, 16, 8, 4, 2, 1) if it < cores]
    steps = pick("-m resnet50 -b 32|-m gpt2 -b 4 --seq-len 256", "-m convnet").split("|")
    parities = pick("convnet|convnet --precision bf16|gpt2 --precision bf16|resnet18", "convnet")
    races = pick("gpt2 --batch-size 16 --size 1024|resnet50 --batch-size 256", "convnet")
    # A group compiles at once, and a failure or the time limit costs only its own results.
    zoo = pick(ZOO, "recommender").split("|")
    return {
        "check": Stage(
            180,
            ["./shardwise info", f"./shardwise check --device {device} {pick('', '--only scans')}"],
        ),
        "ops": Stage(150, [f"SHARDWISE_TEST_DEVICE={device} ./ops {pick('', 'running_totals')}"]),
        "parity": Stage(
            90, [f"{python} parity.py {it} -- --device {device}" for it in parities.split("|")]
        ),
        "nccl": Stage(30, [f"./cuda-tests --ignored {pick('on_a_gpu', 'sums_on_the_stand_in')}"]),
        "races": Stage(240, [f"{python} race.py {it} {on_gpu}" for it in races.split("|")]),
        "threads": Stage(
            75,
            [f"./shardwise bench {step} --steps 1 {way} --json" for way in ways for step in steps],
        ),
        # Compiling the peers would take the rest of the time, so these are not final.
        "cpu-races": Stage(
            105, [f"{python} race.py {pick('resnet50 gpt2', 'convnet')} --no-compile --rounds 1"]
        ),
        "zoo": Stage(
            330, [f"{python} zoo_race.py {it} {on_gpu} --together --seconds 1" for it in zoo]
        ),
    }


def built(arguments: str, profile: str) -> list[str]:
    """The executables that a cargo command makes, in its order."""
    command = [
        "cargo",
        *arguments.split(),
        "--locked",
        "--profile",
        profile,
        "--message-format=json",
    ]
    messages = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    return [it["executable"] for it in messages if it.get("executable")]


def pack(kit: Path, profile: str) -> None:
    programs = {name: built(f"test --no-run {it}", profile)[-1] for name, it in TESTS.items()}
    programs["shardwise"] = built("build --bin shardwise", profile)[-1]
    kit.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder, wheels = Path(name, "programs"), Path(name, "wheels")
        shutil.copytree(Path(__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
        for program, path in programs.items():
            subprocess.run(["strip", "-o", folder / program, path], check=True)
        subprocess.run(["maturin", "build", "--profile", profile, "--out", wheels], check=True)
        with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
            wheel.extractall(folder / "site")
        with tarfile.open(kit / ARCHIVE, "w:xz", preset=1) as archive:
            archive.add(folder, ".")
    shutil.copy(__file__, kit)
    print(f"{kit}: {(kit / ARCHIVE).stat().st_size / 1e6:.0f} MB")


def attempt(command: str, folder: str, seconds: float, log: Path) -> str:
    """Runs one command, and gives its verdict."""
    if seconds <= 0:
        return "not run"
    path = os.pathsep.join(filter(None, [f"{folder}/site", os.environ.get("PYTHONPATH")]))
    # The loader of CUDA's libraries looks for NVIDIA's wheels beside the Python on the PATH.
    programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    ours = {"SHARDWISE": f"{folder}/shardwise", "PYTHONPATH": path, "PATH": programs}
    with log.open("a") as output:
        print(f"\n$ {command}", file=output, flush=True)
        process = subprocess.Popen(
            command, shell=True, cwd=folder, env=os.environ | ours | {"PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0,
        )  # fmt: skip
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run(names: list[str], rehearses: bool, out: Path) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    verdicts, deadline = [], time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-xf", Path(__file__).with_name(ARCHIVE), "-C", folder], check=True)
        info = json.loads(subprocess.check_output([f"{folder}/shardwise", "info", "--json"]))
        known = stages(rehearses, info["threads"])
        for name in names:
            stage = known[name]
            # What a stage leaves of its time goes to the next.
            deadline += stage.seconds
            for command in stage.commands:
                began = time.monotonic()
                verdicts.append(attempt(command, folder, deadline - began, out / "log.txt"))
                seconds = round(time.monotonic() - began, 1)
                row = {
                    "stage": name,
                    "verdict": verdicts[-1],
                    "seconds": seconds,
                    "command": command,
                }
                with (out / "results.jsonl").open("a") as results:
                    print(json.dumps(row), file=results)
                print(*row.values(), sep="  ", flush=True)
    return set(verdicts) == {"passed"}


def main() -> None:
    raw = argparse.RawDescriptionHelpFormatter
    p = argparse.ArgumentParser(description=__doc__, formatter_class=raw)
    actions = p.add_subparsers(dest="action", required=True)
    packing = actions.add_parser("pack")
    packing.add_argument("kit", type=Path)
    packing.add_argument("--profile", default="release", help="dev is quicker, for a rehearsal")
    running = actions.add_parser("run")
    known = stages(False, 1)
    limits = ", ".join(f"{name} ({it.seconds} s)" for name, it in known.items())
    running.add_argument("stages", nargs="*", metavar="STAGE", help=f"by default all: {limits}")
    running.add_argument("-o", "--out", type=Path, required=True)
    running.add_argument("--rehearse", action="store_true")
    a = p.parse_args()
    if a.action == "pack":
        return pack(a.kit, a.profile)
    if unknown := set(a.stages) - set(known):
        p.error(f"no stage is called {min(unknown)}; choose from {', '.join(known)}")
    sys.exit(not run(a.stages or list(known), a.rehearse, a.out))


if __name__ == "__main__":
    main()
