"""One training step of a zoo case, in each of the ways that a PyTorch user could run it."""

from collections.abc import Callable
from typing import Any

import torch
from zoo import Case

PEERS = ("eager", "channels-last", "compiled")
OURS = ("backend", "step")
Step = Callable[..., torch.Tensor]


def make_optimizer(case: Case, rate: float) -> torch.optim.Optimizer:
    trained = [p for p in case.model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0},
    ]
    groups = [group for group in groups if group["params"]]
    if case.adamw:  # a large epsilon keeps the rounding of a zero gradient from becoming a step
        return torch.optim.AdamW(groups, rate, eps=1e-4, fused=True)
    return torch.optim.SGD(groups, rate, momentum=0.9, fused=True)


def make_step(
    way: str, case: Case, optimizer: torch.optim.Optimizer, precision: str, **options: Any
) -> Step:
    if way == "step":
        import shardwise.torch

        return shardwise.torch.compile_step(
            case.loss, case.model, optimizer, precision=precision, **options
        )
    loss_of = case.loss
    if way == "compiled":
        loss_of = torch.compile(loss_of)
    elif way == "backend":
        torch._dynamo.config.allow_rnn = True
        loss_of = torch.compile(loss_of, backend="shardwise")

    def step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(case.model, *batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
