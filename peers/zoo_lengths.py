#!/usr/bin/env python3
"""Trains the zoo's BERT on 50 batches of different lengths, through shardwise and in eager PyTorch.

The two take turns, so that the machine's drift falls on both. All tracing and planning is counted.
"""

import argparse
import copy
import dataclasses
import random
import time

import torch
import zoo
from zoo_steps import OURS, make_optimizer, make_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--way", choices=OURS, default="step")
    ours = parser.parse_args().way
    case = zoo.bert(small=False)
    cases = {ours: case, "eager": dataclasses.replace(case, model=copy.deepcopy(case.model))}
    steps, seconds = {}, {}
    for way, own in cases.items():
        start = time.perf_counter()
        steps[way] = make_step(way, own, make_optimizer(own, 1e-5), "f32")
        seconds[way] = time.perf_counter() - start
    for length in random.Random(0).sample(range(16, 129), 50):
        batch = *zoo.padded_tokens(4, length, 30000), torch.randint(2, (4,))
        for way, step in steps.items():
            start = time.perf_counter()
            step(*batch).item()
            seconds[way] += time.perf_counter() - start
    total, theirs = seconds.values()
    print(f"{ours} {total:.1f} s, eager {theirs:.1f} s, {theirs / total:.2f}x")


if __name__ == "__main__":
    main()
