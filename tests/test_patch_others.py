"""`patch` beside the libraries that also change a model: Liger, `Trainer` and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist

import rope_triton as rt
from tests.oracle import DEVICE
from tests.patched_models import (
    causal_lm,
    loss_and_gradients,
    tiny_models,
    transformers,
    with_norm,
)

tokens = tiny_models.tokens
ONLY_THE_PREP = {"fused_linear_cross_entropy": False}


@pytest.fixture
def liger(monkeypatch):
    """Its norm is the model's own here, and notes its calls; its rotation must never run."""
    patches = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.transformers import rope

    def norm(x, weight, eps, offset, *_):
        patches.normed.append(x.shape[-1])
        return torch.nn.functional.rms_norm(x, weight.shape, weight + offset, eps)

    def rotate(*args, **kwargs):
        raise KeyboardInterrupt  # which no probe would catch

    monkeypatch.setattr(patches, "normed", [], raising=False)
    monkeypatch.setattr(LigerRMSNormFunction, "apply", norm)
    monkeypatch.setattr(rope, "dispatch", rotate)
    models = transformers.models
    scopes = [vars(models.qwen3.modeling_qwen3), vars(models.gemma3.modeling_gemma3)]
    before = [dict(scope) for scope in scopes]
    yield patches
    for scope, names in zip(scopes, before, strict=True):
        scope.update(names)


def apply_liger(liger, model_type, model=None):
    options = {"geglu" if "gemma" in model_type else "swiglu": False, **ONLY_THE_PREP}
    liger.MODEL_TYPE_TO_APPLY_LIGER_FN[model_type](model=model, **options)


@pytest.mark.versions
@pytest.mark.parametrize(
    ("model_type", "order"),
    [("qwen3", "Liger first"), ("gemma3_text", "ours first"), ("gemma3_text", "Liger's classes")],
)
def test_beside_liger(model_type, order, liger, launches):
    plain, ids = causal_lm(model_type), tokens()
    model, want = copy.deepcopy(plain), loss_and_gradients(plain, ids)
    if order == "ours first":
        report = rt.patch(model)
    apply_liger(liger, model_type, None if order == "Liger's classes" else model)
    if order == "Liger's classes":
        model = causal_lm(model_type)
        model.load_state_dict(plain.state_dict())
    if order != "ours first":
        report = rt.patch(model)
    assert not liger.normed
    torch.testing.assert_close(loss_and_gradients(model, ids), want, atol=2e-5, rtol=1e-4)
    assert with_norm(launches) == [True, True]
    assert set(liger.normed) == {model.config.hidden_size}
    assert not report.left_alone and not report.other_calls
    rt.unpatch(model)
    with pytest.raises(KeyboardInterrupt):
        model(ids)


def test_a_trainer_that_applies_liger(liger, launches, tmp_path):
    model = causal_lm()
    report = rt.patch(model)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, report_to=[], save_strategy="no", disable_tqdm=True,
        use_liger_kernel=True, liger_kernel_config={"swiglu": False, **ONLY_THE_PREP},
        dataloader_pin_memory=False,
    )  # fmt: skip
    rows = [{"input_ids": row, "labels": row} for row in tokens().cpu()]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert liger.normed
    assert with_norm(launches) == [True, True]
    assert report.kernel_calls == 3


@pytest.mark.versions
def test_fsdp2_casts_the_tables(launches):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    plain, ids = causal_lm("olmo2"), tokens()
    model, exact = copy.deepcopy(plain), loss_and_gradients(plain, ids)[1]
    report, errors = rt.patch(model), []
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for m in (model, plain):
            for part in (*m.model.layers, m):
                fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
            pairs = zip(loss_and_gradients(m, ids)[1], exact, strict=True)
            errors.append(sum((got.full_tensor() - want).square().sum() for got, want in pairs))
    finally:
        dist.destroy_process_group()
    assert errors[0] <= 2 * errors[1]
    assert with_norm(launches) == [True, True]
    assert report.calls == {("norms", "fused"): 2, ("rotations", "with the model's tables"): 1}
