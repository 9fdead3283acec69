"""Each row of docs/recipes.md, against what the model's own attention module hands to attention."""

import re
from pathlib import Path

import pytest
import torch
import transformers

import rope_triton as rt
from tests.oracle import DEVICE, randn

PAGE = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text("utf-8")
ROWS = dict(re.findall(r"^\| ([^|]+?) \| [^|]+ \| `(.+)` \|$", PAGE, re.M))
LENGTH = 6
SIZES = {
    "vocab_size": 8,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
LLAMA4 = {"num_local_experts": 1, "intermediate_size_mlp": 8, "floor_scale": 2}
WARMING = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2}
TEXT_MODELS = {
    "Qwen3": ("qwen3", {}),
    "Gemma 3": ("gemma3_text", {"layer_types": ["full_attention"]}),
    "Cohere": ("cohere", {"use_qk_norm": True}),
    "StableLM": ("stablelm", {"qk_layernorm": True}),
    "Chameleon": (
        "chameleon",
        {
            "vocabulary_map": {},
            "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 2},
        },
    ),
    "Persimmon": ("persimmon", {"num_key_value_heads": 4}),
    "OLMo 2": ("olmo2", {}),
    "MiniMax-M2": ("minimax_m2", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "HunYuan": ("hunyuan_v1_dense", {}),
    "Llama 4": ("llama4_text", {**LLAMA4, "no_rope_layers": [1]}),
    "Llama 4, layers without RoPE": ("llama4_text", {**LLAMA4, "no_rope_layers": [0]}),
    "nanochat": ("nanochat", {}),
    "Ministral 3": (
        "ministral3",
        {
            "max_position_embeddings": 8,
            "rope_parameters": {**WARMING, "rope_theta": 1e4, "llama_4_scaling_beta": 0.5},
        },
    ),
    "DeepSeek-V3": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "head_dim": 64,
            "q_lora_rank": None,
            "kv_lora_rank": 8,
            "v_head_dim": 8,
        },
    ),
}
IMAGE_MODELS = ("FLUX", "Wan", "LTX")


class Reached(Exception):
    """Carries q and k, `[B, S, H, D]`, out of a forward pass."""


def stop_at_attention(_module, q, k, *_, **__):
    raise Reached(q.transpose(1, 2), k.transpose(1, 2))


def outputs_of(module):
    found = {}
    for name, child in module.named_children():
        child.register_forward_hook(lambda _m, _a, y, name=name: found.update({name: y}))
    return found


def norm_names(attention):
    """`w`, `b` and `eps`, with random values."""
    norms = [
        m for name, m in attention.named_children() if re.match(r"(norm_[qk]|[qk]\w*norm)$", name)
    ]
    for parameter in (p for norm in norms for p in norm.parameters()):
        torch.nn.init.normal_(parameter)

    def gathered(norm, kind):
        own = [p for name, p in norm.named_parameters() if name.endswith(kind)]
        return own[0] if len(own) == 1 else torch.stack(own) if own else None

    parts = (part for norm in norms for part in norm.modules())
    eps = next(
        (vars(x)[name] for x in parts for name in ("eps", "variance_epsilon") if name in vars(x)),
        None,
    )
    return {
        "w": [gathered(x, "weight") for x in norms],
        "b": [gathered(x, "bias") for x in norms],
        "eps": eps,
    }


def check_row(name, attention, theirs, q, k, names):
    keywords = eval(f"dict({ROWS[name]})", {**vars(rt), **names})
    ours = (rt.apply_rope if "freqs" in keywords else names["rope"])(
        q, k, layout="bshd", **keywords
    )
    if name == "DeepSeek-V3":
        theirs = theirs[0], theirs[1][:, :, :1, 128:]
    torch.testing.assert_close(list(ours), list(theirs), atol=2e-5, rtol=1e-5)
    seeds, leaves = [torch.randn_like(y) for y in ours], list(attention.parameters())
    gradients = (
        torch.autograd.grad(y, leaves, seeds, retain_graph=True, materialize_grads=True)
        for y in (ours, theirs)
    )
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


