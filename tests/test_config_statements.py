"""Whatever a config states is read, or refused with advice that leads to the right rotation."""

import inspect
import re
import time
import tracemalloc

import pytest
import torch

import rope_triton as rt
from rope_triton.config import head_counts
from rope_triton.scaling import NTK, DynamicNTK, Linear, Llama3, LongRoPE, Temperature, YaRN

SIZES = {"hidden_size": 512, "num_attention_heads": 8, "max_position_embeddings": 4096}
LLAMA = {"model_type": "llama", **SIZES}
HOMEMADE = {"model_type": "homemade", **SIZES, "rope_theta": 1e4}
GEMMA = {"model_type": "gemma3_text", "head_dim": 64}
GEMMA_4 = {"model_type": "gemma4_text", "head_dim": 64}
DEEPSEEK = {"model_type": "deepseek_v3", "qk_rope_head_dim": 64}
QWEN_VL = {"model_type": "qwen2_5_vl_text", **SIZES}
NATIVE = {"dim": 512, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "rope_theta": 1e4}

LENGTH = "original_max_position_embeddings"
SAVED = {"rope_type": "default", "rope_theta": 1e6}  # as transformers 5 saves plain RoPE
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 1024}
LONG = {"rope_type": "longrope", "short_factor": [1] * 32, "long_factor": [2] * 32, LENGTH: 1024}
SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
KEYED = {"full_attention": SAVED, "sliding_attention": {"rope_theta": 1e4}}
MISTRAL_YARN = {"factor": 4, LENGTH: 1024, "beta": 16, "alpha": 2}
FULL, SLIDING = {"layer_type": "full_attention"}, {"layer_type": "sliding_attention"}
INTERLEAVED = {"pairing": "interleaved"}
RUNS, TURNS = rt.axes.sections([8, 12, 12]), rt.axes.interleaved([12, 10, 10])
BY_2, YARN_4 = {"scaling": Linear(2.0)}, {"scaling": YaRN(4.0, 1024)}
EVERYTHING = "base rotary_dim scaling pairing"


def llama(**parameters):
    return {**LLAMA, "rope_parameters": parameters}


def beside(text, **outer):
    return {"model_type": "llava", "text_config": text, **outer}


def longrope(scale):
    return {"scaling": LongRoPE([1] * 32, [2] * 32, 1024, 4.0, scale)}


