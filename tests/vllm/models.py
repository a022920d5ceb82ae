"""Folders with models that start and answer quickly."""

import json
import re

from safetensors.torch import load_file, save_file

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
SHORT_LAYERS = 4


def first_layers(model, folder):
    def is_kept(name):
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return layer is None or int(layer[1]) < SHORT_LAYERS

    weights = load_file(model / "model.safetensors")
    save_file({name: tensor for name, tensor in weights.items() if is_kept(name)}, folder / "model.safetensors")
    return variant(model, folder, num_hidden_layers=SHORT_LAYERS)


def variant(model, folder, **changes):
    """The model with these changes to its configuration. It shares the files that the folder lacks."""
    for name in (*TOKENIZER_FILES, "model.safetensors"):
        if not (folder / name).exists():
            (folder / name).symlink_to(model / name)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


def random_model(folder, model_type, seed=0, **config):
    """A tiny model with seeded weights, large enough that its answers depend on the whole prompt."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = {"vocab_size": 20000, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 1024}
    usual |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **usual | config)).save_pretrained(folder)
    return folder
