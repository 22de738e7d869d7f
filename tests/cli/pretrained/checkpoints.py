"""Writes small checkpoints into the working directory, and what their library makes of each.

Every change to the plain checkpoint is checked to matter: the library's result must differ from
the plain one's, unless the case says that it is only another way to write the same.
"""

import json
import random
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

WINDOW = 16
EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"
CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
results = {}


def edit(file, **keys):
    """A change that sets keys of a JSON file, and drops those that are given as `...`."""

    def change(folder):
        path = folder / file
        merged = (json.loads(path.read_text()) if path.exists() else {}) | keys
        path.write_text(json.dumps({key: it for key, it in merged.items() if it is not ...}))

    return change


def edit_weights(alter, file="model.safetensors"):
    def change(folder):
        tensors = alter(load_file(folder / "model.safetensors"))
        save_file(tensors, folder / file, metadata={"format": "pt"})

    return change


def case(name, *changes, same=False, refused=None):
    folder = Path(shutil.copytree("plain", name))
    for change in changes:
        change(folder)
    result = measure(folder)
    assert (result == results["plain"]) == same, (name, result)
    results[name] = {"refused": refused} if refused else result


def measure(folder):
    return (measure_gpt2 if sys.argv[1] == "transformers" else measure_resnet)(folder)


def measure_gpt2(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(Path("text/val.txt").read_text()).input_ids)
    tokens = tokens[: (len(tokens) - 1) // WINDOW * WINDOW + 1]
    logits = model(tokens[:-1].view(-1, WINDOW)).logits.flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(logits.double(), tokens[1:]).item()
    made = continuation(model, tokenizer)
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    return {"loss": loss, "text": tokenizer.decode([it for it in made if it not in ends])}


def continuation(model, tokenizer):
    prompt = torch.tensor([tokenizer("the<sep>cat").input_ids])
    # The rows that no token has are never drawn.
    spare = list(range(len(tokenizer), model.config.vocab_size)) or None
    made = model.generate(prompt, max_new_tokens=8, do_sample=False, suppress_tokens=spare)
    return made[0, prompt.numel() :].tolist()


def gpt2_cases():
    import tokenizers
    import transformers

    words = ["the", "Cat", "sat", "on.", "<sep>", "<pad>", "<|endoftext|>", "New York", "é"]
    text = "".join(random.choice(words) + random.choice(" \n") for _ in range(3000))
    Path("text").mkdir()
    Path("text/train.txt").write_text(text[:500])
    Path("text/val.txt").write_text(text)
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], 280, special_tokens=["<|endoftext|>"], show_progress=False)
    size = bpe.get_vocab_size()
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=size + 3, bos_token_id=0, eos_token_id=0, initializer_range=0.5, **sizes
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained("plain")
    bpe.save_model("plain")
    results["plain"] = measure(Path("plain"))

    aliases = {"max_position_embeddings": 32, "hidden_size": 16, "num_hidden_layers": 2}
    unnamed = dict.fromkeys(sizes, ...)
    case("aliases", edit(CONFIG, **unnamed, **aliases, num_attention_heads=2), same=True)
    case("alias_wins", edit(CONFIG, num_attention_heads=4))
    case("epsilon", edit(CONFIG, layer_norm_epsilon=0.1))
    case("not_causal", edit(CONFIG, is_causal=False), refused="is_causal")
    case("window", edit(CONFIG, sliding_window=2), refused="sliding_window")
    case("unscaled", edit(CONFIG, scale_attn_weights=False), refused="scale_attn_weights")

    def other_head(tensors):
        return tensors | {HEAD: tensors[EMBEDDING].flip(0)}

    def only_head(tensors):
        return {HEAD: tensors.pop(EMBEDDING)} | tensors

    case("other_head", edit_weights(other_head))
    case("copied_head", edit_weights(lambda it: it | {HEAD: it[EMBEDDING].clone()}), same=True)
    case("only_head", edit_weights(only_head), same=True)
    named = edit(CONFIG, transformers_weights="other.safetensors")
    case("named_weights", edit_weights(other_head, "other.safetensors"), named)

    third = continuation(model, transformers.AutoTokenizer.from_pretrained("plain"))[2]
    case("two_ends", edit("generation_config.json", eos_token_id=[0, third]))
    penalty = edit("generation_config.json", repetition_penalty=0.1)
    case("penalty", penalty)
    banned = edit("generation_config.json", bad_words_ids=[[third]])
    case("banned", banned, refused="bad_words_ids")

    def whole(folder):
        bpe.save(str(folder / "tokenizer.json"))

    def listed(**token):
        return edit(TOKENIZER_CONFIG, added_tokens_decoder={str(size): token})

    added = edit("added_tokens.json", **{"<sep>": size})
    as_it_is = edit(TOKENIZER_CONFIG, tokenizer_class="PreTrainedTokenizerFast")
    case("added_tokens", added)
    case("added_in_order", edit("added_tokens.json", **{"<pad>": size + 1, "<sep>": size}))
    case("added_with_a_space", edit("added_tokens.json", **{"New York": size, "\nthe": size + 1}))
    case("added_beside_whole", added, whole)
    case("listed", listed(content="<sep>", lstrip=True, rstrip=True))
    case("listed_wins", added, listed(content="<pad>", special=True))
    roles = {"pad_token": {"content": "<pad>", "lstrip": True}, "sep_token": "<sep>"}
    case("roles", edit("special_tokens_map.json", **roles))
    case("extra", edit(TOKENIZER_CONFIG, additional_special_tokens=["<sep>", "<pad>"]))
    case("own_role", edit(TOKENIZER_CONFIG, image_token="<sep>"))
    case("split_special", edit(TOKENIZER_CONFIG, split_special_tokens=True))
    case("prefix_space", edit(TOKENIZER_CONFIG, add_prefix_space=True))
    case("prefix_space_whole", whole, edit(TOKENIZER_CONFIG, add_prefix_space=True))
    case("bos", edit(TOKENIZER_CONFIG, add_bos_token=True, bos_token="<sep>"))
    case("eos", edit(TOKENIZER_CONFIG, add_eos_token=True))
    case("bos_beside_whole", whole, edit(TOKENIZER_CONFIG, add_bos_token=True), same=True)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    case("template", whole)
    bpe.normalizer = tokenizers.normalizers.Lowercase()
    case("lower_case", whole, as_it_is)
    case("lower_case_of_gpt2", whole, refused="normalizer")


