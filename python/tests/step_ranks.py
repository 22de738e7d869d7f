"""One rank of a test: trains on its share of each batch, beside eager PyTorch on the whole."""

import copy
import sys
from pathlib import Path

import pytest
import shardwise.torch
import torch
import torch.distributed as dist
from torch import nn
from torch_twins import Twins, Words, assert_close, classify, convnet, images, sentences, sgd


def train(twins, batch_of, shares):
    for counts in shares:
        batch = batch_of(sum(counts[: twins.compiled.world_size]))
        own = [it.split(counts[: twins.compiled.world_size])[twins.compiled.rank] for it in batch]
        assert_close(twins.compiled(*own), twins.eager(*batch), twins.tolerance)
        twins.check()


SHARES = [(2, 2, 2), (3, 1, 2), (2, 0, 3), (2, 2, 2)]


def steps():
    twins = Twins(convnet(), clip=0.5)
    step = twins.compiled
    train(twins, images, SHARES)
    assert len(twins.traces) == 1
    train(
        Twins(
            Words(), optimizer_of=lambda it: torch.optim.RMSprop(it.parameters(), 1e-3, eps=1e-3)
        ),
        sentences,
        SHARES,
    )

    # One rank's mistake reaches all, and leaves them in step.
    x, y = images(2)
    with pytest.raises(IndexError):
        step(x, y + 9 * (step.rank == 1))
    with pytest.raises(ValueError, match="one length"):
        step(*images(2, 8 + step.rank))
    with pytest.raises(ValueError if step.rank else shardwise.Error, match="first axis"):
        step(x, y[: 1 if step.rank else 2])
    weighted = Twins(convnet(), lambda model, x, y, weight: classify(model, x, y) * weight)
    with pytest.raises(ValueError, match="no axes"):
        weighted.compiled(x, y, torch.tensor(1.0 + step.rank))
    torch.manual_seed(0)
    train(twins, images, SHARES[:1])

    file = Path(f"strategy-{step.rank}.toml")
    file.write_text("version = 1\n[layers]\n0 = { split = { c = 2 } }\n6 = { split = { k = 2 } }\n")
    twins = Twins(convnet(), strategy=file)
    train(twins, images, SHARES)
    assert "c = 2" in twins.compiled.strategy

    # All start from the weights of rank 0, and drop what one process would.
    torch.manual_seed(step.rank)
    model = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 5))
    together = shardwise.torch.compile_step(classify, model, sgd(model))
    twin = copy.deepcopy(model)
    alone = shardwise.torch.CompiledStep(classify, twin, sgd(twin), together._options, None)
    torch.manual_seed(0)
    x, y = torch.randn(9, 4), torch.randint(5, (9,))
    torch.manual_seed(step.rank)
    loss = together(*(it.tensor_split(step.world_size)[step.rank] for it in (x, y)))
    torch.manual_seed(0)
    assert_close(loss, alone(x, y))
    assert_close(model.state_dict(), twin.state_dict())

    sent = {}
    for compress, tolerance in (("none", 2e-5), ("bf16", 2e-3)):
        twins = Twins(Words(), compress=compress, tolerance=tolerance)
        before = twins.compiled.bytes_sent
        train(twins, sentences, SHARES[:1] * 3)
        sent[compress] = step.bytes_sent - before
    assert sent["bf16"] < 0.75 * sent["none"], sent
    return step.rank, step.world_size


def searched():
    twins = Twins(Words(), strategy="auto")
    train(twins, sentences, SHARES)
    file = Path(f"stages-{twins.compiled.rank}.toml")
    layers = '"*" = { workers = [1] }\n"layer.self_attn*" = { workers = [0] }'
    file.write_text(f"version = 2\nmicro_batches = 2\n[layers]\n{layers}")
    twins = Twins(Words(), strategy=file, clip=0.5)
    step, model = twins.compiled, twins.models[0]
    train(twins, sentences, SHARES)

    def unchecked_steps():
        for _ in range(2):
            batch = sentences()
            assert_close(step(*(it.chunk(2)[step.rank] for it in batch)), twins.eager(*batch))

    # What another rank updates cannot be mistaken for a weight.
    unchecked_steps()
    assert model.words.weight.isnan().all() == (step.rank == 0)
    step.gather()
    assert_close(*(list(it.parameters()) for it in twins.models))

    # A step that is made later starts from the whole model, and two steps can share it.
    unchecked_steps()
    idle = torch.optim.SGD(model.parameters(), 0.0)
    second = shardwise.torch.compile_step(classify, model, idle)
    for _ in range(2):
        batch = sentences()
        loss = second(*(it.chunk(2)[step.rank] for it in batch))
        assert_close(loss, classify(twins.models[1], *batch))
        unchecked_steps()

    # One rank alone can use the model or the optimiser: between steps, and after the others' last.
    for use in (
        lambda model, _: model(torch.ones(1, 3, dtype=torch.long)),
        lambda model, _: list(copy.deepcopy(model).parameters()),
        lambda _, optimizer: optimizer.state_dict()["state"],
    ):
        unchecked_steps()
        if step.rank == 0:
            assert_close(*map(use, twins.models, twins.optimizers))
    return step.rank, step.world_size


class Own(nn.Module):
    """Within DistributedDataParallel, Dynamo compiles only code that is not PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.layers = convnet()

    def forward(self, x):
        return self.layers(x)


def backend():
    dist.init_process_group("gloo")
    rank, size, shared = dist.get_rank(), dist.get_world_size(), nn.parallel.DistributedDataParallel
    models = [Own() for _ in range(3)]
    wrapped = [
        shared(models[0]),
        torch.compile(shared(models[1]), backend="shardwise"),
        shared(torch.compile(models[2], backend="shardwise")),
    ]
    torch.manual_seed(rank)
    batches = [images() for _ in range(3)]
    for model in wrapped:
        optimizer = sgd(model)
        for batch in batches:
            optimizer.zero_grad()
            told = shardwise.torch.explain(lambda it, x: classify(it, *x).backward(), model, batch)
            assert bool(told.units) == (model is not wrapped[0])
            optimizer.step()
    for model in models[1:]:
        assert_close(model.state_dict(), models[0].state_dict())
    # With a process group, a step joins its ranks.
    train(Twins(convnet()), images, SHARES[1:2])
    dist.destroy_process_group()
    return rank, size


if __name__ == "__main__":
    rank, size = globals()[sys.argv[1]]()
    sys.stdout.write(f"rank {rank} of {size} is right\n")
