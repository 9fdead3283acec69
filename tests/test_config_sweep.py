"""Every RoPE model in the installed transformers matches its own code, or is refused."""

import collections
import dataclasses
import functools
import inspect
import json
import types
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest
import torch

import rope_triton as rt
from rope_triton.config import head_counts, load, position_axes, scalings
from rope_triton.config.families import USUAL_KEYS, Family, read_toml, table
from tests import test_config_upstream as upstream
from tests.test_config_upstream import Upstream, build, release, transformers

family_sizes = pytest.importorskip("tests.family_sizes")

# Some default configs turn RoPE off, or have sizes that their own model cannot run.
HEADS_OF_128 = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
RUNNABLE = {
    "esm": {"position_embedding_type": "rotary"},
    "granitemoehybrid": {"position_embedding_type": "rope", "layer_types": ["full_attention"] * 32},
    "zamba2": {"use_mem_rope": True},
    "glm4_moe": HEADS_OF_128,
    "glm4v_moe_text": HEADS_OF_128,
    "glm4v_text": {"partial_rotary_factor": 0.5},
    "glm_image_text": {"partial_rotary_factor": 0.5},
    "qwen3_omni_moe_text": HEADS_OF_128,
}
# What each refusal must ask for.
REFUSED = {
    "blt": "its parts",
    "cohere_compass_text": "axes=",
    "hunyuan_vl_text": "axes=",
    "hy_v4": "pairing=",
    "mistral_large4_text": "frequencies=",
    "nanochat": "frequencies=",
}
# Vision encoders whose layout of frequencies, or whose positions, no row can describe.
UNREAD_VISION = {
    "dinov3_vit", "edgetam_video", "efficientloftr", "eomt_dinov3", "gemma4_vision",
    "inkling2_vision", "kimi_k25_vision", "llama4_vision_model", "pixtral", "qwen2_5_omni_dit",
    "sam2_video", "sam3_tracker_video", "sam3_vit_model", "sapiens2", "step3p5_vision",
}  # fmt: skip
ROWS, SIZES = read_toml("families.toml"), read_toml("sizes.toml")
INSTALLED, TABLE = release(transformers.__version__), release(SIZES["transformers"])

