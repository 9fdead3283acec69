"""A cast of a patched model, before `patch` or after, leaves the frequencies in fp32."""

import copy

import pytest
import torch

import rope_triton as rt
from rope_triton.patching import report_of
from tests import oracle
from tests.patched_models import causal_lm, tiny_models, transformers
from tests.test_patch_proofs import Toy

KEPT = "exact angles, from the fp32 frequencies that a cast would have rounded"
FAR = [[1000, 8000]]
SCALINGS = {
    "default": {},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0},
    "longrope": {"short_factor": [1.5] * 8, "long_factor": [4.1] * 8},
}


def llama(kind="default"):
    parameters = {"rope_type": kind, "rope_theta": 1e4, **SCALINGS[kind]}
    parameters |= {"original_max_position_embeddings": 64} if kind != "default" else {}
    return causal_lm("llama", max_position_embeddings=256, rope_parameters=parameters)


def tables(model, positions=FAR, *layer_type):
    return model.model.rotary_emb(oracle.randn(1), oracle.tensor(positions), *layer_type)


def angles_in(report):
    return next(iter(report.patched.values()))


def like_fsdp(model):
    for buffer in model.buffers():
        buffer.data = buffer.bfloat16()
    return model


CASTS = {
    "bf16": lambda model: model.to(torch.bfloat16),
    "fp16": lambda model: model.half(),
    "there and back": lambda model: model.bfloat16().float(),
    "twice": lambda model: model.half().bfloat16(),
    "behind its back": like_fsdp,
}


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("cast", CASTS)
def test_the_tables_keep_their_bits(cast, patch_first):
    model = llama()
    want, plain = tables(model), CASTS[cast](copy.deepcopy(model))
    report = rt.patch(model) if patch_first else None
    CASTS[cast](model)
    report = report or rt.patch(model)
    torch.testing.assert_close(tables(model), want, atol=0, rtol=0)
    assert angles_in(report) == angles_in(rt.patch(model)) == KEPT
    rt.unpatch(model)
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()), atol=0, rtol=0)


@pytest.mark.parametrize("patch_first", [True, False])
def test_the_kernel_gets_the_fp32_frequencies(patch_first, launches):
    model = llama()
    freqs = model.model.rotary_emb.inv_freq.clone()
    if patch_first:
        rt.patch(model)
        model = copy.deepcopy(model)
    model.to(torch.bfloat16)
    report = report_of(model) if patch_first else rt.patch(model)
    q = oracle.randn(1, 2, 2, 16, dtype=torch.bfloat16)
    apply = transformers.models.llama.modeling_llama.apply_rotary_pos_emb
    got = apply(q, q, *model.model.rotary_emb(q, oracle.tensor(FAR)))[0]
    want = oracle.rotate(q.transpose(1, 2), oracle.angles(oracle.tensor(FAR), freqs))
    oracle.assert_rounded(got.transpose(1, 2), want)
    assert (len(launches), angles_in(report)) == (1, KEPT)


@pytest.mark.versions
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("kind", ["dynamic", "yarn", "longrope"])
def test_a_scaling_that_has_seen_a_long_input(kind, patch_first):
    model = llama(kind)
    plain = copy.deepcopy(model)
    if patch_first:
        rt.patch(model)
    tables(model), tables(plain)
    model.bfloat16()
    report = report_of(model) if patch_first else rt.patch(model)
    for positions in (FAR, [[3, 50]], [[9000]]):
        torch.testing.assert_close(*(tables(m, positions) for m in (model, plain)), atol=0, rtol=0)
    assert angles_in(report) == KEPT


def test_frequencies_for_each_layer_type():
    model = causal_lm("gemma3_text")
    kind = model.config.layer_types[0]
    want = tables(model, FAR, kind)
    assert angles_in(rt.patch(model.bfloat16())) == KEPT
    torch.testing.assert_close(tables(model, FAR, kind), want, atol=0, rtol=0)


def test_frequencies_that_were_edited_survive_a_later_cast():
    model = llama()
    rt.patch(model)
    model.model.rotary_emb.inv_freq.div_(3)
    want = tables(model)
    torch.testing.assert_close(tables(model.bfloat16()), want, atol=0, rtol=0)


@pytest.mark.parametrize("cast", ["bf16", "there and back"])
def test_frequencies_that_cannot_be_recovered_are_not_called_exact(cast):
    model = llama()
    model.model.rotary_emb.inv_freq.div_(3)  # which the config does not say
    want = tables(CASTS[cast](model))
    report = rt.patch(model)
    torch.testing.assert_close(tables(model), want, atol=0, rtol=0)
    model(tiny_models.tokens(1, 2))
    assert "fp32 values are lost" in angles_in(report)
    assert "exact" not in str(report)
    assert report.kernel_calls == 1


def test_frequencies_in_the_state_dict_are_saved_as_without_the_patch():
    plain = Toy()
    model, want = copy.deepcopy(plain), plain.rotary.inv_freq.clone()
    rt.patch(model)
    torch.testing.assert_close(model.half().state_dict(), plain.half().state_dict(), atol=0, rtol=0)
    oracle.assert_same_bits(model.rotary.inv_freq, want)
