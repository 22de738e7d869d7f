"""A plain PyTorch script for Fashion-MNIST. One line makes it train on shardwise."""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.datasets import FashionMNIST

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default="data", help="where torchvision keeps its downloads")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--eager", action="store_true", help="leaves out the one line")
arguments = parser.parse_args()


def load(train: bool) -> tuple[torch.Tensor, torch.Tensor]:
    dataset = FashionMNIST(arguments.data, train=train, download=True)
    return (dataset.data.unsqueeze(1) / 255 - 0.29) / 0.35, dataset.targets


def block(before: int, after: int) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2))


(images, labels), (test_images, test_labels) = load(True), load(False)
torch.manual_seed(0)
model = nn.Sequential(
    block(1, 16), block(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 49, 10)
)
if not arguments.eager:
    model = torch.compile(model, backend="shardwise")  # the one line

optimizer = torch.optim.AdamW(model.parameters())
steps = arguments.epochs * len(labels.split(128))
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
for epoch in range(1, arguments.epochs + 1):
    start = time.perf_counter()
    model.train()
    for batch in torch.randperm(len(labels)).split(128):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(1) for batch in test_images.split(500)])
    accuracy = (guesses == test_labels).float().mean()
    print(f"epoch {epoch}: {seconds:.1f} s, test accuracy {accuracy:.2%}")
