#!/usr/bin/env python3
"""Fine-tunes with shardwise's defaults, and then with the same settings in the model's own library.

race_fine_tuning.py TRAIN.jsonl VAL.jsonl   LoRA of rank 16 on a chat model, against PEFT
race_fine_tuning.py TRAIN.tsv VAL.tsv       a classifier of texts, against transformers' Trainer

The peer gets a warm allocator and a fused optimiser, and each of its ways has a process of its own.
A machine's speed drifts, so the processes take turns of a few seconds, and wait stopped.
Only the time from the first step to the last counts, and so no loading or compiling.
"""

import argparse
import json
import os
import random
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import twins

RANK = 16
TURN_SECONDS = 3
START, END = "the first step", "the last step"
MODELS = {
    ".jsonl": "HuggingFaceTB/SmolLM2-135M-Instruct",
    ".tsv": "distilbert/distilbert-base-uncased",
}
#: A step's conversations go one at a time, or end to end in rows.
LORA_WAYS = ["single", "packed", "compiled"]
#: A batch is padded to its longest text, and its texts are of like length.
TRAINER_WAYS = ["grouped"]

Chat = dict[str, list[int]]


class Runner:
    """A process that runs only when it is told to, and that prints its result last, as JSON."""

    def __init__(self, command: list[Any], env: dict[str, str], start: str, end: str) -> None:
        """It prints `start` before its first step, and `end` after its last."""
        self.child = subprocess.Popen(
            [*map(str, command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | env,
        )
        self.printed, self.end, self.seconds = "", end, 0.0
        while not self._run_until(start):
            pass
        self.seconds = 0.0

    def take_turn(self) -> bool:
        """Whether it has taken its last step."""
        return self._run_until(self.end)

    def _run_until(self, pattern: str) -> bool:
        assert self.child.stdout
        self.child.send_signal(signal.SIGCONT)
        start = time.perf_counter()
        while not (found := re.search(pattern, self.printed, re.MULTILINE)):
            left = start + TURN_SECONDS - time.perf_counter()
            if left <= 0 or not select.select([self.child.stdout], [], [], left)[0]:
                break
            if not (text := os.read(self.child.stdout.fileno(), 1 << 16)):
                raise SystemExit(f"{self.child.args!r} failed:\n{self.printed[-2000:]}")
            self.printed += text.decode(errors="replace")
        self.child.send_signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start
        return bool(found)

    def finish(self) -> dict[str, Any]:
        assert self.child.stdout
        self.child.send_signal(signal.SIGCONT)
        printed = self.child.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(self.child.pid, 0)
        if status:
            raise SystemExit(f"{self.child.args!r} failed:\n{printed[-2000:]}")
        result = json.loads([it for it in printed.splitlines() if it.startswith("{")][-1])
        return result | {"seconds": self.seconds, "peak": usage.ru_maxrss * 1024 / 1e9}


def packed(chats: list[Chat], length: int) -> list[list[Chat]]:
    """Rows of up to `length` inputs, filled by best fit."""

    def room(row: list[Chat]) -> int:
        return length - sum(len(it["labels"]) - 1 for it in row)

    rows: list[list[Chat]] = []
    for chat in sorted(chats, key=lambda it: -len(it["labels"])):
        chat = {key: values[: length + 1] for key, values in chat.items()}
        if not (fitting := [row for row in rows if room([*row, chat]) >= 0]):
            rows += (fitting := [[]])
        min(fitting, key=room).append(chat)
    return rows


def with_peft(a: argparse.Namespace, config: dict[str, Any]) -> dict[str, float]:
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(a.model)
    train, validation = (
        [twins.tokenised_chat(tokenizer, json.loads(line)["messages"]) for line in file.open()]
        for file in (a.train, a.validation)
    )
    transformers.set_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(a.model, dtype=torch.float32)
    lora = peft.LoraConfig(r=RANK, lora_alpha=config["lora"]["alpha"], target_modules="all-linear")
    model = peft.get_peft_model(base, lora).train()
    settings, length, size = config["optimizer"], config["model"]["seq_len"], config["batch_size"]
    trained = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(
        trained, settings["learning_rate"], (settings["momentum"], settings["beta2"]),
        weight_decay=settings["weight_decay"], fused=True,
    )  # fmt: skip
    schedule = transformers.get_cosine_schedule_with_warmup(
        optimizer, config["steps"] // 20, config["steps"]
    )

    def backward(rows: list[list[Chat]], scored: int) -> None:
        def joined(part: Any, gap: int) -> torch.Tensor:
            lists = [torch.tensor([it for chat in row for it in part(chat)]) for row in rows]
            width = length if a.way == "compiled" else max(map(len, lists))
            return torch.stack(
                [torch.cat([it, it.new_full([width - len(it)], gap)]) for it in lists]
            )

        tokens, targets = (
            joined(lambda it: it["input_ids"][:-1], 0),
            joined(lambda it: it["labels"][1:], -100),
        )
        positions = joined(lambda it: range(len(it["labels"]) - 1), 0)
        model(
            tokens, position_ids=positions, labels=targets, shift_labels=targets,
            num_items_in_batch=scored, use_cache=False,
        ).loss.backward()  # fmt: skip

    rows = packed(train, length)
    random.shuffle(rows)
    batches = [rows[at : at + size] for at in range(0, len(rows), size)][: config["steps"]]
    if a.way == "compiled":
        for layer in base.model.layers:
            layer.compile(dynamic=False)
        for batch in batches[0], batches[-1]:
            backward(batch, 1)
    print(START, flush=True)
    for batch in batches:
        optimizer.zero_grad()
        scored = sum(label >= 0 for row in batch for it in row for label in it["labels"])
        for part in [[[it]] for row in batch for it in row] if a.way == "single" else [batch]:
            backward(part, scored)
        torch.nn.utils.clip_grad_norm_(trained, settings["clip"])
        optimizer.step()
        schedule.step()
    print(END, flush=True)
    with torch.compiler.set_stance("force_eager"):
        return {"val_loss": twins.loss_of_replies(model.eval(), validation)}


def with_trainer(a: argparse.Namespace, config: dict[str, Any]) -> dict[str, float]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(a.model)
    train, validation = (
        [
            tokenizer(text) | {"label": label}
            for text, label in zip(*twins.labelled_texts(file), strict=True)
        ]
        for file in (a.train, a.validation)
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(a.model)
    settings = config["optimizer"]
    arguments = transformers.TrainingArguments(
        a.run / "trainer",
        max_steps=config["steps"],
        per_device_train_batch_size=config["batch_size"],
        learning_rate=settings["learning_rate"],
        weight_decay=settings["weight_decay"],
        lr_scheduler_type="cosine",
        warmup_steps=config["steps"] // 20,
        optim="adamw_torch_fused",
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=train, processing_class=tokenizer
    )
    print(START, flush=True)
    trainer.train()
    print(END, flush=True)
    logits, labels, scores = trainer.predict(validation)
    accuracy = float((logits.argmax(1) == labels).mean())
    return {"val_loss": scores["test_loss"], "val_accuracy": accuracy}


def describe(name: str, result: dict[str, Any]) -> str:
    text = f"{name}: {result['seconds']:.1f} s, {result['peak']:.2f} GB"
    accuracy = f", accuracy {it:.2%}" if (it := result.get("val_accuracy")) else ""
    return f"{text}, loss {result['val_loss']:.4f}{accuracy}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("train", type=Path)
    parser.add_argument("validation", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--steps", type=int, help="fewer than the default: quick, not final")
    parser.add_argument("--ways", nargs="*", choices=LORA_WAYS + TRAINER_WAYS)
    parser.add_argument("--run", type=Path, help="keeps shardwise's run in this folder")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    a = parser.parse_args()
    a.model, is_chat = a.model or MODELS[a.train.suffix], a.train.suffix == ".jsonl"
    if a.way:
        config = json.loads((a.run / "config.json").read_text())
        config |= config["settings"]
        return print(json.dumps((with_peft if is_chat else with_trainer)(a, config)))

    with tempfile.TemporaryDirectory() as folder:
        run = a.run or Path(folder, "run")
        flags = ["-m", a.model, "-d", a.train, "--val-dataset", a.validation, "-o", run, "--json"]
        flags += ["--lora", RANK] * is_chat + ["--steps", a.steps] * bool(a.steps)
        # The peer saves nothing, and the clock for checkpoints would count the others' turns.
        command = [twins.BINARY, "train", *flags, "--print-freq", 1, "--checkpoint-every", 10**9]
        # A model that keeps its head is validated before the first step.
        start = "before training, " if is_chat else "^run "
        runners = {"shardwise": Runner(command, {}, start, r"^step (\d+)/\1 ")}
        try:
            for way in (LORA_WAYS if is_chat else TRAINER_WAYS) if a.ways is None else a.ways:
                command = [sys.executable, *sys.argv, "--run", run, "--way", way]
                runners[way] = Runner(command, twins.warm_allocator(), START, END)
            running = [*runners.values()]
            while running := [it for it in running if not it.take_turn()]:
                pass
            results = {name: it.finish() for name, it in runners.items()}
        finally:
            for runner in runners.values():
                runner.child.kill()
    ours = results.pop("shardwise")
    print(describe("shardwise", ours))
    for way, theirs in results.items():
        speed, memory = theirs["seconds"] / ours["seconds"], ours["peak"] / theirs["peak"]
        print(f"{describe(way, theirs)}; ours is {speed:.2f}x as fast in {memory:.0%}")


if __name__ == "__main__":
    main()
