"""What others do to a model's modules, before `patch` or after, still has its effect."""

import copy
import importlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rope_triton as rt
from rope_triton.patching import norm_probe, report_of
from tests.oracle import DEVICE, randint
from tests.patched_models import (
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    causal_lm,
    twins,
    with_norm,
)


@pytest.fixture
def ids():
    return randint(0, 30, 2, 5)


def norms_of(model):
    attention = model.model.layers[0].self_attn
    return attention.q_norm, attention.k_norm


@pytest.fixture
def models():
    """A patched model and a plain one, whose norms' weights matter."""
    model, plain = twins()
    for norm in norms_of(model):
        nn.init.normal_(norm.weight)
    plain.load_state_dict(model.state_dict())
    return model, plain


def test_a_replica_of_data_parallel_gets_its_weights(models, ids, launches, monkeypatch):
    source = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(source, "_get_device_index", lambda x, *_: x)
    monkeypatch.setattr(
        source, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[x.clone() for x in xs]]
    )
    for model in models:
        source.replicate(model, [0])[0](ids, labels=ids).loss.backward()
    assert_same(*([x.grad for x in model.parameters()] for model in models))
    assert with_norm(launches) == [True, True]


@pytest.mark.versions
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("patches_first", [True, False])
def test_fsdp1_sets_weights_as_attributes(models, ids, patches_first, launches):
    from torch.distributed.fsdp import FullyShardedDataParallel

    if not patches_first:
        rt.unpatch(models[0])
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, plain = (FullyShardedDataParallel(m, device_id=ids.device) for m in models)
        if not patches_first:
            rt.patch(model)
        assert_trains_alike(model, plain, ids)
    finally:
        dist.destroy_process_group()
    assert with_norm(launches) == [True, True]


def test_a_weight_that_becomes_a_buffer(models, ids, launches):
    for norm in (norm for model in models for norm in norms_of(model)):
        weight = norm.weight.detach()
        del norm.weight
        norm.register_buffer("weight", weight)
    assert_same_logits(*models, ids)
    assert with_norm(launches) == [True]


def test_a_bias_that_the_norm_never_reads(models, ids):
    for norm in (norm for model in models for norm in norms_of(model)):
        norm.bias = torch.ones_like(norm.weight)
    assert_same_logits(*models, ids)
    assert report_of(models[0]).other_calls == {"the norm has gained or lost a weight or a bias": 2}


@pytest.mark.parametrize("size", [0, 5])
def test_norms_that_are_sharded_when_it_patches(ids, size, launches):
    plain = causal_lm()
    model = copy.deepcopy(plain)
    for norm in norms_of(model):
        norm.weight.data = norm.weight.data[:size]
    rt.patch(model)
    for norm, whole in zip(norms_of(model), norms_of(plain), strict=True):
        norm.weight.data = whole.weight.data
    assert_same_logits(model, plain, ids)
    assert with_norm(launches) == [False]


def test_a_failed_patch_leaves_nothing_behind(monkeypatch):
    model = causal_lm()
    cls = type(model.model.rotary_emb)
    monkeypatch.setattr(norm_probe, "probe_norms", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rt.patch(model)
    assert type(model.model.rotary_emb) is cls
    with pytest.raises(ValueError, match="must be patched"):
        report_of(model)


def halved(module, args, tables):
    return tuple(x / 2 for x in tables) if "Rotary" in type(module).__name__ else None


def test_a_rotary_hook_that_runs_first(models, ids, launches):
    for model in models:
        model.model.rotary_emb.register_forward_hook(halved, prepend=True)
    assert_same_logits(*models, ids)
    assert launches


def test_a_global_hook(models, ids, launches):
    with nn.modules.module.register_module_forward_hook(halved):
        assert_same_logits(*models, ids)
    assert launches


def test_another_forward_for_the_rotary_class(models, ids, launches, monkeypatch):
    model, plain = models
    cls = type(plain.model.rotary_emb)
    own = cls.forward
    monkeypatch.setattr(
        cls, "forward", lambda self, x, position_ids: own(self, x, position_ids / 4)
    )
    for patched in (model, copy.deepcopy(model)):
        assert_same_logits(patched, plain, ids)
    assert len(launches) == 2


@pytest.mark.versions
def test_another_rotate_half(models, ids, monkeypatch):
    model, plain = models
    source = sys.modules[type(plain).__module__]
    own = source.rotate_half
    monkeypatch.setattr(source, "rotate_half", lambda x: -own(x))
    assert_same_logits(model, plain, ids)
    assert list(report_of(model).other_calls) == ["something has replaced a function that it calls"]
    report = rt.patch(model)
    assert_same_logits(model, plain, ids)
    assert report.kernel_calls == 3


def test_the_first_report_goes_on_counting(ids):
    model = causal_lm()
    first = rt.patch(model)
    assert rt.patch(model) is first
    model(ids)
    assert first.kernel_calls == 3


def test_a_report_in_stored_format_1():
    report = object.__new__(rt.patching.PatchReport)
    report.__setstate__({"patched": {"rotary_emb": "exact angles"}, "left_alone": {}})
    assert (str(report), report.kernel_calls) == ("Patched:\n  rotary_emb: exact angles", 0)
