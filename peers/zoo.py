"""PyTorch models as their users write them, each with a batch and a loss.

A case is built at its usual size for a race, and `small` for a comparison in float64. Dropout is
off, so that two implementations can be compared step by step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import timm
import torch
import transformers as hf
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class Case:
    model: nn.Module
    batch: Callable[[], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]  # of the model and the batch's tensors
    adamw: bool = False  # else SGD with momentum


def classify(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y, label_smoothing=0.1)


def own_loss(model: nn.Module, tokens: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


def timm_case(name: str, batch: int, small: bool, **small_options: int) -> Case:
    n, side = (6, 64) if small else (batch, 224)
    model = timm.create_model(name, num_classes=100, **(small_options if small else {}))
    return Case(model, lambda: (torch.randn(n, 3, side, side), torch.randint(100, (n,))), classify)


def padded_tokens(n: int, length: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    lengths = torch.randint(length * 3 // 4, length, (n, 1))
    return torch.randint(5, vocabulary, (n, length)), (torch.arange(length) < lengths).long()


def bert(small: bool) -> Case:
    sizes = {"num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 200} if small else {}
    config = hf.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    config.problem_type = (
        "single_label_classification"  # or the first step sets it, and the second traces again
    )
    n, length = (5, 23) if small else (4, 128)
    model = hf.BertForSequenceClassification(config)
    return Case(
        model, lambda: (*padded_tokens(n, length, 30000), torch.randint(2, (n,))), own_loss, True
    )


def llama(small: bool, lora: bool = False) -> Case:
    """SmolLM2-135M's shape. The loss leaves out a prompt and the padding."""
    layers, width, inner, words = (2, 144, 200, 1003) if small else (30, 576, 1536, 49152)
    config = hf.LlamaConfig(
        vocab_size=words, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model: nn.Module = hf.LlamaForCausalLM(config)
    if lora:
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=not small)
        model = peft.get_peft_model(model, adapters)
    n, length = (5, 23) if small else (2, 256)

    def batch() -> tuple[Tensor, ...]:
        tokens, mask = padded_tokens(n, length, words)
        scored = mask.bool() & (torch.arange(length) >= length // 4)
        return tokens, mask, tokens.where(scored, -100)

    return Case(model, batch, own_loss, True)


class UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

        def block(before: int, after: int, dilation: int = 1) -> nn.Module:
            return nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.SiLU(),
                nn.Conv2d(after, after, 3, padding=dilation, dilation=dilation), nn.LeakyReLU(0.1),
            )  # fmt: skip

        self.down1, self.down2 = block(3, width), block(width, 2 * width)
        self.middle = block(2 * width, 4 * width, dilation=2)
        self.grow = nn.ConvTranspose2d(4 * width, 2 * width, 2, stride=2)
        self.up2, self.up1 = block(4 * width, 2 * width), block(3 * width, width)
        self.head = nn.Conv2d(width, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        first = self.down1(x)
        second = self.down2(F.max_pool2d(first, 2))
        x = self.grow(self.middle(F.avg_pool2d(second, 2)))
        x = F.interpolate(self.up2(torch.cat([x, second], 1)), scale_factor=2, mode="bilinear")
        return self.head(self.up1(torch.cat([x, first], 1)))


def unet(small: bool) -> Case:
    n, side, width = (3, 28, 8) if small else (4, 128, 32)

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x), y, ignore_index=3)

    return Case(
        UNet(width),
        lambda: (torch.randn(n, 3, side, side), torch.randint(4, (n, side, side))),
        loss,
    )


class Tagger(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(5000, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)
        self.tags = nn.Linear(2 * width, 17)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tags(self.lstm(self.words(tokens))[0]).transpose(1, 2)


def lstm(small: bool) -> Case:
    shape, width = ((5, 7), 24) if small else ((32, 40), 256)
    return Case(
        Tagger(width),
        lambda: (torch.randint(5000, shape), torch.randint(17, shape)),
        classify,
        True,
    )


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, 32) for _ in range(8))
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, 32), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(32 + 81, 512), nn.ReLU(), nn.Linear(512, 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        fields = torch.stack([dense, *(t(ids[:, i]) for i, t in enumerate(self.tables))], 1)
        return self.top(torch.cat([dense, (fields @ fields.mT).flatten(1)], 1)).squeeze(1)


def recommender(small: bool) -> Case:
    n, rows = (11, 7) if small else (1024, 20000)

    def loss(model: nn.Module, numbers: Tensor, ids: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(model(numbers, ids), y)

    return Case(
        Recommender(rows),
        lambda: (torch.randn(n, 13), torch.randint(rows, (n, 8)), torch.rand(n).round()),
        loss,
    )


CASES: dict[str, Callable[[bool], Case]] = {
    "resnet18": lambda small: timm_case("resnet18", 16, small),
    "mobilenetv3": lambda small: timm_case("mobilenetv3_large_100", 16, small),
    "efficientnet": lambda small: timm_case("efficientnet_b0", 16, small),
    "convnext": lambda small: timm_case("convnext_atto" if small else "convnext_tiny", 8, small),
    "vit": lambda small: timm_case("vit_small_patch16_224", 8, small, img_size=64, depth=2),
    "unet": unet,
    "bert": bert,
    "llama": llama,
    "llama-lora": lambda small: llama(small, lora=True),
    "lstm": lstm,
    "recommender": recommender,
}
IMAGE_CASES = {"resnet18", "mobilenetv3", "efficientnet", "convnext", "vit", "unet"}