YARN = {"rope_type": "yarn", "factor": 4.0, "truncate": False}
WIDTH = {"hidden_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 16}
# Keys that every family must read.
EDITS = {
    "inner theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 12345.0}, **WIDTH},
    "no theta": {"rope_parameters": {"rope_type": "default"}, "head_dim": 96},
    "linear": {"rope_theta": 12345.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "yarn": {"rope_scaling": YARN, "original_max_position_embeddings": 1024},
}
# Keys that only some families read. The others must refuse them.
OWN_KEYS = {
    "rope_theta": 12345.0,
    "partial_rotary_factor": 0.625,
    "qk_rope_head_dim": 16,
    "rope_interleave": False,
    "rotary_emb_base": 2000,
    "rotary_pct": 0.5,
    "rotary_dim": 32,
    "rope_local_base_freq": 3000.0,
    "global_rope_theta": 4000.0,
    "local_rope_theta": 5000.0,
    "compress_rope_theta": 6000.0,
    "swa_rope_theta": 7000.0,
    "global_head_dim": 96,
}
# Where transformers drops what a config states, the statement holds. Each edit has the families
# that this concerns, and a test of the statement.
FIXED_PARAMETERS = (
    "apertus apertus1p5_text cosmos3_edge_text cwm higgs_audio_v2 ministral3 mistral4 "
    "moonshine_streaming muse_spark_text nemotron3_5_transcribe_asr_audio "
    "nemotron3_5_transcribe_word_timestamp"
)
GEMMA_3_STYLE = "gemma3_text gemma3n_text olmo3 step3p5 t5gemma2_decoder t5gemma2_text"
DROPPED = {
    "rope_theta": (f"{FIXED_PARAMETERS} olmo3", lambda rope, _: rope.base == 12345),
    "no theta": ("dots3_note_text", lambda rope, _: rope.base == 5e4),
    "linear": (
        f"{GEMMA_3_STYLE} cohere2_moe",
        lambda rope, layer_type: (
            (rope.base, rope.scaling)
            == (12345, None if layer_type == "sliding_attention" else rt.scaling.Linear(2.0))
        ),
    ),
    "dynamic": ("cohere2_moe", lambda rope, _: rope.scaling == rt.scaling.DynamicNTK(2.0, 8192)),
    "yarn": (
        f"{GEMMA_3_STYLE} cohere2_moe deepseek_v4 dots3_note_text ergo modernbert "
        "modernbert-decoder",
        lambda rope, _: not rope.scaling.truncate,
    ),
    "partial_rotary_factor": (
        f"{FIXED_PARAMETERS} mellum",
        lambda rope, _: rope.rotary_dim == 0.625 * rope.head_dim,
    ),
}
# The table follows 5.27, which reads keys of these models that 5.17 dropped.
READ_SINCE_5_17 = {"gpt_neox_japanese", "minimax_m2", "pe_audio_encoder"}
LONG = 3_000_000  # past every model's own length

pytestmark = pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")


@pytest.fixture(scope="module", autouse=True)
def quiet_on_one_thread():
    """These tensors are tiny: more threads would only wait for each other."""
    level, threads = transformers.logging.get_verbosity(), torch.get_num_threads()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    yield
    transformers.logging.set_verbosity(level)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def text_classes():
    return upstream.rope_config_classes()[0]


def default_configs(classes):
    for model_type, cls in classes.items():
        keys = RUNNABLE.get(model_type, {})
        try:
            yield model_type, keys, build(cls, **keys)
        except ImportError:  # a part of the config needs timm
            continue


def assert_every_form_matches(config, keys):
    forms = {
        "object": config,
        "to_dict": config.to_dict(),
        "saved": json.loads(config.to_json_string()),
        "defaults left out": {"model_type": config.model_type, **keys},
    }
    for layer_type in upstream.layer_types(config):
        want = Upstream(config, layer_type)
        for name, form in forms.items():
            try:
                want.assert_matches(rt.Rope.from_config(form, layer_type=layer_type))
            except (AssertionError, ValueError) as error:
                error.add_note(f"{config.model_type}, {layer_type}, from {name}")
                raise


def has_type(value, hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(has_type(value, option) for option in arguments)
    if origin is Sequence:
        return isinstance(value, list) and all(has_type(entry, arguments[0]) for entry in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(has_type(v, arguments[1]) for v in value.values())
    return hint is typing.Any or type(value) is hint


def assert_valid(row):
    hints = {field.name: field.type for field in dataclasses.fields(Family)}
    for name, value in row.items():
        assert has_type(value, hints[name]), name
    family = Family(**row)
    assert family.pairing in ("half", "interleaved", "interleaved_to_half")
    assert family.axes in (None, *position_axes.ORDERS, *position_axes.AXIAL)
    assert family.keys.keys() <= USUAL_KEYS.keys()
    assert set(family.types.values()) <= {"default", *scalings.READERS}
    assert family.needs.keys() <= inspect.signature(rt.Rope).parameters.keys()
    assert (family.base > 1, 0 < (family.fraction or 1) <= 1) == (True, True)
    # A field that nothing would read is a mistake that no comparison can show.
    wrapping = {"text", "any_text", "text_defaults", "flat"}
    if family.text:
        assert family.text in ROWS
        assert row.keys() <= {*wrapping, "harmless"}
    else:
        assert not row.keys() & {*wrapping, "known", "label"}
        assert family.rotates or len(row) == 1
    for layer in family.layers.values():
        assert_valid(layer)


def test_every_row_is_valid_and_holds_only_quirks():
    for model_type, row in ROWS.items():
        try:
            assert_valid(row)
            assert not row.keys() & set(family_sizes.SIZES)
        except (AssertionError, KeyError) as error:
            error.add_note(f"in the row of {model_type}")
            raise


def test_the_sizes_are_current():
    assert ROWS.keys() == SIZES["sizes"].keys(), "a row is missing, or sizes.toml is stale"
    if INSTALLED == TABLE:
        assert family_sizes.PATH.read_text(encoding="utf-8") == family_sizes.render()


def assert_may_lack_a_row(model_type):
    assert model_type not in SIZES["sizes"], f"{model_type} has lost its row"
    assert INSTALLED > TABLE, f"{model_type} needs a row in families.toml"


def test_text_models_match_or_are_refused(text_classes):
    matched, refused = [], []
    for model_type, keys, config in default_configs(text_classes):
        if model_type == "moshi_depth":  # has the keys, and layers that never use them
            with pytest.raises(ValueError, match="has no RoPE"):
                rt.Rope.from_config(config)
        elif model_type in REFUSED or model_type not in ROWS:
            if model_type not in REFUSED:
                assert_may_lack_a_row(model_type)
            with pytest.raises(ValueError, match=REFUSED.get(model_type, "pairing=")):
                rt.Rope.from_config(config)
            refused.append(model_type)
        else:
            assert_every_form_matches(config, keys)
            matched.append(model_type)
    total = len(matched) + len(refused)
    print(f"transformers {transformers.__version__}: {len(matched)} of {total}; refused {refused}")
    assert len(matched) >= 160


def test_vision_models_match_or_are_refused():
    matched = []
    for model_type, keys, config in default_configs(upstream.rope_config_classes()[1]):
        if upstream.BEFORE_5_27 and model_type == "minimax_m3_vl_vision":
            continue  # 5.17 drops its third axis
        if model_type in ROWS and not table()[model_type].text:
            assert_every_form_matches(config, keys)
            matched.append(model_type)
        elif "text_config" not in config.sub_configs:
            if model_type not in UNREAD_VISION:
                assert_may_lack_a_row(model_type)
            with pytest.raises(ValueError, match="pairing="):
                rt.Rope.from_config(config)
    print(f"{len(matched)} vision encoders match")
    assert {"qwen2_vl_vision", "qwen3_vl_vision", "glm4v_vision"} <= set(matched)


def runnable_upstreams(cls, keys, seq_len=2):
    """Nothing, where transformers rejects the config or cannot run it."""
    try:
        config = build(cls, **keys)
        kinds = upstream.layer_types(config)
        return config, {kind: Upstream(config, kind, seq_len) for kind in kinds}
    except Exception:
        return None, {}


def outcomes(classes, name, edit):
    """Each comparison's model, layer type, upstream rotation, and whether it was refused."""
    wrong, (droppers, holds) = [], DROPPED.get(name, ("", None))
    skipped = {*REFUSED, "moshi_depth", *(READ_SINCE_5_17 if upstream.BEFORE_5_27 else ())}
    for model_type, cls in classes.items():
        if model_type not in ROWS or model_type in skipped:
            continue
        keys = {**RUNNABLE.get(model_type, {}), **edit}
        config, wants = runnable_upstreams(cls, keys, LONG if name == "dynamic" else 2)
        for layer_type, want in wants.items():
            for form in ({"model_type": model_type, **keys}, config):
                try:
                    rope = rt.Rope.from_config(form, layer_type=layer_type)
                except ValueError:
                    yield model_type, layer_type, want, True
                    continue
                try:
                    want.assert_matches(rope)
                    yield model_type, layer_type, want, False
                except AssertionError:
                    if model_type not in droppers.split() or not holds(rope, layer_type):
                        wrong.append(f"{model_type} {layer_type} from {type(form).__name__}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("edit", EDITS)
def test_edited_configs_match_or_are_refused(text_classes, edit):
    refused = collections.Counter(found[-1] for found in outcomes(text_classes, edit, EDITS[edit]))
    assert refused[False] >= max(9 * refused[True], 100)


@functools.cache
def source_of(cls):
    return Path(inspect.getfile(cls)).read_text(encoding="utf-8")


@pytest.mark.parametrize("key", OWN_KEYS)
def test_a_key_is_refused_only_where_transformers_ignores_it(text_classes, key):
    classes = {
        model_type: cls
        for model_type, cls in text_classes.items()
        if key in source_of(cls) or key in ("rope_theta", "partial_rotary_factor")
    }
    classes["llama"], refusers = text_classes["llama"], set()
    for model_type, layer_type, want, refused in outcomes(classes, key, {key: OWN_KEYS[key]}):
        if refused and model_type not in refusers:
            refusers.add(model_type)
            unedited = build(classes[model_type], **RUNNABLE.get(model_type, {}))
            assert torch.equal(want.matrix, Upstream(unedited, layer_type).matrix), model_type
    assert ("llama" in refusers) == (key not in ("rope_theta", "rope_interleave"))


def wrapper_classes():
    for model_type, family in table().items():
        if (
            family.text
            and not table()[family.text].text
            and model_type in transformers.CONFIG_MAPPING
        ):
            cls = transformers.CONFIG_MAPPING[model_type]
            if "text_config" in cls.sub_configs:
                yield model_type, family, cls


def test_nested_text_configs_get_their_type_and_defaults_from_the_outer_model():
    matched = 0
    for model_type, family, cls in wrapper_classes():
        if family.text in REFUSED or "assistant" in model_type:  # assistants reject the defaults
            continue
        if upstream.BEFORE_5_27 and model_type == "fuyu":  # states two bases
            continue
        inner = {"rms_norm_eps": 1e-5, **RUNNABLE.get(family.text, {})}
        if model_type == "fun_asr_nano":  # must equal its adaptor's
            inner["hidden_size"] = 1024
        if family.any_text or upstream.BEFORE_5_27:  # 5.17 often insists on one
            inner["model_type"] = family.text
        try:
            config = build(cls, text_config=inner)
        except ImportError:  # the vision tower needs timm
            continue
        assert load(config)["model_type"] == config.text_config.model_type
        for layer_type in upstream.layer_types(config.text_config):
            want = Upstream(config.text_config, layer_type)
            for form in (config, {"model_type": model_type, "text_config": inner}):
                try:
                    want.assert_matches(rt.Rope.from_config(form, layer_type=layer_type))
                except AssertionError as error:
                    error.add_note(f"{model_type}, {layer_type}, from {type(form).__name__}")
                    raise
        matched += 1
    assert matched >= 60


def test_head_counts_match_the_configs_own(text_classes):
    checked = 0
    for model_type, keys, config in default_configs(text_classes):
        if model_type not in table() or model_type == "moshi_depth" or config.is_heterogeneous:
            continue
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        if upstream.is_latent(config) or model_type == "falcon":  # multi-query by default
            kv_heads = 1
        assert head_counts(config) == (heads, kv_heads), model_type
        if model_type != "jetmoe":  # derives its count from its experts, and always saves it
            assert head_counts({"model_type": model_type, **keys}) == (heads, kv_heads), model_type
        checked += 1
    assert checked >= 150
