"""Fine-tunes a text classifier with transformers' Trainer, on shardwise.

Each line of the two files is a text, a tab and its class from 0.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import shardwise  # noqa: F401  (adds its backend to those that Accelerate accepts)
import transformers as hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("validation", type=Path)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--eager", action="store_true", help="trains in plain PyTorch")
arguments = parser.parse_args()
tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)


def load(path: Path) -> list[dict[str, Any]]:
    rows = (line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines() if line)
    return [{**tokenizer(text, truncation=True), "label": int(label)} for text, label in rows]


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": float((result.predictions.argmax(1) == result.label_ids).mean())}


train, validation = load(arguments.train), load(arguments.validation)
hf.set_seed(0)
classes = 1 + max(row["label"] for row in train)
model = hf.AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=classes)
with tempfile.TemporaryDirectory() as folder:
    options = hf.TrainingArguments(
        folder,
        torch_compile_backend=None if arguments.eager else "shardwise",
        num_train_epochs=1,
        per_device_train_batch_size=32,
        learning_rate=1e-4,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = hf.Trainer(
        model,
        options,
        train_dataset=train,
        eval_dataset=validation,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    seconds = trainer.train().metrics["train_runtime"]
    print(f"{seconds:.1f} s, validation accuracy {trainer.evaluate()['eval_accuracy']:.2%}")
