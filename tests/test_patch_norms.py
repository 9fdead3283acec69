"""The fused QK-norm: which modules it takes, and that a deferred result never shows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import rope_triton as rt
from bench import layer_cases, layer_counts
from rope_triton.patching import report_of
from tests import oracle
from tests.oracle import DEVICE, randn
from tests.patched_models import (
    assert_same,
    assert_same_logits,
    assert_trains_alike,
    causal_lm,
    tiny_models,
    twins,
    with_norm,
)

tokens = tiny_models.tokens
HEADS, WIDTH = 2, 8


@pytest.mark.skipif(DEVICE.type == "cuda", reason="it counts in the interpreter")
def test_a_qwen3_layer_is_one_launch_and_five_passes():
    with layer_cases.layer("Qwen3", "patched", 16, torch.bfloat16, DEVICE) as layer:
        with layer_counts.eager_kernels() as forward, layer_counts.saved_storages() as saved:
            results = layer()
        gradients = [torch.randn_like(x) for x in results]
        with layer_counts.eager_kernels() as backward:
            layer.backward(results, gradients)
    assert len(forward) == 1
    assert 5 <= sum(forward + backward) / layer.bytes <= 5.2
    assert 1 <= sum(saved.values()) / layer.bytes < 1.02


def test_a_layer_without_rope_gets_the_fused_norm(launches):
    model, plain = twins("exaone4", layer_types=["full_attention"], sliding_window=4)
    assert_trains_alike(model, plain, tokens())
    assert with_norm(launches) == [True, True]
    assert report_of(model).calls == {("norms", "fused"): 2}


def test_a_norm_that_is_called_directly_gives_its_own_bits():
    x = randn(2, 3, 2, 16)
    got, want = (m.model.layers[0].self_attn.q_norm(x) for m in twins())
    oracle.assert_same_bits(got, want)


def with_hook(model, norm):
    norm.register_forward_hook(lambda module, args, result: 2 * result)


def with_pre_hook(model, norm):
    norm.register_forward_pre_hook(lambda module, args: args[0] + 1)


def with_backward_hook(model, norm):
    norm.register_full_backward_hook(lambda module, grads, _: (3 * grads[0],))


def with_adapter(model, norm):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["q_norm"])
    peft.get_peft_model(model, config)
    model.model.layers[0].self_attn.q_norm.modules_to_save.default.weight.data.mul_(2)


def offloaded(model, norm):
    hooks = pytest.importorskip("accelerate.hooks")
    weights = {"weight": norm.weight.detach().cpu()}
    hooks.add_hook_to_module(norm, hooks.AlignDevicesHook(DEVICE, True, weights_map=weights))
    norm.weight.requires_grad_(False)


def parametrized(model, norm):
    parametrize.register_parametrization(norm, "weight", nn.Tanh())


@pytest.mark.parametrize(
    ("change", "patch_first"),
    [
        *((x, True) for x in (with_hook, with_pre_hook, with_backward_hook, parametrized)),
        *((x, first) for x in (with_adapter, offloaded) for first in (True, False)),
    ],
)
def test_a_changed_norm_behaves_as_it_did(change, patch_first, launches):
    model = causal_lm()
    plain = copy.deepcopy(model)
    report = rt.patch(model) if patch_first else None
    for m in (model, plain):
        change(m, m.model.layers[0].self_attn.q_norm)
    report = report or rt.patch(model)
    check = assert_trains_alike if change is with_backward_hook else assert_same_logits
    check(model, plain, tokens())
    assert with_norm(launches)[:2] == [False, True]
    assert sum(report.other_calls.values()) == 1
    assert patch_first or "model.layers.0.self_attn.q_norm" in report.left_alone


def test_a_hook_on_all_modules_sees_the_norms(launches):
    model, seen = twins()[0], []
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: seen.append((m, out))):
        model(tokens())
    assert type(dict(seen)[model.model.layers[0].self_attn.k_norm]) is torch.Tensor
    assert with_norm(launches) == [False]


def test_eps_and_weights_are_read_at_each_call(launches):
    model, plain = twins()
    for attention in (m.model.layers[0].self_attn for m in (model, plain)):
        attention.q_norm.variance_epsilon = 0.5
        attention.k_norm.weight = nn.Parameter(attention.k_norm.weight.flip(0))
    assert_same_logits(model, plain, tokens())
    assert with_norm(launches) == [True, True]


def apply_rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-b, a), -1) * sin[:, None]


class Opaque(torch.autograd.Function):
    """Like FlashAttention, it takes for a constant whatever is no tensor."""

    @staticmethod
    def forward(ctx, x):
        return x.contiguous().clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Layer(nn.Module):
    """Its q is `[B, S, H * D]`."""

    def __init__(self, norm=lambda: nn.RMSNorm(WIDTH)):
        super().__init__()
        self.q_norm, self.k_norm = norm(), norm()

    def forward(self, q, *tables):
        return apply_rope(self.q_norm(q.unflatten(-1, (HEADS, WIDTH))), *tables)


class ToACustomFunction(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        if not tables:
            q = apply_rope(q, *tables)
        return Opaque.apply(q.transpose(1, 2))


class InputEditedMeanwhile(Layer):
    def forward(self, q, *tables):
        raw = (q + 1).unflatten(-1, (HEADS, WIDTH))
        q = self.q_norm(raw)
        raw.data[0] = 5
        return apply_rope(q, *tables).detach() + raw


class ViewEdited(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        view = q.transpose(1, 2)
        view.data.clamp_(max=0.5)
        return apply_rope(q, *tables)


class ModeChangedMeanwhile(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        with torch.no_grad():
            largest = q.max()
        return apply_rope(q, *tables) / largest


class ReadByAClosure(Layer):
    def forward(self, q, *tables):
        def later():
            return Opaque.apply(q)

        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        return apply_rope(later(), *tables)


class BoundInOneBranch(Layer):
    def forward(self, q, *tables):
        q = q.unflatten(-1, (HEADS, WIDTH))
        if not tables:
            k = self.k_norm(q)
        q = apply_rope(self.q_norm(q), *tables)
        return q if tables else q + k


class ChannelsMixed(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH))).transpose(2, 3)
        return apply_rope(q.reshape(q.shape[0], -1, HEADS, WIDTH), *tables)


class TokensTakenForHeads(Layer):
    def __init__(self):
        super().__init__(lambda: nn.RMSNorm(HEADS * WIDTH))

    def forward(self, q, *tables):
        q = self.q_norm(q).view(q.size(0), -1, HEADS, WIDTH).transpose(1, 2)
        return apply_rope(q, *(table[:HEADS] for table in tables))


class NormedTwice(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        return self.k_norm(apply_rope(q, *tables))


class LastTokensTurn(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        q = torch.cat([q[:, :2], apply_rope(q[:, 2:], tables[0][2:], tables[1][2:])], 1)
        return q


class PartsSwapped(Layer):
    def forward(self, q, *tables):
        q = self.q_norm(q.unflatten(-1, (HEADS, WIDTH)))
        q = apply_rope(torch.cat([q[:, 2:], q[:, :2]], dim=1), *tables)
        return q


def run_both(plain):
    """A patched copy's report, once it has given the same results and gradients."""
    plain = tiny_models.liven(plain).to(DEVICE)
    model, results = copy.deepcopy(plain), []
    report = rt.patch(model)
    q, tables, weights = (
        randn(2, 5, HEADS * WIDTH),
        randn(2, 5, WIDTH),
        randn(2 * 5 * HEADS * WIDTH),
    )
    for m in (model, plain):
        inputs = [q.clone().requires_grad_(), *m.parameters()]
        result = m(inputs[0], *tables)
        loss = result.flatten() @ weights
        results.append([result, *torch.autograd.grad(loss, inputs, materialize_grads=True)])
    assert_same(*results)
    return report