def measure_resnet(folder):
    import timm
    from PIL import Image

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    image = Image.open(folder / "picture.png")
    probabilities = model(timm.data.create_transform(**config)(image)[None]).softmax(1)[0]
    names = model.pretrained_cfg.get("label_names") or ["0", "1", "2"]
    label = timm.data.CustomDatasetInfo(names).index_to_label_name(int(probabilities.argmax()))
    return {"probabilities": probabilities.tolist(), "label": label}


def resnet_cases():
    import timm
    from PIL import Image

    colours = torch.randint(256, (5, 9, 3), dtype=torch.uint8).numpy()
    picture = Image.fromarray(colours).resize((150, 80), Image.Resampling.BICUBIC)
    model = timm.create_model("resnet18", num_classes=3, zero_init_last=False)
    # Statistics of real batches keep the logits of a fresh model in a telling range.
    for _ in range(30):
        model(torch.randn(4, 3, 64, 64))
    timm.models.save_for_hf(model, "plain", safe_serialization=True)
    picture.save("plain/picture.png")
    saved = json.loads(Path("plain", CONFIG).read_text())
    usual = saved["pretrained_cfg"] | {"input_size": [3, 64, 64]}

    def pretrained(**keys):
        return edit(CONFIG, pretrained_cfg=usual | keys)

    def arguments(**keys):
        return edit(CONFIG, model_args=keys)

    pretrained()(Path("plain"))
    results["plain"] = measure(Path("plain"))
    case("squash", pretrained(crop_mode="squash"))
    case("border", pretrained(crop_mode="border"))
    case("crop", pretrained(crop_pct=0.6, interpolation="bilinear"))
    case("one_mean", pretrained(mean=[0.2], std=[0.4]))
    case("defaults", edit(CONFIG, pretrained_cfg={"input_size": [3, 64, 48]}))
    case("test_size", pretrained(test_input_size=[3, 96, 96], test_crop_pct=0.5), same=True)
    flat = edit(CONFIG, **usual, pretrained_cfg=..., model_args=..., global_pool=...)
    case("old_form", flat, edit(CONFIG, labels=["ant", "bee", "cat"]))
    case("names_as_map", edit(CONFIG, label_names={"2": "ant", "0": "bee", "1": "cat"}))
    case("names_within", pretrained(label_names=["ant", "bee", "cat"]))
    case("average", edit(CONFIG, global_pool="max"), arguments(global_pool="avg"), same=True)
    case("maximum", arguments(global_pool="max"), refused="global_pool")
    case("activation", arguments(act_layer="silu"), refused="act_layer")
    case("new_head", arguments(num_classes=2), refused="num_classes")
    case("dropout", arguments(drop_rate=0.3, drop_path_rate=0.1, output_stride=32), same=True)

    def grey_picture(folder):
        picture.convert("L").save(folder / "picture.png")

    grey = edit_weights(lambda it: it | {"conv1.weight": it["conv1.weight"].sum(1, keepdim=True)})
    case("grey", grey, grey_picture, arguments(in_chans=1), pretrained(mean=[0.5], std=[0.25]))


random.seed(0)
torch.manual_seed(0)
torch.set_num_threads(1)
with torch.no_grad():
    gpt2_cases() if sys.argv[1] == "transformers" else resnet_cases()
Path("results.json").write_text(json.dumps(results))