def test_every_row_is_tested():
    assert set(ROWS) == {*TEXT_MODELS, *IMAGE_MODELS}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(name, launches):
    model_type, changes = TEXT_MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    transformers.AttentionInterface.register("stop", stop_at_attention)
    model = transformers.AutoModel.from_config(config, attn_implementation="stop").to(DEVICE)
    attention = model.layers[0].self_attn
    rope = (
        rt.Rope(16)
        if name == "nanochat"
        else rt.Rope.from_config(config.to_dict() | {"no_rope_layers": [1]})
    )
    names = {
        **norm_names(attention),
        "rope": rope.to(DEVICE),
        "positions": torch.arange(LENGTH, device=DEVICE),
    }
    found = outputs_of(attention)
    with pytest.raises(Reached) as reached:
        model(inputs_embeds=randn(2, LENGTH, 64), use_cache=False)
    if name == "Persimmon":
        q, k, _ = found["query_key_value"].unflatten(-1, (4, 3, 16)).unbind(-2)
    elif name == "DeepSeek-V3":
        q, k = found["q_proj"].unflatten(-1, (4, 192)), found["kv_a_proj_with_mqa"][:, :, None, 8:]
    else:
        q, k = (found[f"{x}_proj"].unflatten(-1, (-1, 16)) for x in "qk")
    check_row(name, attention, reached.value.args, q, k, names)
    assert len(launches) == 2


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_image_model(name, launches, monkeypatch):
    source = pytest.importorskip(f"diffusers.models.transformers.transformer_{name.lower()}")

    def stop(q, k, *_, **__):
        raise Reached(q, k)

    monkeypatch.setattr(source, "dispatch_attention_fn", stop)
    x, angle = (
        randn(2, LENGTH, 64),
        randn(1, LENGTH, 4 if name == "LTX" else 1, 8).repeat_interleave(2, -1),
    )
    cos, sin = angle.cos(), angle.sin()
    if name == "FLUX":
        attention = source.FluxAttention(64, heads=4, dim_head=16, pre_only=True)
        given = {"image_rotary_emb": (cos[0, :, 0], sin[0, :, 0])}
    elif name == "Wan":
        attention = source.WanAttention(
            64, heads=4, dim_head=16, processor=source.WanAttnProcessor()
        )
        given = {"rotary_emb": (cos, sin)}
    else:
        attention = source.LTXAttention(64, heads=4, kv_heads=4, dim_head=16)
        given = {"image_rotary_emb": (cos.flatten(2), sin.flatten(2))}
    names, found = (
        {**norm_names(attention.to(DEVICE)), "cos": cos, "sin": sin},
        outputs_of(attention),
    )
    with pytest.raises(Reached) as reached:
        attention(x, **given)
    q, k = (found[f"to_{x}"].unflatten(-1, (4, 16)) for x in "qk")
    check_row(name, attention, reached.value.args, q, k, names)
    assert len(launches) == 2


def test_fluxs_axes():
    source = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    ids, q, counts = torch.rand(LENGTH, 3, device=DEVICE) * 9, randn(1, LENGTH, 2, 128), [8, 28, 28]
    rope = rt.Rope(
        128, scaling=rt.axes.Axial(counts), axes=rt.axes.sections(counts), pairing="interleaved"
    )
    tables = source.FluxPosEmbed(10_000, [16, 56, 56])(ids)
    want = source.apply_rotary_emb(q, tables, sequence_dim=1)
    torch.testing.assert_close(rope(q, None, ids.T[:, None], layout="bshd")[0], want)


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_no_eps_means_what_it_does_in_torch(dtype, backend):
    q = randn(3, 2, 16, dtype=dtype) * 1e-3
    got, _ = rt.apply_rope(q, None, None, layout="thd", norm=rt.QKNorm(None, None, None))
    torch.testing.assert_close(got, torch.nn.RMSNorm(16, elementwise_affine=False)(q))