@pytest.mark.parametrize(
    ("layer", "norms"),
    [
        (ToACustomFunction, [True]),
        (InputEditedMeanwhile, [True, False]),
        (ViewEdited, [True, False]),
        (ModeChangedMeanwhile, [True, False]),
        (ReadByAClosure, [True, False]),
        (BoundInOneBranch, [True]),
        (ChannelsMixed, [True, False]),
        (TokensTakenForHeads, [True, False]),
        (NormedTwice, [True, True]),
        (LastTokensTurn, [True]),
        (PartsSwapped, [True, True]),
    ],
)
def test_deferring_changes_no_result(layer, norms, launches):
    assert not run_both(layer()).other_calls
    assert with_norm(launches)[: len(norms)] == norms
    assert len(launches) <= 2 * len(norms)


class Clamped(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class EpsOutside(nn.RMSNorm):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps) * self.weight


class FrozenScale(nn.RMSNorm):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt().detach() * self.weight


class WithAKernel(nn.RMSNorm):
    def forward(self, x):
        return Opaque.apply(super().forward(x))


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (lambda: Clamped(WIDTH), "matched none"),
        (lambda: EpsOutside(WIDTH, 1e-6), "matched none"),
        (lambda: FrozenScale(WIDTH, 1e-6), "matched none"),
        (lambda: nn.RMSNorm((HEADS, WIDTH)), "matched none"),
        (lambda: WithAKernel(WIDTH), "may launch a kernel"),
    ],
)
def test_a_module_that_only_has_the_name_is_left_alone(norm, reason, launches):
    report = run_both(Layer(norm))
    assert reason in report.left_alone["q_norm"]
    assert with_norm(launches) == [False, False]


def test_a_norm_that_widens_its_input_runs_itself(launches):
    model, plain = twins()
    for m in (model, plain):
        m.bfloat16().model.layers[0].self_attn.q_norm.float()
    for m in (model, plain):
        with pytest.raises(RuntimeError, match="same dtype"):
            m(tokens())
    assert "the norm would return another dtype than its input's" in report_of(model).other_calls
