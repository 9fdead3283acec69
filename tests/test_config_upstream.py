"""Finds the RoPE models of the installed transformers, and runs their own rotary code."""

import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import rope_triton as rt

transformers = pytest.importorskip("transformers")


def release(version):
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


BEFORE_5_27 = release(transformers.__version__) < (5, 27)
RTOL = 5e-6
# No angle passes 1, so no sine or cosine nears a zero, and a relative bound holds for them all.
# That is what shows a wrong axis on the slowest frequency.
AXIS_POSITIONS = (1.0, 0.5, 0.25, 0.125)
ROPE_KEYS = {"rope_parameters", "rope_theta", "rotary_dim", "rotary_value"}
# Positions are coordinates or times that these compute themselves; none is a text model.
NOT_TEXT = re.compile(r"dinov3|sapiens|loftr|musicflamingo|_dit$|^llama4_vision|^molmo3$")
# Their attention slices off the rotated channels before it calls the apply function.
SLICED = {"phi", "persimmon", "stablelm", "gpt_neox_japanese", "gptj", "codegen"}
SINE_TABLES = {"gptj", "codegen", "roformer"}
ROTARY_CLASSES = {
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerRotaryEmbedding",
    "qwen3_omni_moe_talker_code_predictor": "Qwen3OmniMoeRotaryEmbedding",
    "deepseek_ocr2_encoder": "DeepseekOcr2VisionRotaryEmbedding",
}


def modeling(config_class):
    return importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))


