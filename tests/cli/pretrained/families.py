"""With no arguments, writes small checkpoints of language models, and prints what transformers
makes of them.

Given runs named `CHECKPOINT-...`, prints how far each is from three steps of SGD on its checkpoint,
as a share of those steps.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

WINDOW, BATCH = 16, 4
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
OPT = {"model_type": "opt", "ffn_dim": 24}
LLAMA = {"model_type": "llama", "intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0, **SCALED}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, **SCALED}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CONFIGS = {
    "opt": OPT,
    "opt_base": OPT,
    "opt_untied": {**OPT, "tie_word_embeddings": False},
    "llama": {**LLAMA, "attention_bias": True, "mlp_bias": True},
    "llama_base": {**LLAMA, "tie_word_embeddings": True, "rope_parameters": LLAMA_3},
    "llama_legacy": LLAMA,
    "mistral": {**LLAMA, "model_type": "mistral", "sliding_window": 3},
    "qwen2": {**LLAMA, "model_type": "qwen2", "rope_parameters": YARN, **WINDOWS},
    "qwen3": {**LLAMA, "model_type": "qwen3", "tie_word_embeddings": True, "attention_bias": True},
}
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double().eval()


def tokens_of(folder, text):
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids)


def loss_of(model, tokens):
    tokens = tokens[: (len(tokens) - 1) // WINDOW * WINDOW + 1]
    logits = model(tokens[:-1].view(-1, WINDOW)).logits.flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, tokens[1:])


def edit(path, **keys):
    path.write_text(json.dumps({**(json.loads(path.read_text()) if path.exists() else {}), **keys}))


def write_tokenizer(folder, text):
    """Each kind as its first publisher stored it. Returns the number of its tokens."""
    settings = folder / "tokenizer_config.json"
    if folder.name.startswith(("opt", "qwen")):
        bpe = tokenizers.ByteLevelBPETokenizer()
        bpe.train_from_iterator([text], 275, special_tokens=SPECIAL, show_progress=False)
        bpe.save_model(str(folder))
        if folder.name.startswith("opt"):
            edit(settings, bos_token="</s>", eos_token="</s>", unk_token="</s>", add_bos_token=True)
        return bpe.get_vocab_size()
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator([text], 35, limit_alphabet=15, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    pieces = dict.fromkeys([*SPECIAL, *(f"<0x{it:02X}>" for it in range(128)), *model["vocab"]])
    numbered, merges = {it: at for at, it in enumerate(pieces)}, map(tuple, model["merges"])
    own = transformers.LlamaTokenizer(numbered, list(merges), add_bos_token=True)
    own.backend_tokenizer.save(str(folder / "tokenizer.json"))
    edit(settings, tokenizer_class="LlamaTokenizer", legacy=folder.name == "llama_legacy")
    return len(pieces)


@torch.no_grad()
def write_checkpoints():
    words = ["the", "Cat", "sat", "on.", "New York", "e\u0301", "2024", "</s>the", "I'M", "\n"]
    Path("text").mkdir()
    for part in ["train", "val"]:
        text = " ".join(random.choice(words) for _ in range(1000))
        Path(f"text/{part}.txt").write_text(text)
    results = {}
    for name, keys in CONFIGS.items():
        Path(name).mkdir()
        size = write_tokenizer(Path(name), text)
        # The text has the token for padding, whose embedding must then not learn from it.
        ends = {"eos_token_id": 2, "pad_token_id": None if "opt" in name else 2}
        config = transformers.AutoConfig.for_model(
            vocab_size=size, max_position_embeddings=64, **SIZES, **ends, **keys
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Biases and norms too, which would otherwise start at 0 and 1.
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        (model.model if name.endswith("base") else model).save_pretrained(name)
        if name == "llama_legacy":
            older = {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 3.0}}
            edit(Path(name, "config.json"), rope_parameters=None, **older)

        model, prompt = load(name), tokens_of(name, "the")
        made = model.generate(prompt[None], max_new_tokens=8, do_sample=False)[0].tolist()
        decode = transformers.AutoTokenizer.from_pretrained(name).decode
        written = decode(made[:-1] if made[-1] == 2 else made).removeprefix(decode(prompt))
        results[name] = {"loss": loss_of(model, tokens_of(name, text)).item(), "text": written}
    return results


def error(run):
    def flat(model):
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach()

    name, text = run.split("-")[0], Path("text/train.txt").read_text()
    model, tokens, ours = load(name), tokens_of(name, text), load(run)
    start, optimizer = flat(model), torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss_of(model, tokens[step * BATCH * WINDOW :][: BATCH * WINDOW + 1]).backward()
        optimizer.step()
    # The run's own config and tokenizer must mean the same.
    assert torch.equal(tokens_of(run, text), tokens), run
    assert torch.isclose(loss_of(ours, tokens), loss_of(model, tokens), rtol=1e-4), run
    return ((flat(ours) - flat(model)).norm() / (flat(model) - start).norm()).item()


random.seed(0)
torch.manual_seed(0)
torch.set_num_threads(1)
runs = sys.argv[1:]
print(json.dumps({it: error(it) for it in runs} if runs else write_checkpoints()))
