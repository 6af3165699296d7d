"""From a Hugging Face `config.json` to the arguments of an `Architecture`.

An `Architecture` holds what decides a model's size and work, and some small things have no place in it:
further norms (Qwen3, Gemma 2), a bias on attention's output but not in the MLP, and a vision model's image
encoder are left out. Attention within a sliding window is taken as attention to the whole sequence.
"""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from labkit.config.transformers import Architecture
from labkit.errors import ConfigError, DataError
from labkit.text import decode

_LARGEST_FILE = 16 << 20  # bytes; a larger one is more likely the weights

_Keys = dict[str, tuple[str, ...]]

# For each argument, what the families call it. The first of these keys that a file has is taken.
_KEYS: _Keys = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim"),
    "vocab": ("vocab_size",),
    "seq_len": ("max_position_embeddings", "n_positions"),
    "tied": ("tie_word_embeddings",),
}
_GROUPED: _Keys = {"kv_heads": ("num_key_value_heads",), "head_size": ("head_dim",)}
_ATTENTION_BIAS: _Keys = {"qkv_bias": ("attention_bias",)}
_BOTH_BIASES: _Keys = {**_ATTENTION_BIAS, "bias": ("mlp_bias",)}


class _Family(NamedTuple):
    """A file may leave out any key whose value is its family's default."""

    sizes: tuple[int, int, int, int | None, int, int]  # the defaults of `_SIZES`
    style: dict[str, Any]  # the other defaults, where they are not those of `Architecture`
    keys: _Keys  # those that it has besides `_KEYS`


_SIZES = ("layers", "hidden", "heads", "ffn", "vocab", "seq_len")
_LLAMA = {"gated": True, "tied": False}
_GEMMA = {"gated": True, "head_size": 256}

# The defaults are those of the configuration classes in Hugging Face's `transformers`.
_FAMILIES = {
    "gpt2": _Family((12, 768, 12, None, 50_257, 1024), {}, {}),
    "opt": _Family((12, 768, 12, 3072, 50_272, 2048), {}, {"bias": ("enable_bias",)}),
    "gpt_neox": _Family(
        (44, 6144, 64, 24_576, 50_432, 2048), {"positions": "rotary", "tied": False}, _ATTENTION_BIAS
    ),
    "starcoder2": _Family(
        (30, 3072, 24, 12_288, 49_152, 4096),
        {"positions": "rotary", "kv_heads": 2},
        {**_GROUPED, "bias": ("use_bias",)},
    ),
    "llama": _Family((32, 4096, 32, 11_008, 32_000, 2048), _LLAMA, _GROUPED | _BOTH_BIASES),
    "granite": _Family((32, 4096, 32, 11_008, 32_000, 2048), _LLAMA, _GROUPED | _BOTH_BIASES),
    "olmo2": _Family((32, 4096, 32, 11_008, 50_304, 2048), _LLAMA, _GROUPED | _ATTENTION_BIAS),
    "mistral": _Family((32, 4096, 32, 14_336, 32_000, 131_072), {**_LLAMA, "kv_heads": 8}, _GROUPED),
    "phi3": _Family((32, 3072, 32, 8192, 32_064, 4096), _LLAMA, _GROUPED),
    "qwen2": _Family(
        (32, 4096, 32, 22_016, 151_936, 32_768), {**_LLAMA, "kv_heads": 32, "qkv_bias": True}, _GROUPED
    ),
    "qwen3": _Family(
        (32, 4096, 32, 22_016, 151_936, 32_768),
        {**_LLAMA, "kv_heads": 32, "head_size": 128},
        _GROUPED | _ATTENTION_BIAS,
    ),
    "gemma": _Family(
        (28, 3072, 16, 24_576, 256_000, 8192), {**_GEMMA, "kv_heads": 16}, _GROUPED | _ATTENTION_BIAS
    ),
    "gemma2": _Family(
        (26, 2304, 8, 9216, 256_000, 8192), {**_GEMMA, "kv_heads": 4}, _GROUPED | _ATTENTION_BIAS
    ),
    "gemma3_text": _Family(
        (26, 2304, 8, 9216, 262_208, 131_072), {**_GEMMA, "kv_heads": 4}, _GROUPED | _ATTENTION_BIAS
    ),
}

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_OTHER_KINDS = {
    "a mixture of experts": ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2", "deepseek_v3", "dbrx"),
    "an encoder": ("bert", "roberta", "xlm-roberta", "distilbert", "deberta-v2", "modernbert", "vit"),
    "an encoder-decoder": ("t5", "mt5", "bart", "mbart", "marian", "whisper"),
    "a state-space model": ("mamba", "mamba2", "falcon_mamba", "jamba", "zamba"),
}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of the `Architecture` that a `config.json` describes. `path` may also be its folder."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = file / "config.json"
    config = _language_model(_read_json(file))
    try:
        arguments = _arguments(config, _family_of(config))
        checked = Architecture(**arguments)  # here, so that a fault is reported with the name of the file
        _check_embedding(config, checked.hidden)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    return {name: getattr(checked, name) for name in arguments}


def _read_json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise DataError(f"{file} is too large to be a config.json.")
        config = json.loads(decode(file.read_bytes()))
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise DataError(f"{file}, line {error.lineno}, is not JSON: {error.msg}.") from None
    if not isinstance(config, dict):
        raise DataError(f"{file} is not a model's config.json, which holds one JSON object.")
    return config


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images keeps its decoder's settings under `text_config`."""
    inner = config.get("text_config")
    if not isinstance(inner, dict):
        return config
    shared = {key: config[key] for key in ("tie_word_embeddings", "is_encoder_decoder") if key in config}
    return shared | inner


def _family_of(config: dict[str, Any]) -> _Family:
    if "model_type" not in config:
        raise ConfigError("it has no model_type, so it is not a Hugging Face model's config.json.")
    name = str(config["model_type"])
    if kind := _other_kind(name, config):
        raise ConfigError(f"model_type {name!r} is {kind}, and labkit takes only dense decoders.")
    if name not in _FAMILIES:
        raise ConfigError(f"model_type {name!r} is not known. labkit reads {', '.join(sorted(_FAMILIES))}.")
    return _FAMILIES[name]


def _other_kind(name: str, config: dict[str, Any]) -> str | None:
    """What the model is, if it is known to be no dense decoder."""
    for kind, names in _OTHER_KINDS.items():
        if name in names:
            return kind
    if any(config.get(key) for key in _EXPERT_KEYS):
        return "a mixture of experts"
    if config.get("is_encoder_decoder") or config.get("add_cross_attention"):
        return "an encoder-decoder"
    return None


def _arguments(config: dict[str, Any], family: _Family) -> dict[str, Any]:
    arguments: dict[str, Any] = dict(zip(_SIZES, family.sizes, strict=True))
    arguments |= family.style
    for argument, keys in (_KEYS | family.keys).items():
        given = [config[key] for key in keys if key in config]
        if given:
            arguments[argument] = given[0]
    # A null, as in "n_inner": null, asks for a size to be worked out, which `Architecture` does.
    known = {argument: value for argument, value in arguments.items() if value is not None}
    return {**known, "flash": True}


def _check_embedding(config: dict[str, Any], hidden: int) -> None:
    width = config.get("word_embed_proj_dim") or hidden  # OPT-350m has a narrower one
    if width != hidden:
        raise ConfigError(
            f"word_embed_proj_dim is {width}, and labkit takes only embeddings as wide as hidden={hidden}."
        )