# name: the config; how its rotation departs from `Rope(64)`; the keywords that errors ask for.
CASES = {
    # Two dicts, or a dict and the top level.
    "scaling added by hand": (llama(**SAVED) | {"rope_scaling": YARN}, {"base": 1e6, **YARN_4}, ""),
    "fraction under an added scaling": (
        {**SIZES, "model_type": "phi", "rope_scaling": LINEAR}
        | {"rope_parameters": {"partial_rotary_factor": 0.25}},
        {"rotary_dim": 16, **BY_2},
        "",
    ),
    "sections under an added scaling": (
        {**QWEN_VL, "rope_parameters": SECTIONS, "rope_scaling": YARN},
        {"axes": RUNS, **YARN_4},
        "",
    ),
    "two scalings": (llama(**YARN) | {"rope_scaling": LINEAR}, YARN_4, "scaling"),
    "two factors": (llama(**YARN) | {"rope_scaling": YARN | {"factor": 8}}, YARN_4, "scaling"),
    "scaled and not": (llama(**YARN) | {"rope_scaling": {"type": "default"}}, YARN_4, "scaling"),
    "two types": (llama(rope_type="default", type="linear", factor=2), BY_2, "scaling"),
    "factor of no type": (llama(rope_type="default", factor=2), BY_2, "scaling"),
    "factors of no type": (llama(short_factor=[1] * 32), longrope(None), "scaling"),
    "two bases": (llama(**SAVED) | {"rope_theta": 5e5}, {"base": 5e5}, "base"),
    "two inner bases": (
        llama(**SAVED) | {"rope_scaling": LINEAR | {"rope_theta": 5e5}},
        {"base": 1e6, **BY_2},
        "base",
    ),
    "base beside the default": (llama(**SAVED) | {"rope_theta": 1e4}, {"base": 1e6}, ""),
    "base over default parameters": (
        {"model_type": "muse_spark_text", "rope_theta": 2e4},
        {"base": 2e4},
        "",
    ),
    "null over default parameters": (
        {"model_type": "gpt_oss", "rope_theta": 1e4, "rope_scaling": None},
        {},
        "scaling",
    ),
    "two lengths": (llama(**YARN) | {LENGTH: 2048}, YARN_4, "scaling"),
    "length of dynamic": (
        llama(rope_type="dynamic", factor=2, **{LENGTH: 1024}),
        {"scaling": DynamicNTK(2, 1024)},
        "scaling",
    ),
    "inner length of Phi-3": (llama(**LONG) | {"model_type": "phi3"}, longrope(None), ""),
    # Keys that other engines read.
    "alpha": (llama(rope_type="dynamic", alpha=50, factor=1), {"scaling": NTK(50)}, ""),
    "alpha and factor": (
        llama(rope_type="dynamic", alpha=50, factor=2),
        {"scaling": NTK(50)},
        "scaling",
    ),
    "alpha of another type": (llama(**LINEAR, alpha=50), {"scaling": NTK(50)}, "scaling"),
    "attn_factor": (llama(**YARN, attn_factor=0.5), {**YARN_4, "scale": 0.569314718}, ""),
    "attn_factor and attention_factor": (
        llama(**YARN, attn_factor=0.5, attention_factor=2),
        {**YARN_4, "scale": 2},
        "scale",
    ),
    "attention_factor of linear": (
        llama(**LINEAR, attention_factor=2),
        {**BY_2, "scale": 2},
        "scale",
    ),
    "mscale alone": (llama(**YARN, mscale=0.707), {**YARN_4, "scale": 1.098}, "scale"),
    "equal mscales": (llama(**LONG, short_mscale=1.25, long_mscale=1.25), longrope(1.25), ""),
    "unequal mscales": (llama(**LONG, short_mscale=1, long_mscale=1.25), longrope(1.25), "scale"),
    "short_mscale alone": (llama(**LONG, short_mscale=1.25), longrope(1.25), "scale"),
    "extrapolation_factor": (llama(**YARN, extrapolation_factor=0), BY_2, "scaling"),
    "unknown parameter": (llama(**LINEAR, mixed_b=0.6), {"scaling": NTK(2)}, "scaling"),
    "unknown name for the base": (llama(**LINEAR, base=500), {"base": 500, **BY_2}, EVERYTHING),
    "interleaved what": (llama(interleaved=True), INTERLEAVED, "pairing axes"),
    "unknown type": (llama(rope_type="ntk", factor=2), {"scaling": NTK(2)}, "scaling"),
    "rope_dim": (llama(rope_dim=32), {"rotary_dim": 32}, "rotary_dim"),
    "fraction that Llama ignores": (
        {**LLAMA, "partial_rotary_factor": 0.5},
        {"rotary_dim": 32},
        "rotary_dim",
    ),
    "another family's keys": (
        {**LLAMA, "rotary_pct": 0.5, "rotary_emb_base": 500, "rope_interleaved": True},
        {"rotary_dim": 32, "base": 500, **INTERLEAVED},
        "base rotary_dim pairing",
    ),
    "another head size": ({**LLAMA, "kv_channels": 128}, {"head_dim": 128}, "head_dim"),
    "a base for GPT-J": (
        {"model_type": "gptj", "n_embd": 512, "n_head": 8, "rope_parameters": SAVED | LINEAR},
        {"base": 1e6, **BY_2, **INTERLEAVED},
        "base scaling",
    ),
    "sections of a text model": (llama(**SECTIONS), {"axes": RUNS}, "axes"),
    "sections at the top level": (
        {**QWEN_VL, "rope_theta": 1e4, "mrope_section": [8, 12, 12]},
        {"axes": RUNS},
        "",
    ),
    "interleaved sections": (
        {**QWEN_VL, "rope_parameters": SECTIONS | {"mrope_interleaved": True}},
        {"axes": TURNS},
        "axes",
    ),
    "sections not interleaved": (
        {"model_type": "qwen3_vl_text", "head_dim": 64}
        | {"rope_parameters": SECTIONS | {"mrope_interleaved": False}},
        {"axes": RUNS},
        "axes",
    ),
    "temperature": (
        llama(**YARN, llama_4_scaling_beta=0.1),
        {**YARN_4, "temperature": Temperature(0.1, 1024)},
        "",
    ),
    "two temperatures": (
        llama(**YARN, llama_4_scaling_beta=0.1) | {"llama_4_scaling": {"beta": 0.2, LENGTH: 1024}},
        {**YARN_4, "temperature": Temperature(0.2, 1024)},
        "temperature",
    ),
    "temperature of no length": (
        llama(llama_4_scaling_beta=0.1),
        {"temperature": Temperature(0.1, 64)},
        "temperature",
    ),
    "unknown key": ({**LLAMA, "rope_ratio": 50}, {"base": 5e5}, EVERYTHING),
    "switched off": ({**LLAMA, "use_rope": False}, {}, EVERYTHING),
    "unknown key of an unknown family": ({**HOMEMADE, "use_dynamic_ntk": True}, BY_2, EVERYTHING),
    "scaling key of an unknown family": (
        {**HOMEMADE, "rope_scaling_factor": 2},
        BY_2,
        "pairing scaling",
    ),
    "MLA of an unknown family": (
        {**HOMEMADE, "hidden_size": 2048, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128},
        INTERLEAVED,
        "pairing",
    ),
    "the rotated end of an unknown family's head": (
        {**HOMEMADE, "qk_rope_head_dim": 16},
        {"rotary_dim": 16, "rotary_start": 48},
        "pairing rotary_dim rotary_start",
    ),
    # Nested, and beside a text config.
    "DBRX's base": (
        {"model_type": "dbrx", "d_model": 512, "n_heads": 8, "attn_config": {"rope_theta": 5e5}},
        {"base": 5e5},
        "",
    ),
    "nested scaling": ({**LLAMA, "attention": {"rope_scaling": LINEAR}}, BY_2, ""),
    "nested base": ({**LLAMA, "attn_config": {"rope_theta": 5e5}}, {"base": 5e5}, "base"),
    "deep in an unknown family": (
        {**HOMEMADE, "model": {"args": {"rope_scaling": LINEAR}}},
        BY_2,
        "pairing",
    ),
    "base beside": (beside(LLAMA, rope_theta=5e5), {"base": 5e5}, ""),
    "scaling beside": (beside(llama(**SAVED), rope_scaling=YARN), {"base": 1e6, **YARN_4}, ""),
    "scaling two levels out": (
        {"model_type": "omni", "rope_scaling": LINEAR, "thinker_config": beside(LLAMA)},
        BY_2,
        "",
    ),
    "two bases, one beside": (
        beside(LLAMA | {"rope_theta": 1e6}, rope_theta=5e5),
        {"base": 5e5},
        "base",
    ),
    "two scalings, one beside": (
        beside(LLAMA | {"rope_scaling": YARN}, rope_scaling=LINEAR),
        YARN_4,
        "scaling",
    ),
    "a stale copy beside": (
        {"model_type": "qwen2_5_vl", "rope_scaling": SECTIONS | {"rope_type": "mrope"}}
        | {"text_config": {**SIZES, "rope_scaling": SECTIONS | YARN}},
        {"axes": RUNS, **YARN_4},
        "",
    ),
    "two text configs": (beside(LLAMA, llm_config={"rope_theta": 5e5}), {"base": 5e5}, "base"),
    "base over a wrapper's default": (
        {"model_type": "voxtral", "text_config": llama(**SAVED) | {"head_dim": 64}},
        {"base": 1e6},
        "",
    ),
    # Layer types.
    "scaling added to layer types": (
        {**GEMMA, "rope_parameters": KEYED, "rope_scaling": {"type": "linear", "factor": 2}},
        {**FULL, "base": 1e6, **BY_2},
        "layer_type",
    ),
    "scaling added to one layer type": (
        {**GEMMA, "rope_parameters": KEYED, "rope_scaling": {"full_attention": LINEAR}},
        {**FULL, "base": 1e6, **BY_2},
        "layer_type",
    ),
    "scaling for no layer type": (
        {**GEMMA_4, "rope_scaling": LINEAR},
        {**SLIDING, **BY_2},
        "layer_type scaling",
    ),
    "scaling beside layer types": (
        {**GEMMA, "rope_parameters": KEYED | LINEAR},
        {**FULL, "base": 1e6, **BY_2},
        "layer_type scaling",
    ),
    "misspelt layer type": (
        {**GEMMA, "rope_parameters": {"ful_attention": {"rope_theta": 5e5}}},
        {**FULL, "base": 5e5},
        f"layer_type {EVERYTHING}",
    ),
    "truncate of a layer type": (
        {**GEMMA, "rope_scaling": YARN | {"truncate": False}},
        {**FULL, "base": 1e6, "scaling": YaRN(4.0, 1024, truncate=False)},
        "layer_type",
    ),
    "two local bases": (
        {**GEMMA, "rope_parameters": KEYED, "rope_local_base_freq": 2e4},
        {**SLIDING, "base": 2e4},
        "layer_type base",
    ),
    "local base of an unknown family": (
        {**HOMEMADE, "rope_local_base_freq": 500, "rope_scaling": LINEAR},
        {**SLIDING, "base": 500},
        "pairing layer_type base scaling",
    ),
    "OLMo 3's sliding base": (
        {**SIZES, "model_type": "olmo3", "rope_theta": 2e4},
        {"base": 2e4},
        "",
    ),
    "one layer's own parameters": (
        {**LLAMA, "layer_types": ["full_attention"] * 2}
        | {"per_layer_config": {"1": {"rope_parameters": SAVED | LINEAR}}},
        {"base": 1e6, **BY_2},
        "base scaling",
    ),
    "a layer type's own parameters": (
        {**LLAMA, "layer_types": ["full_attention", "sliding_attention"]}
        | {"per_layer_config": {"1": {"rope_scaling": LINEAR}}},
        {**SLIDING, **BY_2},
        "layer_type",
    ),
    # params.json.
    "Meta": (NATIVE, INTERLEAVED, ""),
    "no base": (NATIVE | {"rope_theta": None}, {"base": 1e6, **INTERLEAVED}, "base"),
    "use_scaled_rope": (
        NATIVE | {"use_scaled_rope": True},
        {"scaling": Llama3(32), **INTERLEAVED},
        "scaling",
    ),
    "use_scaled_rope alone": (
        {"use_scaled_rope": True},
        {"base": 5e5, "scaling": Llama3(8), **INTERLEAVED},
        "base pairing head_dim scaling",
    ),
    "use_scaled_rope with its numbers": (
        NATIVE | {"use_scaled_rope": True, "rope_scaling_factor": 16, "rope_high_freq_factor": 1},
        {"scaling": Llama3(16, 8192, 1, 1), **INTERLEAVED},
        "",
    ),
    "Mistral": (
        NATIVE
        | {"yarn": MISTRAL_YARN | {"apply_scale": False}, "vision_encoder": {"rope_theta": 9.0}}
        | {"llama_4_scaling": {"beta": 0.1, LENGTH: 1024}},
        {"scaling": YaRN(4, 1024, 16, 2), "scale": 1, "temperature": Temperature(0.1, 1024)}
        | INTERLEAVED,
        "",
    ),
    "Mistral's MLA": (
        NATIVE | {"dim": 2048, "yarn": MISTRAL_YARN}
        | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64},
        {"scaling": YaRN(4, 1024, 16, 2, mscale=1, mscale_all_dim=1), **INTERLEAVED},
        "",
    ),
    "yarn alone": (
        {"head_dim": 64, "rope_theta": 1e6, "yarn": {"factor": 4, LENGTH: 1024}},
        {"base": 1e6, **YARN_4, **INTERLEAVED},
        "pairing",
    ),
    # Frequencies replace a scaling, but not its scale.
    "trained frequencies": (
        NATIVE | {"lerope": True, "yarn": MISTRAL_YARN},
        {"frequencies": torch.rand(32), "scale": YaRN(4, 1024).scale, **INTERLEAVED},
        "frequencies",
    ),
    "frequencies over an unknown scaling": (
        {"model_type": "nanochat", **SIZES, "rope_scaling": {"type": "mine"}},
        {"frequencies": -torch.rand(32), "scale": 1.5},
        "frequencies scale",
    ),
}  # fmt: skip
KEYWORD = rf"\b({'|'.join([*inspect.signature(rt.Rope).parameters, 'layer_type'])})="


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_leads_to_the_right_rotation(name):
    config, truth, expected = CASES[name]
    truth = {"head_dim": 64, **truth}
    want = rt.Rope(**{key: value for key, value in truth.items() if key != "layer_type"})
    passed = {}
    while True:
        try:
            got = rt.Rope.from_config(config, **passed)
            break
        except ValueError as error:
            advice = str(error).replace("layer_type must", "layer_type=")
            asked = set(re.findall(KEYWORD, advice)) - passed.keys()
            assert asked, error
            passed |= {key: truth[key] if key in truth else getattr(want, key) for key in asked}
    assert passed.keys() == set(expected.split())
    for attribute in ("head_dim", "rotary_dim", "rotary_start", "pairing", "axes", "temperature"):
        assert getattr(got, attribute) == getattr(want, attribute)
    assert got.scale == pytest.approx(want.scale, rel=1e-9)
    for seq_len in (None, 10_000):
        assert torch.equal(got.frequencies(seq_len), want.frequencies(seq_len))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("two bases", "rope_theta is 500000.0, but rope_parameters.rope_theta is 1000000.0"),
        ("two factors", "rope_parameters.factor is 4.0, but rope_scaling.factor is 8"),
        ("two bases, one beside", "rope_theta beside text_config is 500000.0, but rope_theta is"),
        ("unequal mscales", "long_mscale is 1.25, but rope_parameters.short_mscale is 1"),
        ("interleaved sections", "rope_parameters.mrope_interleaved is True"),
        ("nested base", "attn_config.rope_theta is 500000.0, but .* gives base 10000.0"),
        ("use_scaled_rope", "use_scaled_rope is True.* 32 in Llama 3.2"),
    ],
)
def test_a_refusal_names_the_keys(name, message):
    with pytest.raises(ValueError, match=message):
        rt.Rope.from_config(CASES[name][0])