@functools.cache
def rope_config_classes():
    """`(text, vision)`: config classes by model_type, for models whose code rotates."""
    text, vision = {}, {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_bytes()
        if b"RotaryEmbedding(" not in source and b"def apply_rotary_pos" not in source:
            continue
        name = path.stem.replace("modeling_", "configuration_")
        module = importlib.import_module(f"transformers.models.{path.parent.name}.{name}")
        for cls in vars(module).values():
            if not (inspect.isclass(cls) and cls.__module__ == module.__name__):
                continue
            fields = getattr(cls, "__dataclass_fields__", {})
            if ROPE_KEYS & fields.keys() and cls.model_type and "text_config" not in fields:
                is_text = cls.default_rope_type != "axial" and not NOT_TEXT.search(cls.model_type)
                (text if is_text else vision).setdefault(cls.model_type, cls)
    return text, vision


def build(cls, **keys):
    return cls(**copy.deepcopy(keys))  # transformers writes into the dicts that it is given


@functools.cache
def rotary_class(cls):
    module = modeling(cls)
    if cls.model_type in ROTARY_CLASSES:
        return getattr(module, ROTARY_CLASSES[cls.model_type])
    names = [name for name in vars(module) if name.endswith("RotaryEmbedding")]
    axial = [n for n in names if hasattr(getattr(module, n), "compute_axial_rope_parameters")]
    names = axial if cls.default_rope_type == "axial" else [n for n in names if n not in axial]
    wanted = cls.__name__.removesuffix("Config") + "RotaryEmbedding"
    annotated = [
        name
        for name in names
        if cls.__name__ in str(inspect.signature(getattr(module, name).__init__))
    ]
    return getattr(module, wanted if wanted in names else min(annotated or names, key=len))


def rotary_module(config):
    """None for the models that keep a table of sines instead."""
    return None if config.model_type in SINE_TABLES else rotary_class(type(config))(config)


def layer_types(config):
    kinds = getattr(rotary_module(config), "rope_type", None)
    return sorted(kinds) if isinstance(kinds, dict) else [None]


def layer_config(config, layer_type):
    if not config.is_heterogeneous:
        return config
    return config.per_layer_config[config.layer_types.index(layer_type) if layer_type else 0]


def is_latent(config):
    return hasattr(config, "qk_nope_head_dim")


def head_size(config):
    if is_latent(config):
        return config.qk_rope_head_dim
    width = config.embed_dim if config.model_type == "qwen2_vl_vision" else config.hidden_size
    stated = None if config.model_type in SINE_TABLES else getattr(config, "head_dim", None)
    return stated or width // config.num_attention_heads


def axis_count(config, rotary):
    if config.default_rope_type == "axial":
        return 3 if config.model_type == "minimax_m3_vl_vision" else 2
    if config.model_type == "neomme":
        return 2
    return 3 if hasattr(rotary, "mrope_section") else 0


def apply_function(config):
    module = modeling(type(config))
    names = ["apply_rotary_pos_emb", "apply_rotary_emb"]
    can_choose = "rope_interleave" in config.__dataclass_fields__
    if is_latent(config) and (not can_choose or config.rope_interleave):
        names.insert(0, "apply_rotary_pos_emb_interleave")
    if config.default_rope_type == "axial":
        names.insert(0, "apply_rotary_pos_emb_vision")
    return next(getattr(module, name) for name in names if hasattr(module, name))


def apply_tables(config, x, tables):
    """x is `[1, heads, tokens, head_dim]`."""
    apply = apply_function(config)
    if config.default_rope_type == "axial":
        return apply(*[x[0].transpose(0, 1)] * 2, *tables)[0].transpose(0, 1)[None]
    if config.model_type == "llama4_text":
        return apply(*[x.transpose(1, 2)] * 2, tables)[0].transpose(1, 2)
    if isinstance(tables, torch.Tensor):
        return apply(x, x, tables)[0]
    width = tables[0].shape[-1] if config.model_type in SLICED else x.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    parameters = list(inspect.signature(getattr(apply, "forward", apply)).parameters)
    if parameters[1] == "cos":
        return torch.cat([apply(turned, *tables), kept], -1)
    if parameters[1] != "k":  # with a hub kernel, the function is a module that takes *args
        raise NotImplementedError(f"{config.model_type} applies RoPE with {parameters}")
    return torch.cat([apply(turned, turned, *tables)[0], kept], -1)


def rotate_from_sines(config, x):
    """The rotation at position 1 of GPT-J, CodeGen and RoFormer."""
    module = modeling(type(config))
    if config.model_type == "roformer":
        table = module.RoFormerSinusoidalPositionalEmbedding(2, x.shape[-1]).create_weight()
        rotate = module.RoFormerSelfAttention.apply_rotary_position_embeddings
        return rotate(table[None, None, 1:], x, x)[0]
    width = config.rotary_dim
    sin, cos = module.create_sinusoidal_positions(2, width)[None, 1:].chunk(2, -1)
    turned = module.apply_rotary_pos_emb(x[..., :width].transpose(1, 2), sin, cos)
    return torch.cat([turned.transpose(1, 2), x[..., width:]], -1)


def assert_close(got, want):
    """The sweep compares thousands of times, and `allclose` is the quicker way to a yes."""
    if got.shape != want.shape or not torch.allclose(got, want, rtol=RTOL, atol=0):
        torch.testing.assert_close(got, want, rtol=RTOL, atol=0)


class Upstream:
    """What transformers does to each channel of a head, in a sequence of `seq_len` tokens."""

    @torch.no_grad()
    def __init__(self, config, layer_type=None, seq_len=2):
        rotary = rotary_module(config)
        layer = layer_config(config, layer_type)
        axes = axis_count(config, rotary)
        self.seq_len, self.frequencies = seq_len, None
        self.basis = torch.eye(head_size(layer))[None, :, None]
        self.positions = torch.tensor(AXIS_POSITIONS[:axes])[:, None, None] if axes else None
        if rotary is None:
            self.matrix = rotate_from_sines(config, self.basis)
            return
        # The second token only tells the module how long the sequence is.
        first = torch.ones(1, 1) if self.positions is None else self.positions
        positions = torch.cat([first, torch.full_like(first, seq_len - 1)], -1)
        if config.default_rope_type == "axial":
            positions = positions[:, 0].T
        x = self.basis.expand(-1, -1, 2, -1)
        tables = rotary(x, positions, *([layer_type] if layer_type else []))
        self.matrix = apply_tables(layer, x, tables)[:, :, :1]
        self.frequencies = getattr(rotary, f"{layer_type}_inv_freq" if layer_type else "inv_freq")
        if config.default_rope_type == "axial":
            self.frequencies = self.frequencies.repeat(axes)
        if config.model_type == "ernie4_5_vl_moe_text":  # stored by axis, and put back in order
            self.frequencies = self.frequencies.sort(descending=True).values

    def assert_matches(self, rope):
        assert rope.head_dim == self.basis.shape[-1]
        assert (rope.axes is None) == (self.positions is None)
        freqs = rope.frequencies(self.seq_len)
        if self.frequencies is not None:
            assert_close(freqs, self.frequencies)
        positions = torch.ones(1, 1) if self.positions is None else self.positions
        matrix, _ = rt.reference.apply_rope(
            self.basis, None, freqs, positions, layout="bhsd", pairing=rope.pairing,
            rotary_start=rope.rotary_start, scale=rope.scale, axes=rope.axes,
        )  # fmt: skip
        assert_close(matrix, self.matrix)


@pytest.mark.parametrize(
    "mistake",
    [
        {"pairing": "interleaved"},
        {"base": 1_000_020.0},
        {"scaling": rt.scaling.YaRN(1.0, 4096, attention_factor=1.0001)},
        {"axes": (*rt.axes.sections([16, 24, 23]), 1)},
        {"axes": None},
    ],
    ids=str,
)
def test_the_comparison_notices_a_small_mistake(mistake):
    config = transformers.Qwen2VLTextConfig()
    upstream = Upstream(config)
    upstream.assert_matches(rt.Rope.from_config(config))
    with pytest.raises(AssertionError):
        upstream.assert_matches(rt.Rope.from_config(config, **mistake))


# On both sides of the first steps, and far beyond them.
POSITIONS = torch.tensor([[0, 8190, 8191, 8192, 16382, 16383, 16384, 32768, 262143, 10**6]])


@pytest.mark.parametrize("model_type", ["ministral3", "mistral4"])
@pytest.mark.parametrize(
    "edit", [{}, {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 1000}]
)
def test_mistrals_temperature(model_type, edit):
    config = transformers.CONFIG_MAPPING[model_type]()
    parameters = config.rope_parameters
    parameters.update(edit)
    beta, length = (
        parameters["llama_4_scaling_beta"],
        parameters["original_max_position_embeddings"],
    )
    want = modeling(type(config)).get_llama_4_attn_scale(POSITIONS, beta, length)[:, 0, :, 0]
    native = {"dim": 512, "n_heads": 4, "rope_theta": 1e6}
    native["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": length}
    for form in (config, native, *([] if edit else [{"model_type": model_type}])):
        assert_close(rt.Rope.from_config(form).q_gain(POSITIONS), want)


@pytest.mark.parametrize(
    "keys", [{}, {"floor_scale": 3, "attn_scale": 0.5}, {"attn_temperature_tuning": False}], ids=str
)
def test_llama_4s_temperature_is_what_its_layers_without_rope_apply(keys, monkeypatch):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Llama4TextConfig(**sizes, **keys, attn_implementation="eager")
    module, queries = modeling(type(config)), []

    def record(attention, q, *_, **__):
        queries.append(q)
        return q.transpose(1, 2), None

    monkeypatch.setattr(module, "eager_attention_forward", record)
    attention = module.Llama4TextAttention(config, config.no_rope_layers.index(0))
    x, positions = torch.randn(1, 16_400, 8), torch.arange(16_400)
    with torch.no_grad():
        attention(x, None, None)
        q = attention.q_proj(x)[0]
    for form in (config, {"model_type": "llama4_text", **keys}):
        rope = rt.Rope.from_config(form)
        assert (rope.temperature is None) != config.attn_temperature_tuning
        gain = rope.q_gain(positions)
        assert_close(q if gain is None else q * gain[:, None], queries[0][0, 0])
        assert rt.Rope.from_config(form, layer_type="chunked_attention").q_gain(positions) is None
