#!/usr/bin/env python3
"""Holds Othello's nets to their twins in PyTorch.

    othello.py parity    the embedded NNUE's and a new ResNet's evaluations, along a random game
    othello.py race      a ResNet's self-play, search included, against PyTorch on the net alone

In the race PyTorch has batch norm folded in, and gets its fastest way: eager or compiled, in f32 or
bf16, as one process on all cores or as one process on each. Its rounds alternate with ours.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import twins
from othello_rules import OTHER, Board
from safetensors.torch import load_file
from torch import nn

EMBEDDED = Path(__file__).parent.parent / "crates/othello/assets/default.safetensors"
SECONDS = 5
SIGN = {"black": 1, "white": -1}
PATTERNS = [
    "a1 b1 c1 d1 e1 f1 g1 h1",
    "a2 b2 c2 d2 e2 f2 g2 h2",
    "a3 b3 c3 d3 e3 f3 g3 h3",
    "a4 b4 c4 d4 e4 f4 g4 h4",
    "a1 b1 c1 a2 b2 c2 a3 b3 c3",
    "a1 b1 c1 d1 a2 b2 c2 d2",
    "h1 g1 f1 e1 h2 g2 f2 e2",
    "c1 d1 e1 f1 c2 d2 e2 f2",
    "a1 b2 c3 d4 e5 f6 g7 h8",
    "a1 b1 c2 d3 e4 f5 g6 h7",
    "b1 c1 d2 e3 f4 g5 h6 h7",
    "d1 e2 f3 g4 h5 f1 g2 h3",
]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in "12")
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + x).relu()


class Resnet(nn.Module):
    def __init__(self, blocks: int = 5, width: int = 48) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(blocks)))
        self.squares, self.value = nn.Conv2d(width, 2, 1), nn.Conv2d(width, 32, 1)
        self.outcome = nn.Linear(32, 2)
        self.eval()

    def forward(self, planes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.blocks(self.bn(self.conv(planes)).relu())
        return self.squares(x)[:, 0].flatten(1), self.outcome(self.value(x).relu().mean((2, 3)))


class Nnue:
    def __init__(self, path: Path = EMBEDDED) -> None:
        tensors = load_file(path).items()
        self.weights = {name: it / 128 if it.dtype == torch.int8 else it for name, it in tensors}

    def lead(self, board: Board, colour: str) -> float:
        """The final lead of `colour`, which is to move, in discs."""
        moves, replies = (len(board.moves(it)) for it in (colour, OTHER[colour]))
        if not moves:
            return -self.lead(board, OTHER[colour])
        weights, stage = self.weights, 64 - len(board.discs)
        digit = {None: 0, colour: 1, OTHER[colour]: 2}
        grid = torch.tensor([digit[board.discs.get(it)] for it in board.squares.values()])
        pooled = torch.zeros(())
        for turns in range(4):
            view, total = grid.reshape(8, 8).rot90(turns), weights["stage.bias"][stage]
            for number, names in enumerate(PATTERNS):
                digits = (view[board.squares[it]] for it in names.upper().split())
                row = sum(int(it) * 3**place for place, it in enumerate(digits))
                total = total + weights[f"patterns.{number}"][row]
            pooled = pooled + total.clamp(0, 1).square()
        hidden = pooled @ weights["hidden.weight"] + weights["stage.hidden"][stage]
        hidden = hidden + weights["moves"][moves] + weights["replies"][replies]
        output = (weights["stage.output"][stage] + weights["output.weight"]).reshape(2, -1)
        return 16 * float(hidden.relu() @ output[0])


def images_of(board: Board, colour: str) -> torch.Tensor:
    """The net's input under all eight symmetries, as shardwise evaluates any one of them."""
    empties, moves = 64 - len(board.discs), [board.moves(it) for it in (colour, OTHER[colour])]
    rows = [
        [board.discs.get(square) == it for it in (colour, OTHER[colour], None)]
        + [name in moves[0], name in moves[1], empties / 64, empties % 2, 1]
        for name, square in board.squares.items()
    ]
    planes = torch.tensor(rows, dtype=torch.float32).T.reshape(8, 8, 8)
    return torch.stack([it.rot90(k, (1, 2)) for it in (planes, planes.mT) for k in range(4)])