def test_frequencies_settle_a_base_but_not_a_scale():
    config, given = CASES["local base of an unknown family"][0], {"frequencies": torch.ones(32)}
    with pytest.raises(ValueError, match=r"Pass scale=\.$"):
        rt.Rope.from_config(config, **SLIDING, **INTERLEAVED, **given)


def test_mistrals_slowest_frequency():
    config = {"head_dim": 128, "rope_theta": 1e6, "yarn": {"factor": 16, LENGTH: 16384}}
    slowest = rt.Rope.from_config(config, **INTERLEAVED).frequencies()[-1]
    assert slowest.item() == pytest.approx(1e6 ** (-126 / 128) / 16, rel=1e-6)


def test_head_counts_of_params_json():
    assert head_counts(NATIVE) == (8, 2)


@pytest.mark.parametrize(
    ("config", "extra"),
    [
        (LLAMA, {"rope_interleaved": False, "use_mrope": False, "alibi": False, "rope": True}),
        (LLAMA, {"rotary_scaling_factor": 1.0, "partial_rotary_factor": 1.0, "rotary_dim": 64}),
        (LLAMA, {"position_embedding_type": "absolute", "rope_full_precision": True}),
        (LLAMA, {"vision_config": {"rope_theta": 9.0}, "vision_rope_theta": 9.0, "property": 2}),
        (LLAMA, {"linear_attn_config": {"head_dim": 8}, "id2label": {"0": "rope"}}),
        (LLAMA, {"ignore_keys_at_rope_validation": ["mrope_section"], "rope_scaling": {}}),
        (llama(**YARN), {"rope_scaling": YARN | {"finetuned": True, "extrapolation_factor": 1}}),
        (llama(**LINEAR), {"rope_scaling": LINEAR | {"beta_fast": 32, LENGTH: 2048}}),
        (DEEPSEEK, {"head_dim": 192, "indexer_rope_interleave": True, "rope_interleave": True}),
        (beside(LLAMA), {"head_dim": 256, "hidden_size": 2048, "rope_scaling": None}),
        (
            {"model_type": "qwen3_asr", "text_config": {}},
            {"text_config": {"rope_scaling": SECTIONS | {"mrope_interleaved": True}}},
        ),
    ],
)
def test_keys_that_change_nothing_pass(config, extra):
    assert repr(rt.Rope.from_config(config | extra)) == repr(rt.Rope.from_config(config))


