"""`Rope.from_config` on dicts: recorded values, spellings, overrides and refusals."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch

import rope_triton as rt
from rope_triton.config import head_counts, load
from tests import oracle

# The file's "about" says where each entry is from; the "memory" ones are model-written.
ENTRIES = json.loads((Path(__file__).parent / "data/configs.json").read_bytes())["entries"]
NAMED = {entry["name"]: entry["config"] for entry in ENTRIES}
SIZES = {"hidden_size": 512, "num_attention_heads": 8}
LLAMA = {"model_type": "llama", **SIZES}
UNKNOWN = {"model_type": "homemade", **SIZES, "rope_theta": 5e5}
TWO_LAYERS = {"layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"rope_type": "linear", "factor": 2.0}
from_config = rt.Rope.from_config


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["name"])
def test_recorded_frequencies(entry):
    before = copy.deepcopy(entry["config"])
    rope = from_config(entry["config"], layer_type=entry["layer_type"])
    want = torch.tensor(entry["inv_freq"])
    if "axial" in entry["name"]:  # transformers stores one axis's
        want = want.repeat(2)
    assert rope.rotary_dim == entry["rotary_dim"]
    torch.testing.assert_close(rope.frequencies(entry["seq_len"]), want, rtol=5e-6, atol=0)
    assert rope.scale == pytest.approx(entry["attention_factor"], rel=1e-9)
    assert entry["config"] == before


def test_a_whole_mla_head_turns_its_last_channels_in_the_kernel(launches):
    part = from_config(NAMED["deepseek-v3"])
    assert (part.head_dim, part.rotary_start, part.pairing) == (64, 0, "interleaved_to_half")
    rope = from_config(NAMED["deepseek-v3"], head_dim=192)
    q = oracle.randn(1, 3, 2, 192)
    got, _ = rope(q, layout="bshd")
    angles = oracle.counted(3, part.frequencies().to(oracle.DEVICE))
    oracle.assert_rounded(got, oracle.rotate(q, angles, pairing=part.pairing, start=128))
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("config", "keywords", "want"),
    [
        (UNKNOWN, {"pairing": "interleaved"}, {"base": 5e5, "head_dim": 64}),
        ({**UNKNOWN, "partial_rotary_factor": 0.5}, {"pairing": "half"}, {"rotary_dim": 32}),
        ({}, {"pairing": "half", "base": 100.0, "head_dim": 8}, {"rotary_dim": 8}),
        ({**LLAMA, "rope_theta": "?"}, {"base": 100.0}, {"base": 100.0}),
        ({**LLAMA, "rope_scaling": {"type": "?"}}, {"scaling": None}, {"scaling": None}),
        ({**LLAMA, "rope_scaling": LINEAR}, {"frequencies": torch.ones(8)}, {"rotary_dim": 16}),
        (LLAMA, {"rotary_start": 16}, {"rotary_dim": 48}),
        (NAMED["pythia-70m"], {"head_dim": 128}, {"rotary_dim": 32}),
        (NAMED["qwen2-vl-7b"], {"axes": None}, {"axes": None}),
        ({"model_type": "nanochat"}, {"frequencies": -torch.ones(64)}, {"head_dim": 128}),
        ({**LLAMA, "hidden_size": 512.0}, {}, {"head_dim": 64}),
        ({**UNKNOWN, "rotary_pct": 0.5}, {"pairing": "half"}, {"rotary_dim": 32}),
        (LLAMA, {"rotary_dim": None, "scale": None, "frequencies": None}, {"rotary_dim": 64}),
        ({"model_type": "olmo3"}, {}, {"base": 5e5}),
        ({"model_type": "cohere2", **TWO_LAYERS}, {}, {"pairing": "interleaved"}),
        (
            {"model_type": "exaone4", "sliding_window": None},
            {"layer_type": "full_attention"},
            {"head_dim": 128},
        ),
        (
            {"model_type": "granite_swa", **TWO_LAYERS, "layer_rope_theta": [1e3, 1e6]},
            {"layer_type": "full_attention"},
            {"base": 1e6},
        ),
        (
            {
                "model_type": "step3p5",
                **TWO_LAYERS,
                "rope_theta": [1e4, 5e6],
                "partial_rotary_factors": [1.0, 0.5],
            },
            {"layer_type": "full_attention"},
            {"base": 5e6, "rotary_dim": 64},
        ),
        (
            {"model_type": "deepseek_v4"},
            {"layer_type": "compress"},
            {"base": 1.6e5, "rotary_start": 448},
        ),
        (
            {"model_type": "qwen2_5_vl", "text_config": {"model_type": "qwen2"}},
            {},
            {"axes": rt.axes.sections([16, 24, 24])},
        ),
        ({"model_type": "llava", "text_config": {"model_type": "mixtral"}}, {}, {"base": 1e6}),
        (
            {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": {"rope_theta": 7.0}}},
            {},
            {"base": 7.0, "axes": rt.axes.sections([16, 24, 24])},
        ),
        ({"model_type": "homemade_vl", "llm_config": LLAMA}, {}, {"head_dim": 64}),
    ],
)
def test_reads(config, keywords, want):
    rope = from_config(config, **keywords)
    assert {name: getattr(rope, name) for name in want} == want


def scaled(**parameters):
    return {**LLAMA, "rope_scaling": parameters}


FULL = {"layer_type": "full_attention"}
HALF = {"pairing": "half"}


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        (UNKNOWN, {}, "pairing='half'"),
        ({**SIZES, "rope_theta": 1e4}, {}, "pairing='half'"),
        ({"model_type": "homemade", **SIZES}, HALF, "base="),
        ({"model_type": "homemade", "rope_theta": 1e4}, HALF, "head_dim="),
        ({**UNKNOWN, "rope_scaling": {"mrope_section": [8, 12, 12]}}, HALF, "axes="),
        ({"model_type": "bert", **SIZES}, {}, "has no RoPE"),
        ({"model_type": "kimi_linear", "qk_rope_head_dim": 64}, {}, "has no RoPE"),
        ({"model_type": "falcon", "alibi": True}, {}, "no RoPE unless alibi is False"),
        ({"model_type": "esm"}, {}, "no RoPE unless position_embedding_type is 'rotary'"),
        ({"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}}, {}, "no RoPE"),
        ({"model_type": "cohere2"}, FULL, "no RoPE in layers"),
        ({"model_type": "llama4_text", **TWO_LAYERS, "no_rope_layers": [1, 0]}, FULL, "no RoPE"),
        ({"model_type": "t5gemma", "decoder": {"model_type": "t5_gemma_module"}}, {}, "decoder"),
        ({"model_type": "paligemma"}, {}, "text_config"),
        ({"model_type": "qwen2_vl", "embed_dim": 1280, "num_heads": 16}, {}, "text_config"),
        (NAMED["gemma-3-4b/full"], {}, "['full_attention', 'sliding_attention'], got None"),
        (NAMED["gemma-3-4b/full"], {"layer_type": "global"}, "got 'global'"),
        (LLAMA, {"layer_type": "ful_attention"}, "got 'ful_attention'"),
        ({"model_type": "granite_swa", "layer_rope_theta": [1e3, 1e6]}, {}, "base="),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"head_dim": 8}}}, FULL, "head_"),
        ({"model_type": "gemma4_text", "rope_scaling": LINEAR}, FULL, "keyed by layer type"),
        ({"model_type": "gptj", "rope_scaling": LINEAR}, {}, "scaling="),
        ({"model_type": "phimoe", "rope_scaling": LINEAR}, {}, "scaling="),
        (
            {"model_type": "molmo2_text", "rope_scaling": LINEAR, "rope_scaling_layers": [3]},
            {},
            "only some layers",
        ),
        (scaled(type="su"), {}, "got 'su'. Pass scaling="),
        (scaled(type="dynamic", factor=2, max_position_embeddings=77), {}, "is 77, and what"),
        (scaled(factor=2.0), {}, "must have a rope_type"),
        (scaled(type="yarn"), {}, "needs a value for factor"),
        (scaled(type="linear", factor=None), {}, "needs a value for factor, got null"),
        (scaled(type="llama3", factor=8), {}, "needs a value for low_freq_factor"),
        (scaled(type="linear", factor=-1), {}, "factor must be positive"),
        (scaled(type="longrope", short_factor=[1], long_factor=[1]), {}, "32 entries, got 1"),
        ({**LLAMA, "rope_theta": float("nan")}, {}, "rope_theta must be finite"),
        ({**LLAMA, "rope_theta": 10**400}, {}, "rope_theta must be finite, got an int of"),
        (scaled(type="dynamic", alpha=1e-320), {}, "alpha must be positive and finite"),
        (scaled(type="yarn", factor=2, attn_factor=10**400), {}, "attn_factor must be finite"),
        ({**LLAMA, "hidden_size": 10**400}, {}, "hidden_size must fit in 64 bits"),
        ({**LLAMA, "num_attention_heads": 0}, {}, "num_attention_heads must be at least 1, got 0"),
        ({**LLAMA, "head_dim": 10**12}, {}, "at most 2048"),
        ({**LLAMA, "head_dim": 63}, {}, "even number of channels, got 63"),
        ({"model_type": "phi", "partial_rotary_factor": 50}, {}, "at most 1, got 50"),
        ({"model_type": "qwen2_vl_text", **SIZES}, {}, "add up to rotary_dim / 2 = 32"),
    ],
)
def test_refuses(config, keywords, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_config(config, **keywords)


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        (None, {}, "config must be a dict"),
        ([LLAMA], {}, "config must be a dict"),
        ({"text_config": "config.json"}, {}, "text_config must be a dict"),
        ({"model_type": ["llama"]}, {}, "model_type must be a string"),
        ({**LLAMA, "rope_theta": "1e4"}, {}, "rope_theta must be a number, got '1e4'"),
        ({**LLAMA, "hidden_size": 512.5}, {}, "hidden_size must be an int, got 512.5"),
        ({**LLAMA, "rope_scaling": "linear"}, {}, "rope_scaling must be a dict, got 'linear'"),
        (scaled(type="yarn", factor=2, truncate="false"), {}, "truncate must be true or false"),
        ({**TWO_LAYERS, **LLAMA, "rope_parameters": {"full_attention": 0}}, {}, "must be a dict"),
        (LLAMA, {"layer_type": 0}, "layer_type must be a string"),
        (LLAMA, {"head_dim": "64"}, "head_dim must be an int"),
        (LLAMA, {"theta": 1e4}, "theta"),
    ],
)
def test_wrong_types(config, keywords, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        from_config(config, **keywords)


@pytest.mark.parametrize(
    ("config", "want"),
    [
        (LLAMA, (8, 8)),
        ({**LLAMA, "num_key_value_heads": 2}, (8, 2)),
        (NAMED["gemma-3-4b/full"], (8, 4)),
        (NAMED["deepseek-v3"], (128, 1)),
        ({"model_type": "falcon", **SIZES}, (8, 1)),
        ({"model_type": "falcon", "new_decoder_architecture": True, "num_kv_heads": 8}, (71, 8)),
        ({"model_type": "dbrx", "n_heads": 48, "attn_config": {"kv_n_heads": 8}}, (48, 8)),
    ],
)
def test_head_counts(config, want):
    assert head_counts(config) == want


def test_head_counts_are_not_guessed():
    with pytest.raises(ValueError, match="num_attention_heads"):
        head_counts({"model_type": "homemade"})


def test_load_gives_a_text_config_that_stands_alone():
    text = load({"model_type": "voxtral", "text_config": {"vocab_size": 10}})
    assert (text["model_type"], text["vocab_size"], text["rope_theta"]) == ("llama", 10, 1e8)
    assert load(text) == text