def evaluations(player: object) -> list[tuple[Board, str, dict]]:
    """Along a random game: the board, the side to move, and what `player` says with no search."""
    board, colour, rng = Board(), "black", random.Random(0)
    commands, positions = "", []
    while len(board.discs) < 58:
        if moves := board.moves(colour):
            positions.append((copy.deepcopy(board), colour))
            commands += "shardwise-evaluate\n"
        move = rng.choice(moves or ["pass"])
        board.play(colour, move)
        commands += f"play {colour} {move}\n"
        colour = OTHER[colour]
    flags = "--sims 0 --exact 0 --precision f32".split()
    engine = [twins.BINARY, "othello", "gtp", str(player), *flags]
    replies = subprocess.check_output(engine, input=commands, text=True).split("\n\n")
    found = [json.loads(reply[2:]) for reply in replies if "{" in reply]
    return [(*position, it) for position, it in zip(positions, found, strict=True)]


def nnue_error(twin: Nnue, board: Board, colour: str, found: dict) -> float:
    """In discs. With no simulations it takes the move whose board it likes best."""

    def after(move: str) -> float:
        later = copy.deepcopy(board)
        later.play(colour, move)
        return -twin.lead(later, OTHER[colour])

    return abs(max(map(after, board.moves(colour))) - SIGN[colour] * found["lead"])


def resnet_error(twin: Resnet, board: Board, colour: str, found: dict) -> float:
    outcome = twin(images_of(board, colour))[1] * SIGN[colour]
    images = torch.stack([outcome[:, 0].tanh(), outcome[:, 1]], 1)
    return (images - torch.tensor([found["value"], found["lead"] / 32])).abs().amax(1).min().item()


def parity() -> None:
    nnue, resnet = Nnue(), Resnet(2, 16)
    error = max(nnue_error(nnue, *it) for it in evaluations("default"))
    print(f"the NNUE's integers are within {error:.2f} discs")
    assert error < 0.5
    with tempfile.TemporaryDirectory() as run:
        flags = "--blocks 2 --channels 16 --sims 2 --games 400 --out".split()
        twins.shardwise("othello", "train", *flags, run)
        resnet.load_state_dict(load_file(Path(run, "model.safetensors")))
        error = max(resnet_error(resnet, *it) for it in evaluations(run))
    print(f"the ResNet's largest error is {error:.1e}")
    assert error < 1e-3


@torch.no_grad()
def torch_rate(variant: str, precision: str, threads: int, batch: int, start: float) -> float:
    torch.set_num_threads(threads)
    kind = torch.bfloat16 if precision == "bf16" else torch.float32
    planes = torch.rand(batch, 8, 8, 8).to(kind, memory_format=torch.channels_last)
    net = Resnet()
    for owner, number in [(net, ""), *((block, it) for block in net.blocks for it in "12")]:
        conv, norm = getattr(owner, f"conv{number}"), getattr(owner, f"bn{number}")
        setattr(owner, f"conv{number}", nn.utils.fuse_conv_bn_eval(conv, norm))
        setattr(owner, f"bn{number}", nn.Identity())
    net.to(kind, memory_format=torch.channels_last)
    if variant == "compiled":
        net = torch.compile(net, options={"freezing": True})
    for _ in range(20):
        net(planes)
    time.sleep(max(start - time.time(), 0))
    began, count = time.perf_counter(), 0
    while time.perf_counter() < began + SECONDS:
        net(planes)
        count += batch
    return count / (time.perf_counter() - began)


def race(batch: int) -> None:
    cores = len(os.sched_getaffinity(0))
    os.environ |= twins.warm_allocator()
    precisions = ["f32", "bf16"] if "bf16" in Path("/proc/cpuinfo").read_text() else ["f32"]
    with multiprocessing.get_context("spawn").Pool(cores) as pool:

        def theirs(variant: str, precision: str, processes: int) -> float:
            job = (variant, precision, cores // processes, batch, time.time() + 3)
            return sum(pool.starmap(torch_rate, [job] * processes, chunksize=1))

        ways = [(v, p, n) for v in ("eager", "compiled") for p in precisions for n in {1, cores}]
        # The first run of each compiles, so its processes may not overlap.
        rates = {way: [theirs(*way) for _ in range(2)][1] for way in ways}
        for way, rate in rates.items():
            print(*way, f"processes: {rate:.0f} positions/s")
        best, ratios = max(rates, key=lambda way: rates[way]), []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as run:
                flags = ["--games", batch * cores * 5, "--batch-size", batch, "--out", run]
                result = twins.shardwise("othello", "train", "--net", "resnet", *flags)
                ours = result["evaluations_per_second"]
            ratios.append(ours / (rate := theirs(*best)))
            print(f"self-play {ours:.0f}/s, PyTorch {rate:.0f}/s")
    print(f"ratio {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["parity", "race"])
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    parity() if arguments.what == "parity" else race(arguments.batch_size)
