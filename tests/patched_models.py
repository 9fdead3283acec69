"""Tiny language models in pairs, one patched and one not, and how to compare them."""

import copy

import pytest
import torch

import rope_triton as rt

transformers = pytest.importorskip("transformers")

from tests import tiny_models  # noqa: E402
from tests.model_sweep import gap  # noqa: E402


def causal_lm(model_type="qwen3", layers=1, **changes):
    # Large weights make attention sharp, so that a wrong angle shows in the logits.
    sizes = {"hidden_size": 32, "head_dim": 16, "initializer_range": 0.2}
    kinds = getattr(tiny_models.tiny_config(model_type), "layer_types", None)
    sizes |= {"num_hidden_layers": layers} | ({"layer_types": kinds[:layers]} if kinds else {})
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    return tiny_models.build(model_type, cls, **sizes | changes)


def twins(model_type="qwen3", layers=1, **changes):
    """A patched model, and the same one unpatched."""
    model = causal_lm(model_type, layers, **changes)
    plain = copy.deepcopy(model)
    rt.patch(model)
    return model, plain


def loss_and_gradients(model, ids, **inputs):
    model.zero_grad()
    loss = model(ids, labels=ids, **inputs).loss
    loss.backward()
    return [loss.detach()], [x.grad for x in model.parameters() if x.requires_grad]


def assert_same(got, want):
    assert gap(list(got), list(want)) < 2e-5


def assert_trains_alike(model, plain, ids, **inputs):
    got, want = (loss_and_gradients(m, ids, **inputs) for m in (model, plain))
    assert_same(got[0], want[0])
    for ours, theirs in zip(got[1], want[1], strict=True):
        assert_same([ours], [theirs])


def assert_same_logits(model, plain, ids, **inputs):
    with torch.no_grad():
        assert_same([model(ids, **inputs).logits], [plain(ids, **inputs).logits])


def with_norm(launches):
    """For each launch, whether it norms."""
    return [launch.norm is not None for launch in launches]
