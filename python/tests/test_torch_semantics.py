"""Nothing that a function does may differ in silence: it has PyTorch's effect, or it is refused."""

import collections
import random
import re
import sysconfig
import types
from pathlib import Path

import numpy as np
import pytest
import shardwise.torch
import torch
from shardwise._torch.aten import listing
from shardwise.torch import UnsupportedError
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_twins import Twins, Words, assert_close, classify, convnet, images, sentences, sgd


def linear():
    torch.manual_seed(0)
    return nn.Linear(6, 6)


def slices(y):
    z = y.clone()
    row = z[1]
    z[:, 2:4] = y[:, :2] * 2
    z[0] += 1
    z.t()[5].mul_(3)
    return z * row


def strided(y):
    z = y * 1
    z[::2, 1::3] = 0.5
    z.view(-1)[3:9].mul_(y[1].detach())
    z.diagonal().add_(y[0, :4])
    return z


def filled(y):
    z = torch.zeros(y.shape[0], 8)
    for column in range(3):
        z[:, column] = y[:, column] ** 2
    z[torch.tensor([0, 2]), torch.tensor([7, -2])] = y[1, :2]
    z[z > 0.3] = -1.0
    return z


def untracked(y):
    z = y * 2
    z.data.clamp_(-0.3, 0.3)
    with torch.no_grad():
        z.add_(1)
        scale = y.abs().mean()
    return z * scale + y.detach() * y.round()


def recomputed(y):
    return checkpoint(lambda it: it.tanh() * it, y, use_reentrant=False)


def checked_constant(y):
    mask = torch.ones(y.shape[0], y.shape[0]).triu()
    return y * (2 if mask.sum() > 5 and torch.rand([]) >= 0 else 3) * mask[0].tolist()[1]


def stacked(y):
    return torch.einsum("ab,cb->ac", y, y).softmax(0) @ F.normalize(torch.cat([y[:, :0], y], 1))


WRITES = [slices, strided, filled, untracked, recomputed, checked_constant, stacked]


@pytest.mark.parametrize("function", WRITES)
def test_views_writes_and_autograd_modes(function):
    twins = Twins(linear(), lambda model, x: (function(model(x)) + 0.3).sin().mean())
    for _ in range(2):
        twins.step(torch.randn(4, 6))


def test_a_write_to_an_argument_reaches_the_caller():
    model, x = linear(), torch.randn(4, 6)
    doubled = x * 2
    shardwise.torch.compile_step(lambda it, x: it(x.mul_(2)).mean(), model, sgd(model))(x)
    assert_close(x, doubled)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.utils.parametrizations.spectral_norm(linear())
        self.norm = nn.BatchNorm1d(6, momentum=None)
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        y = self.fc(x)
        self.mean = 0.5 * self.mean + y.mean(0).detach()
        self.calls += 1
        self.last = y.detach()
        return (self.norm(y) * self.mean * self.calls + y).sin().mean()


def test_buffers_and_attributes_change_as_in_pytorch():
    twins = Twins(Averaging(), lambda model, x: model(x), tolerance=1e-4)
    for _ in range(4):
        twins.step(torch.randn(5, 6))
        assert_close(*(it.last for it in twins.models), 1e-4)


