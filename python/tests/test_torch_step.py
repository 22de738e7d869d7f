"""`compile_step` against eager PyTorch: optimisers, the user's own model, sizes and arguments."""

import copy
import dataclasses
import io
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import shardwise.torch
import torch
from shardwise._torch import cache, runtime
from torch import nn, optim
from torch.nn import functional as F
from torch_twins import Twins, Words, assert_close, classify, convnet, images, sentences, sgd


def groups(model):
    matrices, vectors = (
        [it for it in model.parameters() if (it.ndim > 1) == is_matrix]
        for is_matrix in (True, False)
    )
    return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "lr": 0.003}]


FUSED = {
    "plain sgd": lambda model: optim.SGD(groups(model), 0.1),
    "nesterov": lambda model: optim.SGD(groups(model), 0.1, momentum=0.8, nesterov=True),
    "maximize": lambda model: optim.SGD(groups(model), 0.01, momentum=0.8, maximize=True),
    "adam": lambda model: optim.Adam(groups(model), 0.01, betas=(0.8, 0.9), eps=1e-4),
    "adamw": lambda model: optim.AdamW(groups(model), 0.01, eps=1e-4, fused=True),
}
OTHERS = {
    "amsgrad": lambda model: optim.Adam(groups(model), 0.01, eps=1e-4, amsgrad=True),
    "dampening": lambda model: optim.SGD(groups(model), 0.1, momentum=0.8, dampening=0.5),
    "rmsprop": lambda model: optim.RMSprop(groups(model), 0.001, eps=1e-4),
    "lbfgs": lambda model: optim.LBFGS(model.parameters(), 0.1, max_iter=2),
}


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_an_optimiser_takes_its_own_steps(name, clip):
    twins = Twins(convnet(), optimizer_of=(FUSED | OTHERS)[name], clip=clip, tolerance=2e-4)
    for _ in range(3):
        twins.step(*images())
    ours, theirs = ([it.grad for it in model.parameters()] for model in twins.models)
    assert_close(ours, theirs if name in OTHERS else [None] * len(theirs), 2e-4)
    if name != "lbfgs":
        assert_close(*(it.state_dict()["state"] for it in twins.optimizers), 2e-4)


@pytest.mark.parametrize("name", ["nesterov", "adamw"])
def test_a_scheduler_needs_no_new_plan(name):
    twins = Twins(convnet(), optimizer_of=FUSED[name], tolerance=1e-4)
    schedules = [optim.lr_scheduler.OneCycleLR(it, 0.05, total_steps=8) for it in twins.optimizers]
    with warnings.catch_warnings(action="error"):
        for _ in range(6):
            twins.step(*images())
            for schedule in schedules:
                schedule.step()
    assert len(twins.compiled._cache.plans) == 1


def test_a_wrapped_step_is_called():
    def clamping(model):
        optimizer = sgd(model)
        own = optimizer.step
        optimizer.step = lambda *closure: (own(*closure), model[0].weight.data.clamp_(-0.1, 0.1))
        return optimizer

    Twins(convnet(), optimizer_of=clamping).step(*images())


def test_a_change_of_weight_decay_takes_effect():
    twins = Twins(convnet(), optimizer_of=FUSED["adamw"], tolerance=1e-4)
    for decay in (0.0, 3.0):
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["weight_decay"] = decay
        twins.step(*images())


def test_the_model_and_the_optimiser_stay_the_users():
    twins = Twins(convnet(), optimizer_of=FUSED["adam"], tolerance=1e-4)
    model, x = twins.models[0], images()[0]
    twins.step(*images())
    assert all(it.is_contiguous() for it in model.state_dict().values())
    file = io.BytesIO()
    torch.save([model.state_dict(), twins.optimizers[0].state_dict()], file)

    twins.step(*images())
    assert_close(*(it.eval()(x) for it in twins.models), 1e-4)
    twins.step(*images())  # with the running statistics
    for it, optimizer in zip(twins.models, twins.optimizers, strict=True):
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        it.train().load_state_dict(weights)
        optimizer.load_state_dict(state)
    twins.step(*images())
    assert len(twins.traces) == 2

    for is_trained in (False, True):
        for it in twins.models:
            it[0].requires_grad_(is_trained)
        twins.step(*images())
    for it in twins.models:
        it.to(memory_format=torch.channels_last)
        it[-1].weight.data = it[-1].weight.data * 2
    twins.step(*images())


def test_nothing_is_computed_for_frozen_layers():
    model = convnet()
    model[:4].requires_grad_(False)
    told = shardwise.torch.explain(
        shardwise.torch.compile_step(classify, model, sgd(model)), *images()
    )
    assert [it.layer for it in told.units if it.backward and it.flops] == ["6"]
    assert told.imported["conv2d"] == 2 and "conv" in str(told)


