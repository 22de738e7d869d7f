"""With no arguments, writes small OPT checkpoints, and prints what transformers makes of them.

Given runs, prints how far each is from three steps of SGD on `plain`, as a share of those steps.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

WINDOW, BATCH = 16, 4
SIZES = {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double().eval()


def tokens_of(text):
    return torch.tensor(transformers.AutoTokenizer.from_pretrained("plain")(text).input_ids)


def loss_of(model, tokens):
    tokens = tokens[: (len(tokens) - 1) // WINDOW * WINDOW + 1]
    logits = model(tokens[:-1].view(-1, WINDOW)).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, tokens[1:])


@torch.no_grad()
def write_checkpoints():
    words = ["the", "Cat", "sat", "on.", "New York", "é"]
    Path("text").mkdir()
    for part in ["train", "val"]:
        text = " ".join(random.choice(words) for _ in range(1000))
        Path(f"text/{part}.txt").write_text(text)
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    bpe.train_from_iterator([text], 275, special_tokens=special, show_progress=False)
    roles = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "add_bos_token": True}

    results = {}
    changes = {
        "plain": {},
        "base": {},
        "untied": {"tie_word_embeddings": False},
        "post_norm": {"do_layer_norm_before": False},
    }
    for name, keys in changes.items():
        config = transformers.OPTConfig(
            vocab_size=bpe.get_vocab_size(), max_position_embeddings=32, **SIZES, **keys
        )
        model = transformers.OPTForCausalLM(config)
        # Biases and norms too, which would otherwise start at 0 and 1.
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        (model.model if name == "base" else model).save_pretrained(name)
        bpe.save_model(name)
        Path(name, "tokenizer_config.json").write_text(json.dumps(roles))

        model, prompt = load(name), tokens_of("the")
        made = model.generate(prompt[None], max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        written = bpe.decode([it for it in made.tolist() if it != 2], skip_special_tokens=False)
        results[name] = {"loss": loss_of(model, tokens_of(text)).item(), "text": written}
    return results


def errors(runs):
    def flat(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    model, tokens = load("plain"), tokens_of(Path("text/train.txt").read_text())
    start, optimizer = flat(model), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, tokens[step * BATCH * WINDOW :][: BATCH * WINDOW + 1]).backward()
        optimizer.step()
    change = (flat(model) - start).norm()
    return [((flat(load(run)) - flat(model)).norm() / change).item() for run in runs]


random.seed(0)
torch.manual_seed(0)
torch.set_num_threads(1)
print(json.dumps(errors(sys.argv[1:]) if sys.argv[1:] else write_checkpoints()))
