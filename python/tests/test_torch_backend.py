"""`torch.compile(backend="shardwise")` against eager PyTorch, in the loops that users write."""

import copy
import gc
import multiprocessing
import subprocess
import sys
import weakref

import pytest
import torch
from shardwise._torch import runtime
from shardwise.torch import compile_step, explain
from test_torch_semantics import WRITES, Reversal, linear
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_twins import Words, assert_close, classify, convnet, images, sentences, sgd


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def agree(model, loop, tolerance=2e-5, **options):
    """Runs `loop` on a model and on its compiled copy. Returns what shardwise says of the second
    run.
    """
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    theirs = loop(model)
    torch.manual_seed(1)
    told = explain(loop, torch.compile(twin, backend="shardwise", **options))
    assert_close(told.result, theirs, tolerance)
    assert_close(twin.state_dict(), model.state_dict(), tolerance)
    assert_close(*([it.grad for it in each.parameters()] for each in (twin, model)), tolerance)
    assert told.units
    return told


def training(batch_of):
    def loop(model):
        optimizer = sgd(model)
        for size in (6, 6, 4, 5, 1):
            loss = classify(model, *batch_of(size))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            return loss, model.eval()(batch_of(3)[0])

    return loop


def test_a_loop_trains_and_evaluates():
    assert not agree(convnet(), training(images)).left_to_pytorch


@pytest.mark.parametrize("dynamic", [None, True])
def test_lengths_vary(dynamic):
    def loop(model):
        for size in (3, 5, 4):
            classify(model, *sentences(size, size + 4)).backward()

    assert not agree(Words(), loop, dynamic=dynamic).left_to_pytorch


def test_gradients_accumulate_while_they_lie_in_an_arena():
    def loop(model):
        for _ in range(3):
            model(torch.randn(2, 200)).square().mean().backward()
        kept = [it.grad for it in model.parameters()]
        model.zero_grad()
        model(torch.randn(2, 200)).sum().backward()
        return kept

    agree(nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 200)), loop)


@pytest.fixture
def retired(monkeypatch):
    """Counts the arenas that a fresh runtime gives up."""
    gc.collect()
    retire, retired = runtime.Arena.retire, []
    monkeypatch.setattr(runtime.Arena, "retire", lambda *it: retired.append(retire(*it)))
    monkeypatch.setattr(runtime, "_runtimes", weakref.WeakValueDictionary())
    return retired


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_arena_that_small_gradients_block_is_given_up_once(retired, accumulates):
    def loop(model):
        for step in range(6):
            if not accumulates or step == 3:
                sums = [it.grad.clone() for it in model.parameters() if it.grad is not None]
                model.zero_grad()
            model(torch.randn(3000, 150)).square().mean().backward()
        return sums

    agree(nn.Sequential(nn.Linear(150, 150), nn.Tanh(), nn.Linear(150, 150)), loop)
    assert len(retired) == accumulates


def test_a_gradient_outlives_its_step_without_the_activations(retired):
    model = nn.Sequential(nn.Linear(150, 150), nn.Tanh(), nn.Linear(150, 150))
    optimizer = torch.optim.RMSprop(model.parameters())
    step = compile_step(lambda it, x: it(x).square().mean(), model, optimizer)
    step(torch.randn(3000, 150))
    before = model[0].weight.grad.clone()
    del step
    gc.collect()
    assert len(retired) == 1 and not runtime._runtimes
    assert torch.equal(model[0].weight.grad, before)


def test_two_forward_passes_share_a_backward_pass():
    def loop(model):
        x = images()[0].requires_grad_()
        (model(x) * model(images()[0].requires_grad_())).mean().backward()
        return x.grad

    agree(convnet(), loop)


