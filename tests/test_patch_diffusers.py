"""`patch` on diffusers transformers and pipelines."""

import copy
import pickle

import pytest
import torch

import rope_triton as rt
from tests.patched_models import assert_same, with_norm

diffusers = pytest.importorskip("diffusers")

from tests import model_sweep, tiny_diffusers  # noqa: E402

SMALL_FLUX = {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6), "in_channels": 4}


def flux(**changes):
    """A patched model, the same one unpatched, and inputs."""
    plain = tiny_diffusers.build("FluxTransformer2DModel", **SMALL_FLUX | changes)
    model = copy.deepcopy(plain)
    rt.patch(model)
    return model, plain, tiny_diffusers.example_inputs(plain)


@pytest.mark.parametrize(
    ("name", "changes", "launches"),
    [
        # A launch for each stream of the double block, and one for the single block.
        pytest.param("FluxTransformer2DModel", SMALL_FLUX, 3, marks=pytest.mark.versions),
        (
            "HunyuanVideoTransformer3DModel",
            {"attention_head_dim": 16, "rope_axes_dim": (4, 6, 6)},
            3,
        ),
        ("QwenImageTransformer2DModel", {"attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}, 2),
        # One for self-attention, and one each for cross-attention's q and k.
        ("WanTransformer3DModel", {"attention_head_dim": 16}, 3),
        ("LTXVideoTransformer3DModel", {"num_attention_heads": 6, "cross_attention_dim": 384}, 3),
        pytest.param("LTX2VideoTransformer3DModel", {}, 10, marks=pytest.mark.slow),
    ],
)
def test_the_same_results_from_the_kernel(name, changes, launches):
    outcome = model_sweep.check(name, **changes)
    assert outcome.status == model_sweep.PATCHED
    assert (outcome.launches, outcome.fused) == (launches, outcome.norms)


def test_a_token_wider_than_any_head_compiles_with_dynamic_shapes(launches):
    sizes = {"num_attention_heads": 36, "attention_head_dim": 64, "cross_attention_dim": 2304}
    attention = (
        tiny_diffusers.build("LTXVideoTransformer3DModel", **sizes).transformer_blocks[0].attn1
    )
    x, angles = torch.randn(2, 1, 3, 2304, device=attention.to_q.weight.device)
    angles = angles[..., ::2].repeat_interleave(2, -1)
    inputs = {"hidden_states": x, "image_rotary_emb": (angles.cos(), angles.sin())}
    with torch.no_grad():
        want = attention(**inputs)
        rt.patch(attention)
        compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="eager")
        assert_same(compiled(**inputs), want)
    assert with_norm(launches) == [True]


def test_inference_writes_both_streams_into_one_tensor(launches):
    model, plain, inputs = flux(num_single_layers=0)
    counts = []
    for m in (model, plain):
        with torch.inference_mode(), torch.profiler.profile() as profile:
            m.transformer_blocks[0].attn(*torch.ones(2, 1, 2, 32, device=m.device))
        counts.append(sum(event.name == "aten::cat" for event in profile.events()))
    assert counts == [1, 3]  # v's, and also q's and k's
    with torch.no_grad():
        assert_same(model(**inputs), plain(**inputs))
    assert with_norm(launches) == [True] * 4


def test_lora_training_with_checkpointing(launches):
    peft = pytest.importorskip("peft")
    model, plain, inputs = flux(num_layers=0)
    gradients = []
    for m in (model, plain):
        torch.manual_seed(1)
        m.requires_grad_(False)
        m.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_k"], init_lora_weights=False))
        m.train().enable_gradient_checkpointing()
        m(**inputs)[0].square().sum().backward()
        gradients.append([x.grad for x in m.parameters() if x.requires_grad])
    assert_same(*gradients)
    assert with_norm(launches) == [True] * 3


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.fuse_qkv_projections(),
        lambda model: model.set_attention_backend("_native_math"),
        lambda model: model.set_attn_processor(type(*model.attn_processors.values())()),
    ],
    ids=["fused projections", "backend", "processor"],
)
def test_what_is_set_after_patch(change, launches, monkeypatch):
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    model, plain, inputs = flux(num_layers=0)
    change(model), change(plain)
    assert_same(model(**inputs), plain(**inputs))
    assert with_norm(launches) == [True]


def test_a_pipeline(launches):
    plain = tiny_diffusers.build("FluxTransformer2DModel", **SMALL_FLUX, num_layers=0)
    absent = dict.fromkeys(("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, transformer=plain, **absent)
    pipeline.set_progress_bar_config(disable=True)
    prompt = {"prompt_embeds": torch.randn(1, 3, 16), "pooled_prompt_embeds": torch.randn(1, 16)}

    def draw():
        return pipeline(
            **{name: x.to(plain.device) for name, x in prompt.items()}, height=32, width=32,
            num_inference_steps=2, output_type="latent", generator=torch.manual_seed(0),
        ).images  # fmt: skip

    want, report = draw(), rt.patch(pipeline)
    assert_same([draw()], [want])
    assert report.patched["transformer.single_transformer_blocks.0.attn.norm_q and 1 more"]
    assert report.kernel_calls == 2 * 4
    rt.unpatch(pipeline)
    assert torch.equal(draw(), want)
    assert with_norm(launches) == [True] * 2


def test_a_pickle_is_patched(launches):
    model, plain, inputs = flux(num_layers=0)
    assert model.state_dict().keys() == plain.state_dict().keys()
    stored = pickle.dumps(model.single_transformer_blocks)
    rt.unpatch(model)
    model.single_transformer_blocks = pickle.loads(stored)
    assert_same(model(**inputs), plain(**inputs))
    assert with_norm(launches) == [True]