class Remembering(nn.Module):
    """It has a teacher, a recurrent state, and a list that its hook fills."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = linear(), linear().requires_grad_(False)
        self.lstm, self.state, self.features = nn.LSTM(6, 6), None, []

    def forward(self, x):
        self.features.clear()
        for own, other in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            own.data = own.data * 0.5 + other.data * 0.5
        self.features.append(self.student(x).detach())
        y, state = self.lstm(self.student(x), self.state)
        self.state = tuple(it.detach() for it in state)
        y.data = y.data.round() + 0.5
        return F.mse_loss(y + self.features[0], self.teacher(x))


def test_teachers_and_recurrent_states_carry_over():
    twins = Twins(Remembering(), lambda model, x: model(x))
    for _ in range(5):
        twins.step(torch.randn(5, 6))
        assert_close(*((it.state, it.features) for it in twins.models))
    assert len(twins.traces) == 2


class Centering:
    rate = 0.5

    def __init__(self):
        self.center = torch.zeros(6)

    def __call__(self, model, x):
        y = model(x)
        self.center = self.rate * self.center + y.mean(0).detach()
        return (y - self.center).square().mean()


def test_a_loss_may_keep_a_state_of_its_own(monkeypatch):
    twins, own = Twins(linear(), Centering()), Centering()
    twins.loss_of = own
    for rate in (0.5, 0.5, 0.1):
        monkeypatch.setattr(Centering, "rate", rate)
        twins.step(torch.randn(4, 6))
    assert len(twins.traces) == 2


def test_a_tally_of_traces_causes_none():
    model, tallies, plain = linear(), ([], [0], {"calls": 0}), 0
    listed, boxed, named = tallies

    def loss_of(model, x):
        nonlocal plain
        plain += 1
        boxed[0] += 1
        named["calls"] += 1
        listed.append(1)
        return model(x).mean()

    step = shardwise.torch.compile_step(loss_of, model, sgd(model))
    for rows in (2, 3, 4):
        step(torch.randn(rows, 6))
    assert (plain, *tallies) == (1, [1], [1], {"calls": 1})


def copied_or_not(y):
    copy = y.t().contiguous()
    copy.mul_(2)
    return y + y.squeeze().dim()


def test_a_batch_of_one_may_take_another_path():
    twins = Twins(linear(), lambda model, x: copied_or_not(model(x)).sin().mean())
    for rows in (3, 1, 2, 1):
        twins.step(torch.randn(rows, 6))


def test_parameters_outside_the_optimiser_gather_their_gradients():
    twins = Twins(convnet(), optimizer_of=lambda model: sgd(model[-1]))
    for _ in range(2):
        twins.step(*images())
    assert_close(*(it[0].weight.grad for it in twins.models))


def test_distributions_check_their_arguments_in_the_run():
    def loss_of(model, x, scale):
        normal = torch.distributions.Normal(model(x), scale.float(), validate_args=True)
        return -normal.log_prob(x).mean()

    twins = Twins(linear(), loss_of)
    twins.step(torch.randn(4, 6), torch.tensor([2.0], dtype=torch.float64))
    with pytest.raises(ValueError, match="not valid"):
        twins.compiled(torch.randn(4, 6), torch.tensor([-2.0], dtype=torch.float64))
    twins.check()


WEIGHT = 1.0


def test_a_change_of_a_python_value_takes_effect(monkeypatch):
    settings, listed, weights, offset = types.SimpleNamespace(power=2), [1.0], torch.ones(6), 0.0

    def loss_of(model, x):
        y = (model(x) * weights + offset).abs() ** settings.power
        return y.mean() * WEIGHT * sum(listed) * model.scale / 10

    model = linear()
    model.scale = 1.0
    twins = Twins(model, loss_of)

    def step():
        twins.step(torch.randn(4, 6))
        return len(twins.traces)

    assert (step(), step()) == (1, 1)
    weights[2] = 3
    assert step() == 1
    weights = torch.rand(6)
    assert step() == 1
    offset = 0.5
    assert step() == 2
    settings.power = 3
    assert step() == 3
    listed.append(0.5)
    assert step() == 4
    monkeypatch.setitem(globals(), "WEIGHT", 0.5)
    assert step() == 5
    for it in twins.models:
        it.scale = 2.0
    assert step() == 6
    for it in twins.models:
        it.register_forward_hook(lambda module, inputs, y: y * 2)
    assert (step(), step()) == (7, 7)


INSTALLED = """
class Settings(dict):
    def get(self, key):
        return self[key]

WEIGHT, SETTINGS = 1.0, Settings(power=2)

def loss_of(model, x):
    return WEIGHT * (model(x) ** SETTINGS.get("power")).mean() / 10
