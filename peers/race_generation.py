#!/usr/bin/env python3
"""The tokens a second that shardwise and llama.cpp generate from a Llama, with the same threads.

llama.cpp gets the same weights in bf16 and in f16, and the faster counts. It does not sample or
print, where shardwise does. This needs `llama-bench` on the PATH, built for this CPU: a build for
any x86-64, such as conda-forge's, has a quarter of the speed.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
import twins
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

TOKENS = 128
TYPES = {torch.bfloat16: gguf.GGMLQuantizationType.BF16, torch.float16: None}


def write_gguf(name: str, dtype: torch.dtype, path: Path) -> None:
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    layers = config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(layers)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for key, tensor in load_file(hf_hub_download(name, "model.safetensors")).items():
        theirs = names.get_name(key, [".weight"]) or key
        if count := heads.get(key.split(".")[-2]):
            # llama.cpp rotates neighbouring channels, where transformers pairs a head's halves.
            tensor = tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if tensor.ndim == 1:
            writer.add_tensor(theirs, tensor.float().numpy())
        else:
            bits = tensor.to(dtype).view(torch.float16).numpy()
            writer.add_tensor(theirs, bits, raw_dtype=TYPES[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path: Path, threads: int) -> float:
    line = f"llama-bench -m {path} -p 0 -n {TOKENS} -t {threads} -r 1 -o json"
    return json.loads(subprocess.check_output(line.split(), stderr=subprocess.DEVNULL))[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    a = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    flags = "--prompt", "Once upon a time", "-n", TOKENS, "-t", 0, "--threads", threads
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{dtype}.gguf") for dtype in TYPES]
        for dtype, file in zip(TYPES, files, strict=True):
            write_gguf(a.model, dtype, file)
        for _ in range(a.rounds):
            made = twins.shardwise("generate", a.model, *flags)
            if made["tokens"] < TOKENS:
                raise SystemExit("the model ended the text early")
            ours, theirs = made["tokens_per_second"], [llama_cpp(it, threads) for it in files]
            rounds.append((ours / max(theirs), ours / made["peak_tokens_per_second"]))
            print(f"shardwise {ours:.1f}/s, llama.cpp {theirs[0]:.1f} (bf16) {theirs[1]:.1f} (f16)")
    ratio, share = map(statistics.median, zip(*rounds, strict=True))
    print(f"{ratio:.2f}x llama.cpp, and {share:.0%} of the speed of a bare read of the weights")


if __name__ == "__main__":
    main()