def test_a_budget_recomputes_to_the_same_weights_or_refuses():
    torch.manual_seed(0)
    layers = [it for _ in range(16) for it in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    batch = torch.randn(16_384, 64), torch.randint(64, (16_384,))
    # Each layer keeps 4 MB for the backward pass.
    roomy, tight, hopeless = (
        Twins(torch.nn.Sequential(*copy.deepcopy(layers)), memory=it) for it in (None, 0.05, 0.005)
    )
    for twins in roomy, tight:
        works = [it.work for it in shardwise.torch.explain(twins.compiled, *batch).units]
        assert any(it.endswith("again") for it in works) == (twins is tight)
    assert_close(*(it.models[0].state_dict() for it in (roomy, tight)), tolerance=0)
    with pytest.raises(MemoryError, match="no way of saving fits it in 5.0 MB"):
        hopeless.compiled(*batch)


def test_a_budget_recomputes_recurrent_layers_to_the_same_weights():
    def loss_of(model, x):
        return model(x)[0].square().mean()

    torch.manual_seed(0)
    x = torch.randn(12, 1024, 32)
    models = [model := torch.nn.LSTM(32, 32, 6, bidirectional=True), copy.deepcopy(model)]
    for model, memory in zip(models, (None, 0.09), strict=True):
        step = shardwise.torch.compile_step(loss_of, model, sgd(model), memory=memory)
        works = [it.work for it in shardwise.torch.explain(step, x).units]
        assert any(it.endswith("again") for it in works) == bool(memory)
    assert_close(*(it.state_dict() for it in models), tolerance=0)


@pytest.mark.parametrize("loss_of", [lambda x, y: x.sum(), torch.nn.CrossEntropyLoss()])
def test_a_function_that_does_not_take_the_model_is_told_how_it_is_called(loss_of):
    model = torch.nn.Linear(3, 2)
    step = shardwise.torch.compile_step(loss_of, model, sgd(model))
    with pytest.raises(TypeError, match=r"def loss_of\(model, x, y\)"):
        step(torch.randn(4, 3), torch.randint(2, (4,)))


def test_new_sizes_are_planned_and_not_traced():
    twins = Twins(Words())
    for count, length in [(4, 9), (3, 9), (4, 17), (1, 2), (7, 1), (4, 9)]:
        twins.step(*sentences(count, length))
    assert (len(twins.traces), len(twins.compiled._cache.plans)) == (1, 5)
    with pytest.raises(RuntimeError, match="size|broadcast"):
        twins.compiled(*sentences(2, 41))
    twins.check()


def test_the_plans_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_PLANNED_OPS", 400)
    twins = Twins(convnet())
    for count in range(2, 12):
        twins.step(*images(count, side=count + 2))
    assert (len(twins.traces), len(twins.compiled._cache.plans)) == (1, 3)


def test_a_trace_in_steady_use_outlasts_newer_ones(monkeypatch):
    monkeypatch.setattr(cache, "MOST_TRACES", 2)
    twins = Twins(convnet(), lambda model, x, y, weight: weight * classify(model, x, y))
    for weight in [1.0, 0.5, 1.0, 0.25, 1.0]:
        twins.step(*images(), weight)
    assert len(twins.traces) == 3


def test_python_that_reads_a_size_gets_the_right_path():
    def loss_of(model, x, y):
        scale = {2: 0.5}.get(x.shape[2] // 4, 1.0) if x.shape[0] > 4 else 2 / x.shape[0]
        return classify(model, x[:, :, :9], y) * scale + sum(it.mean() for it in x.unbind(3))

    twins = Twins(convnet(), loss_of)
    for count, side in [(3, 8), (4, 8), (4, 12), (6, 8), (6, 12), (3, 8)]:
        twins.step(*images(count, side))


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extra: dict


def test_arguments_and_results_may_be_nested():
    def loss_of(model, batch, *, weight):
        logits, y = model(batch.x), batch.extra["labels"][0]
        right = (logits.argmax(1) == y).sum()
        big = y * 100_000_001 - 7
        loss = F.cross_entropy(logits, y) * weight
        return {"right": right, "loss": loss, "more": (logits, big, y > 1, batch.x.shape[0])}

    twins = Twins(convnet(), loss_of)
    for count, weight in [
        (6, 1.0),
        (4, 1.0),
        (4, 0.5),
        (4, torch.tensor(2.0)),
        (4, torch.tensor(3.0)),
    ]:
        x, y = images(count)
        twins.step(Batch(x, {"labels": [y]}), weight=weight)
    assert len(twins.traces) == 3


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.dropout = nn.Parameter(torch.ones(200, 100)), nn.Dropout(0.25)

    def forward(self):
        channels = F.dropout1d(self.weight.detach(), 0.5)
        draws = torch.rand(20_000), torch.randn(20_000), torch.randint(2, 6, (20_000,))
        kept = self.dropout(self.weight)
        return (
            kept.sum(),
            kept,
            channels,
            *draws,
            torch.empty(20_000).exponential_(2),
            torch.randperm(50),
        )


def test_random_numbers_follow_the_seed_and_their_distributions():
    def run(seed):
        torch.manual_seed(seed)
        model = Dropping()
        step = shardwise.torch.compile_step(
            lambda it: it(), model, optim.SGD(model.parameters(), 0.3)
        )
        first = step()
        # The gradient has the forward pass's mask.
        assert_close(model.weight.detach(), 1 - 0.3 * first[1])
        return first, step()

    (_, kept, channels, uniform, normal, integers, waits, order), second = run(1)
    assert_close(kept.unique(), torch.tensor([0, 4 / 3]))
    assert abs((kept == 0).float().mean() - 0.25) < 0.02
    assert (channels == channels[:, :1]).all() and 70 < (channels[:, 0] == 2).sum() < 130
    assert abs(uniform.mean() - 0.5) < 0.01 and abs(normal.std() - 1) < 0.02
    assert (integers.bincount()[2:] - 5000).abs().max() < 300
    assert abs(waits.mean() - 0.5) < 0.02 and waits.min() > 0
    assert torch.equal(order.sort().values, torch.arange(50)) and (order.diff() < 0).sum() > 15
    assert not torch.equal(kept == 0, second[1] == 0)
    assert torch.equal(run(1)[0][1], kept) and not torch.equal(run(2)[0][1], kept)


def test_bf16_is_near_autocast_and_keeps_what_that_exempts():
    def loss_of(model, x, y):
        with torch.autocast("cpu", enabled=False):
            exact = x.flatten(1) @ x.flatten(1).T
        return classify(model, x, y), exact

    model, (x, y) = convnet(), images()
    with torch.autocast("cpu"):
        theirs = loss_of(copy.deepcopy(model), x, y)
    ours = shardwise.torch.compile_step(loss_of, model, sgd(model), precision="bf16")(x, y)
    assert_close(ours[0], theirs[0], 5e-3)
    assert_close(ours[1], theirs[1])


def test_frozen_weights_stay_in_bf16():
    model, batch = Words(), sentences()
    model.layer.linear1.requires_grad_(False).bfloat16()
    with torch.autocast("cpu"):
        theirs = classify(model, *batch)
    ours = shardwise.torch.compile_step(classify, model, sgd(model), precision="bf16")(*batch)
    assert_close(ours, theirs, 5e-3)


def test_the_cuda_back_end_runs_a_step_on_its_stand_in(monkeypatch):
    monkeypatch.setitem(runtime.DEVICES, "cpu", "cuda-stand-in")
    twins = Twins(convnet(), optimizer_of=FUSED["adamw"], tolerance=1e-4)
    for _ in range(2):
        twins.step(*images())
    with pytest.raises(IndexError):
        twins.compiled(images()[0], torch.full((6,), 5))
    twins.check()


def test_a_step_runs_on_any_thread_and_starts_none():
    twins = Twins(convnet())
    twins.step(*images())
    names = [it.read_text() for it in Path("/proc/self/task").glob("*/comm")]
    assert not any(it.startswith("shardwise-") for it in names)
    thread = threading.Thread(target=twins.compiled, args=(batch := images()))
    thread.start()
    thread.join()
    twins.eager(*batch)
    twins.check()


def test_the_package_needs_no_pytorch():
    code = "import sys; sys.modules['torch'] = None; import shardwise; shardwise.train"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_batch_norm_takes_the_mean_out_of_a_gradient_in_bf16():
    """A shift ahead of batch norm changes nothing, so its gradient is only rounding error."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16)
    )
    batch = torch.randn(2, 200_000, 16)

    def loss_of(model, x, y):
        return (model(x) * y).sum()

    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, *batch)
    [theirs] = torch.autograd.grad(loss, model[0].bias)
    optimizer = optim.Adagrad(model.parameters(), 0.0)
    shardwise.torch.compile_step(loss_of, model, optimizer, precision="bf16")(*batch)
    assert model[0].bias.grad.norm() < 2 * theirs.norm()
