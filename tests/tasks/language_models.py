"""Tiny random language models, and the files that the language tasks read and write."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "far", "home"]
TEXTS = ["the cat sat on a mat", "dog", "a dog ran far", "the cat ran", "home", "far far far far home a"]


def save_tokenizer(path, **special_tokens):
    """As Llama's: a word's token holds the space before it, which decoding drops at the start of a text."""
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({token: n for n, token in enumerate(tokens)}, "<unk>"))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special_tokens)
    tokenizer.save_pretrained(path)
    return tokenizer


def save_model(path, kind, **settings):
    torch.manual_seed(1)
    shape = {"vocab_size": 14, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kind(kind.config_class(**shape | {"intermediate_size": 32, "initializer_range": 0.5} | settings)).eval()
    model.save_pretrained(path)
    return model


BART = {"decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.5}


def write_lines(key, texts):
    Path("in.jsonl").write_text("".join(json.dumps({"id": f"r{n}", key: text}) + "\n" for n, text in enumerate(texts)))


def read_lines(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