MANY = 20_000
KEYS = {f"key_{i}": i for i in range(MANY)}
LAYERS = {"layer_types": ["full_attention", "sliding_attention"] * (MANY // 2)}


def per_layer(change):
    return {**KEYS, **LAYERS, "per_layer_config": {str(i): change(i) for i in range(MANY)}}


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        (lambda: {"layer_types": list(KEYS)}, "at most 64 types"),
        (lambda: {"rope_parameters": dict.fromkeys(KEYS, SAVED)}, "at most 256 keys"),
        (lambda: {f"rope_{key}": False for key in KEYS}, "at most 256 keys"),
        (lambda: per_layer(lambda i: {"intermediate_size": i}), None),
        (lambda: per_layer(lambda i: {"rope_theta": 2.0 + i}), "at most 64 kinds"),
        (lambda: {"rope_scaling": LONG | {"long_factor": [1] * MANY}}, "at most 1024 entries"),
        (lambda: {"_" * MANY: 1, "fus" * MANY: 1, "rope_" * MANY: 2}, "is unknown"),
    ],
)
def test_a_large_config_is_quick(keys, refusal):
    config, start = LLAMA | keys(), time.process_time()
    if refusal:
        with pytest.raises(ValueError, match=refusal):
            rt.Rope.from_config(config)
    else:
        assert rt.Rope.from_config(config).head_dim == 64
    assert time.process_time() - start < 2


def test_layers_do_not_copy_the_config():
    config = LLAMA | per_layer(lambda i: {})
    tracemalloc.start()
    try:
        rt.Rope.from_config(config)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20
