"""A patched model under `torch.compile`: one graph, and the kernel only where it saves passes."""

import pytest
import torch

import rope_triton as rt
from bench import layer_cases, layer_counts
from rope_triton.patching import report_of
from rope_triton.patching.report import COMPILER_WINS
from tests.oracle import DEVICE
from tests.patched_models import (
    assert_same_logits,
    assert_trains_alike,
    tiny_models,
    transformers,
    twins,
    with_norm,
)

tokens = tiny_models.tokens


@pytest.fixture(autouse=True)
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.versions
def test_a_layer_under_inductor(launches):
    with layer_cases.layer("Qwen3", "unpatched", 2, torch.float32, DEVICE) as plain:
        want = plain()
        gradients = [torch.randn_like(x) for x in want]
        want += plain.backward(want, gradients)
        weights, leaves = plain.attention.state_dict(), plain.leaves
    with layer_cases.layer("Qwen3", "patched", 2, torch.float32, DEVICE) as layer:
        layer.attention.load_state_dict(weights)
        for ours, theirs in zip(layer.leaves, leaves, strict=True):
            ours.data.copy_(theirs)
        got = torch.compile(layer, fullgraph=True)()
        got += layer.backward(got, gradients)
    torch.testing.assert_close(got, want)
    assert with_norm(launches) == [True, True]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_fullgraph_compile_after_an_unpatched_twin(backend, launches):
    model, plain = twins()
    ids = tokens()
    torch.compile(plain, fullgraph=True, backend=backend)(ids, labels=ids)
    assert not launches
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_trains_alike(compiled, plain, ids)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(ids, labels=ids)
    assert with_norm(launches) == [True] * 3
    assert report_of(model).kernel_calls == 3  # two norms and a rotation, as they were traced


@pytest.mark.parametrize(
    "model_type", ["gemma3_text", pytest.param("olmo3", marks=pytest.mark.slow)]
)
def test_compile_with_dynamic_shapes(model_type, launches):
    model, plain = twins(model_type)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    assert_same_logits(compiled, plain, tokens(length=5), use_cache=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_logits(compiled, plain, tokens(length=9), use_cache=False)
    assert with_norm(launches) == [True] * 2


def test_compiling_each_layer_apart(launches):
    model, plain = twins(layers=2)
    model.model.layers[0].compile(fullgraph=True, backend="eager")
    model.model.layers[1].compile(fullgraph=True, backend="eager")
    for first in (0, 100):
        positions = torch.arange(first, first + 14, 2, device=DEVICE)[None]
        mask = torch.ones_like(tokens())
        inputs = {"position_ids": positions, "attention_mask": mask, "use_cache": False}
        assert_same_logits(model, plain, tokens(), **inputs)
    assert with_norm(launches) == [True] * 4


@pytest.mark.versions
@pytest.mark.skipif(
    isinstance(transformers.models.qwen3.modeling_qwen3.apply_rotary_pos_emb, torch.nn.Module),
    reason="with the `kernels` package, an unpatched model does not compile this way either",
)
def test_compile_with_gradient_checkpointing(launches):
    model, plain = twins()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(model.train(), fullgraph=True, backend="aot_eager")
    assert_trains_alike(compiled, plain.train(), tokens(), use_cache=False)
    assert len(launches) == 3


@pytest.mark.parametrize("lacks", ["a norm", "a rotation"])
def test_it_steps_aside_where_inductor_needs_one_kernel(lacks, launches):
    no_rope = {"layer_types": ["full_attention"], "sliding_window": 4}
    model, plain = twins("llama") if lacks == "a norm" else twins("exaone4", **no_rope)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with (
        torch._inductor.config.patch(force_pointwise_cat=True),  # as on a GPU
        pytest.warns(UserWarning, match=COMPILER_WINS),
    ):
        assert_same_logits(compiled, plain, tokens(), use_cache=False)
    assert not launches
    assert set(report_of(model).other_calls) == {COMPILER_WINS}


@pytest.mark.parametrize(
    ("model", "training"),
    [
        pytest.param(model, training, marks=[pytest.mark.slow] * (model != "Qwen3" or training))
        for model in (*layer_cases.TEXT, *layer_cases.IMAGES)
        for training in (False, True)
    ],
)
def test_inductor_makes_no_more_passes_of_a_patched_layer(model, training):
    moved = {}
    for way in ("unpatched", "patched"):
        case = layer_cases.layer(model, way, 32, torch.bfloat16, DEVICE)
        with case as layer, torch.set_grad_enabled(training):
            moved[way] = sum(layer_counts.compiled_kernels(layer)) / layer.bytes
    assert 2 <= moved["patched"] <= moved["unpatched"]


@pytest.mark.versions
def test_a_rotation_defined_inside_its_layer_compiles(launches):
    pytest.importorskip("diffusers")
    with layer_cases.layer("Wan", "patched", 2, torch.float32, DEVICE) as layer:
        want = layer()
        launches.clear()
        layer.attention.compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(layer(), want)
    assert len(launches) == 1


def test_patching_a_compiled_diffusers_block_compiles_it_anew(launches):
    pytest.importorskip("diffusers")
    with layer_cases.layer("FLUX", "unpatched", 2, torch.float32, DEVICE) as layer:
        layer.attention.compile(fullgraph=True, backend="eager")
        want = layer()
        rt.patch(layer.attention)
        torch.testing.assert_close(layer(), want)
        rt.unpatch(layer.attention)
        layer()
    assert with_norm(launches) == [True]
