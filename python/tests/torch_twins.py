"""A model that trains in shardwise beside its copy in eager PyTorch."""

import copy

import shardwise.torch
import torch
from torch import nn
from torch.nn import functional as F


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def convnet():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(inplace=True),
        nn.Conv2d(8, 6, 1),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 5),
    )


def images(count=6, side=8):
    return torch.randn(count, 3, side, side), torch.randint(5, (count,))


class Words(nn.Module):
    """A transformer whose output layer is its embedding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(50, 32)
        self.places = nn.Parameter(torch.randn(40, 32))
        self.layer = nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True)
        self.out = nn.Linear(32, 50, bias=False)
        self.out.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        return self.out(self.layer(x, src_key_padding_mask=tokens == 0)).transpose(1, 2) / 8


def sentences(count=4, length=9):
    tokens = torch.randint(1, 50, (count, length))
    tokens = tokens * (torch.arange(length) < torch.randint(1, length + 1, (count, 1)))
    return tokens, torch.randint(50, (count, length)).where(tokens > 0, -100)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, rtol=5 * tolerance, atol=tolerance)


class Twins:
    def __init__(self, model, loss_of=classify, optimizer_of=sgd, tolerance=2e-5, **options):
        self.models = model, copy.deepcopy(model)
        self.optimizers = [optimizer_of(it) for it in self.models]
        self.loss_of, self.tolerance, self.clip = loss_of, tolerance, options.get("clip")
        self.traces = []

        def counted(*args, **kwargs):
            # A method, since a list that grows would itself be a reason to trace again.
            count(None)
            return loss_of(*args, **kwargs)

        count = self.traces.append
        self.compiled = shardwise.torch.compile_step(counted, model, self.optimizers[0], **options)

    def eager(self, *args, **kwargs):
        model, optimizer, results = self.models[1], self.optimizers[1], []

        def closure():
            optimizer.zero_grad()
            results.append(self.loss_of(model, *args, **kwargs))
            returned = results[-1]
            loss = returned["loss"] if isinstance(returned, dict) else returned
            loss = loss[0] if isinstance(loss, tuple) else loss
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            return loss

        optimizer.step(closure)
        return results[0]

    def step(self, *args, **kwargs):
        ours = self.compiled(*copy.deepcopy(args), **kwargs)
        assert_close(ours, self.eager(*args, **kwargs), self.tolerance)
        self.check()
        return ours

    def check(self):
        assert_close(*(it.state_dict() for it in self.models), self.tolerance)
