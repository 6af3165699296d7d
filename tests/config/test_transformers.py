import json

import pytest

from labkit.config.hugging_face import read_config
from labkit.config.transformers import PRESETS, Architecture
from labkit.errors import ConfigError, DataError

SMALL = {"layers": 2, "hidden": 64, "heads": 4, "seq_len": 8}


def parameters(a):
    queries, keys = a.heads * a.head_size, a.kv_heads * a.head_size
    widening = 2 if a.gated else 1
    norm = a.hidden * (2 if a.norm == "layer" else 1)
    attention = 2 * a.hidden * (queries + keys) + a.qkv_bias * (queries + 2 * keys) + a.bias * a.hidden
    mlp = (widening + 1) * a.hidden * a.ffn + a.bias * (widening * a.ffn + a.hidden)
    embeddings = a.vocab * a.hidden * (1 if a.tied else 2)
    positions = a.seq_len * a.hidden if a.positions == "learned" else 0
    return a.layers * (attention + mlp + 2 * norm) + norm + embeddings + positions


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Architecture(**read_config(folder))


def test_defaults_are_filled_in():
    plain = Architecture(**SMALL, kv_heads=None)
    assert (plain.kv_heads, plain.ffn, plain.head_size, plain.vocab) == (4, 256, 16, None)
    assert (plain.norm, plain.positions, plain.bias, plain.qkv_bias) == ("layer", "learned", True, True)
    gated = Architecture(**SMALL, gated=True)
    assert (gated.norm, gated.positions, gated.bias, gated.qkv_bias) == ("rms", "rotary", False, False)
    assert Architecture(**dict(gated)) == gated


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 5}, "multiple of heads"),
        ({"heads": 0}, "heads=0 is not valid"),
        ({"kv_heads": 3}, "multiple of kv_heads"),
        ({"head_size": 7, "gated": True}, "must be even"),
        ({"layers": 5001}, "5,000"),
        ({"norm": "batch"}, "norm='batch'"),
    ],
)
def test_impossible_sizes_are_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        Architecture(**SMALL | change)


def test_presets_have_their_known_sizes():
    millions = {name: round(parameters(Architecture(**preset)) / 1e6) for name, preset in PRESETS.items()}
    assert millions == {
        "gpt2": 124,
        "gpt2-medium": 355,
        "gpt2-large": 774,
        "gpt2-xl": 1558,
        "gpt3-175b": 174_604,
        "llama2-7b": 6738,
        "llama2-13b": 13_016,
        "llama2-70b": 68_977,
        "llama3-8b": 8030,
        "llama3-70b": 70_554,
        "llama3-405b": 405_853,
    }


EXACT = ["gpt2", "llama", "mistral", "qwen2", "gpt_neox", "phi3", "gemma", "granite", "starcoder2"]
CLOSE = ["qwen3", "opt", "gemma2", "gemma3_text", "olmo2"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        *[(family, {}) for family in EXACT + CLOSE],
        ("gpt2", {"n_layer": 2, "n_embd": 96, "n_inner": None, "n_positions": 64}),
        ("gpt2", {"n_layer": 2, "n_inner": 100, "tie_word_embeddings": False}),
        ("llama", {"num_hidden_layers": 2, "num_key_value_heads": 4, "head_dim": 64}),
        ("llama", {"num_hidden_layers": 2, "attention_bias": True, "mlp_bias": True}),
        ("mistral", {"num_hidden_layers": 2, "hidden_size": 5120, "head_dim": 128}),
        ("qwen2", {"num_hidden_layers": 2, "num_key_value_heads": None, "num_attention_heads": 16}),
        ("qwen3", {"num_hidden_layers": 2, "hidden_size": 1024, "tie_word_embeddings": True}),
    ],
)
def test_counts_agree_with_transformers(tmp_path, family, keys):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    ours = read(tmp_path, {"model_type": family, **keys})
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert parameters(ours) == pytest.approx(model.num_parameters(), rel=0 if family in EXACT else 0.005)
    assert (ours.seq_len, ours.heads) == (config.max_position_embeddings, config.num_attention_heads)
    config.save_pretrained(tmp_path)  # with every key spelled out
    assert Architecture(**read_config(tmp_path)) == ours


def test_a_decoder_under_text_config_in_utf16(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}
    (tmp_path / "other.json").write_text(json.dumps(config), "utf-16")
    found = Architecture(**read_config(tmp_path / "other.json"))
    assert (found.hidden, found.head_size, found.tied, found.flash) == (2560, 256, True, True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mixtral"}, "'mixtral' is a mixture of experts"),
        ({"text_config": {"model_type": "llama4_text", "num_local_experts": 16}}, "mixture of experts"),
        ({"model_type": "bert"}, "'bert' is an encoder,"),
        ({"model_type": "t5"}, "'t5' is an encoder-decoder"),
        ({"model_type": "mamba"}, "'mamba' is a state-space model"),
        ({"model_type": "novel"}, "'novel' is not known"),
        ({"hidden_size": 8}, "no model_type"),
        ({"model_type": "opt", "word_embed_proj_dim": 512}, "word_embed_proj_dim"),
        ({"model_type": "llama", "hidden_size": "wide"}, r"config\.json: hidden='wide'"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, config)


def test_sizes_come_back_as_integers(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": "2"}')
    assert read_config(tmp_path)["layers"] == 2


def test_unreadable_files_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"config\.json cannot be read"):
        read_config(tmp_path)
    (tmp_path / "config.json").write_text('{\n"model_type": ')
    with pytest.raises(DataError, match="line 2"):
        read_config(tmp_path)