def test_a_graph_can_be_retained():
    def loop(model):
        y = model(images()[0])
        y[:, 0].mean().backward(retain_graph=True)
        y.square().mean().backward()
        with pytest.raises(RuntimeError):
            y.sum().backward()

    agree(convnet(), loop)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    model = convnet()
    y = torch.compile(model, backend="shardwise")(images()[0])
    with torch.no_grad():
        model[-1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_its_types(dtype):
    def loop(model):
        x, y = images()
        with torch.autocast("cpu", dtype):
            logits = model(x)
        assert logits.dtype == dtype
        nn.functional.cross_entropy(logits.float(), y).backward()
        return logits

    assert not agree(convnet(), loop, 1e-2).left_to_pytorch


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = linear(), function, linear()

    def forward(self, x):
        y = self.function(self.first(x)).sin()
        return self.last(x * y.mean().float())


def twice(model):
    for x in torch.randn(2, 4, 6):
        result = model(x)
        result.square().mean().backward()
    return result


def broken(y):
    row = y[0]
    torch._dynamo.graph_break()
    row.mul_(2)
    y.relu_()
    torch._dynamo.graph_break()
    return y + row


def exempt(y):
    with torch.no_grad():
        scale = y.lgamma().tanh()
    return y * scale


@pytest.mark.parametrize(
    "function", [*WRITES, broken, lambda y: y[y > 0], lambda y: y * y.sum().item()]
)
def test_views_writes_and_breaks(function):
    agree(Around(function), twice)


@pytest.mark.parametrize(
    "function, named",
    [
        (lambda y: torch.fft.irfft(torch.fft.rfft(y) * 2), "fft"),
        (lambda y: y[:, 1:].lgamma_() + y[:, :5], "lgamma"),
        (lambda y: y.double().exp(), "float64"),
        (exempt, "lgamma"),
        (lambda y: Reversal.apply(y * 2), "autograd_function_apply"),
    ],
)
def test_pytorch_runs_only_what_cannot_be_imported(function, named):
    told = agree(Around(function), twice)
    assert named in " ".join(told.left_to_pytorch) and __file__ in " ".join(told.left_to_pytorch)
    assert told.imported["linear"] >= 2


def test_a_checkpointed_block_runs_on_the_engine():
    told = agree(Around(lambda y: checkpoint(torch.erf, y, use_reentrant=False)), twice)
    assert told.imported["erf"] == 2


def test_saved_tensor_hooks_see_the_activations():
    def loop(model):
        x, held = torch.randn(4, 6), len(runtime.Lease.BY_ADDRESS)
        loss = checkpoint(model, x, use_reentrant=False).sum()
        assert len(runtime.Lease.BY_ADDRESS) <= held
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda it: it):
            (loss + model(x).square().sum()).backward()

    agree(Around(torch.tanh), loop)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = linear(), linear()

    def forward(self, x):
        with torch.enable_grad():
            return self.used(x), self.unused(x)


def test_an_unused_result_leaves_no_gradient():
    def loop(model):
        with torch.no_grad():
            used, _ = model(torch.randn(4, 6))
        used.sum().backward()

    agree(Heads(), loop)


def test_a_write_through_an_alias_of_a_weight_is_seen():
    model, x = linear(), torch.randn(4, 6)
    compiled = torch.compile(lambda row: model(x + row.zero_()), backend="shardwise")
    assert_close(compiled(model.weight.detach()[0]), model(x))


def test_a_forked_process_can_run_a_model():
    model, x = torch.compile(linear(), backend="shardwise"), torch.randn(4, 6)
    model(x)
    child = multiprocessing.get_context("fork").Process(target=model, args=(x,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="index 50"):
        torch.compile(Words(), backend="shardwise")(torch.full((2, 3), 50))


def test_integers_past_32_bits_are_left_to_pytorch():
    hashed = torch.compile(lambda ids: ids * 1_000_003 % 11, backend="shardwise")
    for largest in (5, 2**20, 2**40):
        ids = torch.tensor([1, largest])
        assert torch.equal(hashed(ids), ids * 1_000_003 % 11)


def test_the_cuda_back_end_runs_both_passes_on_its_stand_in(monkeypatch):
    monkeypatch.setitem(runtime.DEVICES, "cpu", "cuda-stand-in")
    agree(Around(torch.tanh), twice)


def test_it_needs_no_import():
    code = "import torch; torch.compile(lambda x: x + 1, backend='shardwise')(torch.ones(1))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("order", ["shardwise, accelerate", "accelerate, shardwise"])
def test_accelerate_accepts_it(order):
    options = "accelerate.utils.TorchDynamoPlugin(backend='shardwise').to_kwargs()"
    code = f"import {order}; assert {options}['backend'] == 'shardwise'"
    subprocess.run([sys.executable, "-c", code], check=True)