"""


def test_the_globals_of_an_installed_package_are_watched_too():
    package = {}
    exec(compile(INSTALLED, f"{sysconfig.get_path('purelib')}/project/loss.py", "exec"), package)
    twins = Twins(linear(), package["loss_of"])
    for weight, power in [(1.0, 2), (1.0, 2), (0.5, 2), (0.5, 3)]:
        package["WEIGHT"], package["SETTINGS"]["power"] = weight, power
        twins.step(torch.randn(4, 6))
    assert len(twins.traces) == 3


def test_python_that_counts_or_draws_runs_for_each_step():
    def counting(model, x):
        model.calls += 1
        return model(x).mean() * model.calls

    model = linear()
    model.calls = 0
    twins = Twins(model, counting)
    with pytest.warns(UserWarning, match="changes `calls`"):
        for _ in range(9):
            twins.step(torch.randn(4, 6))

    generator = np.random.default_rng(0)
    for draw in (random.random, lambda: generator.random(), lambda: float(torch.rand([]))):
        step = shardwise.torch.compile_step(
            lambda it, x, draw: (it(x).mean(), draw()), model, sgd(model)
        )
        assert len({step(torch.randn(4, 6), draw)[1] for _ in range(3)}) == 3


@pytest.mark.parametrize("bad", [50, -1, 2**40])
def test_a_bad_token_is_an_error_and_changes_nothing(bad):
    twins = Twins(Words(), optimizer_of=lambda it: torch.optim.AdamW(it.parameters(), eps=1e-4))
    twins.step(*sentences())
    for which in (0, 1):
        batch = sentences()
        batch[which][1, 0] = bad
        with pytest.raises(OverflowError if bad > 2**31 else IndexError, match=str(bad)):
            twins.compiled(*batch)
    twins.step(*sentences())


def test_a_refused_batch_leaves_the_running_statistics():
    twins = Twins(convnet())
    with pytest.raises(IndexError, match="index 5 is out of range"):
        twins.compiled(images()[0], torch.full((6,), 5))
    twins.check()


@pytest.mark.parametrize(
    "function, error",
    [
        (lambda y, ids: y[:, ids], IndexError),
        (lambda y, ids: y[:, -ids - 1], IndexError),
        (lambda y, ids: y * F.one_hot(ids, 6).sum(), IndexError),
        (lambda y, ids: y * (ids * 2**29 % 7).sum(), OverflowError),
        (lambda y, ids: torch._assert_async(ids.max() < 6) or y, RuntimeError),
        (lambda y, ids: y * (7 // (ids - 6)).sum(), ZeroDivisionError),
    ],
)
def test_integers_that_would_go_wrong_are_errors(function, error):
    twins = Twins(linear(), lambda model, x, ids: function(model(x), ids).mean())
    twins.step(torch.randn(4, 6), torch.tensor([1, 3]))
    with pytest.raises(error, match=f"{Path(__file__).name}:"):
        twins.compiled(torch.randn(4, 6), torch.tensor([1, 6]))
    twins.check()


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    "function, named",
    [
        (lambda y: torch.fft.rfft(y).abs(), "fft_rfft"),
        (lambda y: y.lgamma(), "lgamma"),
        (lambda y: y[y > 0], "index"),
        (lambda y: y * y.sum().item(), "elements"),
        (lambda y: y if y.sum() > 0 else -y, "elements"),
        (lambda y: y.double(), "float64"),
        (lambda y: Reversal.apply(y), "Reversal"),
        (lambda y: y.register_hook(print) and y, "register_hook"),
    ],
)
def test_a_refusal_names_the_op_the_line_and_the_remedy(function, named):
    twins = Twins(linear(), lambda model, x: function(model(x)).mean())
    with pytest.raises(UnsupportedError) as raised:
        twins.compiled(torch.randn(4, 6))
    line = f"{Path(__file__).name}:{function.__code__.co_firstlineno}"
    assert all(it in str(raised.value) for it in (named, line, 'backend="shardwise"')), raised.value
    twins.check()


def test_what_would_lose_a_gradient_is_refused():
    model, x = linear(), torch.randn(4, 6)
    outside = model.weight * 2

    def step(loss_of, *args):
        shardwise.torch.compile_step(loss_of, model, sgd(model))(*args)

    with pytest.raises(UnsupportedError, match="computed outside"):
        step(lambda it, x: (it(x) @ outside).mean(), x)
    with pytest.raises(ValueError, match="requires a gradient"):
        step(lambda it, x: it(x).mean(), model(x))
    with pytest.raises(ValueError, match="shape"):
        step(lambda it, x: it(x), x)
    with pytest.raises(UnsupportedError, match="requires_grad"):
        step(lambda it, x: (it.requires_grad_(False)(x) + it.requires_grad_()(x)).mean(), x)
    with pytest.raises(UnsupportedError, match="shares its memory"):
        step(lambda it, a, b: it(a.mul_(2) + b).mean(), x, x)
    model.bias.data = model.weight.data[0]
    with pytest.raises(UnsupportedError, match="share their memory"):
        step(lambda it, x: it(x).mean(), x)
    model.weight.register_hook(print)
    with pytest.raises(UnsupportedError, match="hook on `weight`"):
        step(lambda it, x: it(x).mean(), x)


def test_a_tensor_that_outlives_its_trace_says_so():
    model, kept = convnet(), collections.deque()

    def loss_of(model, x, y):
        kept.append(classify(model, x, y))
        return kept[-1]

    shardwise.torch.compile_step(loss_of, model, sgd(model))(*images())
    with pytest.raises(RuntimeError, match="return it instead"):
        kept[0] + 1


def test_the_manual_lists_the_ops():
    manual = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    assert listing() in re.sub(r"\n(?!\n|-)", " ", manual), listing()
