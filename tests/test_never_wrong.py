"""Hard cases for autograd. `apply_rope` is right in all; `apply_rope_` is right or refuses.

Each case takes a function `rope(q, k)` and returns tensors to compare with the oracle's.
"""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
)

import rope_triton as rt
from rope_triton._launch import plans
from tests.oracle import (
    DEVICE,
    angles,
    assert_same_bits,
    counted,
    frequencies,
    randn,
    rms_norm,
    rotate,
)

CASES = []


def case(in_place):
    """`in_place` says whether `apply_rope_` must be "right", or "refuses", or "raises" later."""

    def register(function, name=None):
        CASES.append(pytest.param(function, in_place, id=name or function.__name__))

    return register


def leaves():
    return randn(2, 3, 16, grad=True), randn(16, 48, grad=True)


def heads(x):
    return x.unflatten(-1, (-1, 8))


def project(x, w):
    return heads(x @ w[:, :32]), heads(x @ w[:, 32:])


def loss(*tensors):
    return sum((x * (i + 1)).sin().sum() for i, x in enumerate(tensors))


def views(name, in_place, take):
    """`take` gives q, k and the other tensors in the loss, from one packed projection."""

    def run(rope):
        x, w = leaves()
        q, k, *others = take(heads(x @ w / 4))
        return torch.autograd.grad(loss(*rope(q, k), *others), (x, w))

    case(in_place)(run, name)


views("packed_slices", "right", lambda y: (y[:, :, :4], y[:, :, 4:5], y[:, :, 5:]))
views("packed_without_v", "right", lambda y: (y[:, :, :4], y[:, :, 4:]))
views("k_before_q", "right", lambda y: (y[:, :, 2:5], y[:, :, :2], y[:, :, 5:]))
views("alternating_heads", "right", lambda y: (y[:, :, 0::3], y[:, :, 1::3], y[:, :, 2::3]))
views("halves_of_the_batch", "right", lambda y: (y[:1], y[1:]))
views(
    "permuted_bases", "right", lambda y: [(y.transpose(0, 2) * n).transpose(0, 2) for n in (1, 2)]
)
views("split", "refuses", lambda y: y.split([4, 1, 1], 2))
views("chunk", "refuses", lambda y: y.chunk(3, 2))
views("unbind", "refuses", lambda y: y.unflatten(2, (3, 2)).unbind(2))
views("producer_saves_its_output", "raises", lambda y: (y.exp(), y * 2))
views("consumer_saved_the_input", "raises", lambda y: (y, y * 2, y.sin()))


def uses(name, use):
    """`use` turns the rotated q and k into a loss."""

    def run(rope):
        x, w = leaves()
        return torch.autograd.grad(use(*rope(*project(x, w / 4))), (x, w))

    case("right")(run, name)


uses("shared_gradient", lambda q, k: loss(q[:, :, :2] + k))
uses("expanded_gradient", lambda q, k: q.sum() + k.sum())
uses("only_q_used", lambda q, k: loss(q))
uses("only_k_used", lambda q, k: loss(k))
uses("result_changed_in_place", lambda q, k: loss(q.mul_(2), k))


@case("refuses")
def leaf_inputs(rope):
    q, k = randn(2, 3, 2, 8, grad=True), randn(2, 3, 1, 8, grad=True)
    return torch.autograd.grad(loss(*rope(q, k[:])), (q, k))


@case("right")
def frozen_q(rope):
    x, w = leaves()
    q, k = project(x, w / 4)
    return torch.autograd.grad(loss(*rope(q.detach(), k)), (x, w))


@case("right")
def callers_gradient_and_retained_graph(rope):
    x, w = leaves()
    outputs = rope(*project(x, w / 4))
    seeds = [randn(*y.shape) for y in outputs]
    first, second = (torch.autograd.grad(outputs, (x, w), seeds, retain_graph=True) for _ in "12")
    return *first, *second, *seeds


@case("right")
def hooks(rope):
    x, w = leaves()
    seen = []
    q, k = rope(*project(x, w / 4))
    q.register_hook(seen.append)
    k.register_hook(lambda grad: grad * 2)
    return *torch.autograd.grad(loss(q, k), (x, w)), *seen


@case("right")
def twice(rope):
    x, w = leaves()
    return torch.autograd.grad(loss(*rope(*rope(*project(x, w / 4)))), (x, w))


@case("right")
def double_backward(rope):
    x, w = leaves()
    (dx,) = torch.autograd.grad(loss(*rope(*project(x, w / 8))), x, create_graph=True)
    return torch.autograd.grad(dx.square().mean(), (x, w))


@case("right")
def batched_gradients(rope):
    x, w = leaves()
    q, _ = rope(*project(x, w / 4))
    return torch.autograd.grad(q, x, randn(2, *q.shape), is_grads_batched=True)


@case("right")
def autocast(rope):
    x, w = leaves()
    q, k = project(x, w / 4)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        q, k = rope(q, k)
    return torch.autograd.grad(loss(q, k), (x, w))


SAVE_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def checkpointed(name, in_place, frozen, own_inputs=False, **options):
    def run(rope):
        x, w = leaves()
        gain = randn(8, grad=True)
        if frozen:
            x, w = x.detach(), w.detach()

        def region(gain, *inputs):
            q, k = rope(*(inputs if own_inputs else project(*inputs)))
            return loss(q * gain, k * gain)

        checkpoint(
            region, gain, *(project(x, w / 4) if own_inputs else (x, w / 4)), **options
        ).backward()
        return [t.grad for t in (gain, x, w) if t.requires_grad]

    case(in_place)(run, name)


checkpointed("reentrant", "right", False, use_reentrant=True)
checkpointed("reentrant_frozen", "refuses", True, use_reentrant=True)
for frozen in (False, True):
    checkpointed(f"reentrant_own_inputs_{frozen=}", "refuses", frozen, True, use_reentrant=True)
    checkpointed(f"non_reentrant_{frozen=}", "refuses", frozen, use_reentrant=False)
    checkpointed(
        f"non_reentrant_own_inputs_{frozen=}", "refuses", frozen, True, use_reentrant=False
    )
    checkpointed(
        f"selective_{frozen=}", "refuses", frozen, use_reentrant=False, context_fn=SAVE_PRODUCTS
    )


@case("refuses")
def saved_tensor_hooks(rope):
    x, w = leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        q, k = project(x, w / 8)
        total = loss(*rope(q.exp(), k))
    return torch.autograd.grad(total, (x, w))


@case("refuses")
def hooks_that_ended_before_the_call(rope):
    x, w = leaves()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        q, k = project(x, w / 8)
        q = q.exp()
    return torch.autograd.grad(loss(*rope(q, k)), (x, w))


@case("refuses")
def func_grad(rope):
    x, w = leaves()
    return torch.func.grad(lambda x, w: loss(*rope(*project(x, w / 4))), (0, 1))(x, w)


@case("refuses")
def func_vmap(rope):
    return torch.func.vmap(rope, (0, None))(randn(4, 2, 3, 2, 8), randn(2, 3, 1, 8))


@case("refuses")
def func_vmap_of_grad(rope):
    x, w = leaves()
    one = torch.func.grad(lambda w, x: loss(*rope(*project(x[None], w / 4))))
    return [torch.func.vmap(one, (None, 0))(w, x)]


@case("refuses")
def func_jvp(rope):
    x, w = leaves()
    return torch.func.jvp(lambda x: rope(*project(x, w / 4)), (x,), (randn(*x.shape),))[1]


@case("refuses")
def forward_mode(rope):
    q, k = randn(2, 3, 2, 8), randn(2, 3, 1, 8)
    for _ in range(2):  # so that a recent plan matches
        rope(q.clone(), k.clone())
    with forward_ad.dual_level():
        q, _ = rope(forward_ad.make_dual(q, randn(*q.shape)), k)
        return [forward_ad.unpack_dual(q).tangent]


@pytest.mark.parametrize("call", [rt.apply_rope, rt.apply_rope_], ids=["new", "in_place"])
@pytest.mark.parametrize("normed", [False, True], ids=["plain", "norm"])
@pytest.mark.parametrize(("run", "in_place"), CASES)
@pytest.mark.one_in(3)
def test_right_or_refuses(call, normed, run, in_place):
    freqs, weight = frequencies(8), randn(8)
    norm = rt.QKNorm(weight, weight) if normed else None

    def truth(q, k):
        angle = counted(3, freqs, 2)
        cos, sin = angle.cos().float(), angle.sin().float()
        halves = ((rms_norm(x, weight).float() if normed else x).chunk(2, -1) for x in (q, k))
        return tuple(torch.cat((a * cos - b * sin, b * cos + a * sin), -1) for a, b in halves)

    def ours(q, k):
        return call(q, k, freqs, layout="bshd", offset=2, norm=norm)

    torch.manual_seed(1)
    want = run(truth)
    message = "Use apply_rope" if in_place == "refuses" else "modified by an inplace operation"
    plans.known.clear()
    for _ in range(3):  # a new plan, a known one and a recent one
        torch.manual_seed(1)
        if call is rt.apply_rope or in_place == "right":
            torch.testing.assert_close(list(run(ours)), list(want), atol=1e-4, rtol=1e-4)
        else:
            with pytest.raises(RuntimeError, match=message):
                run(ours)


@pytest.mark.parametrize("take", [lambda y: (y[:, :, :4], y[:, :, 4:5]), lambda y: (y[:], None)])
def test_the_callers_own_views_and_their_base_get_right_gradients(take, launches):
    x, freqs = randn(2, 3, 6, 8, grad=True), frequencies(8)
    base, expected = x * 1, x * 1
    rt.apply_rope_(*(taken := take(base)), freqs, layout="bshd")
    for view in take(expected):
        if view is not None:
            view.copy_(rotate(view, counted(3, freqs)))
    got = torch.autograd.grad(loss(taken[0], base), x)
    torch.testing.assert_close(got, torch.autograd.grad(loss(take(expected)[0], expected), x))
    assert len(launches) == 2


def test_a_refusal_writes_nothing():
    packed = randn(3, 6, 8, grad=True) * 1
    before = packed.clone()
    with pytest.raises(RuntimeError, match=r"k is a view from split.*apply_rope_qkv"):
        rt.apply_rope_(packed[:, :3], packed.split(3, 1)[1], frequencies(8), layout="thd")
    assert_same_bits(packed, before)


def test_a_write_without_autograd_is_still_seen_by_it():
    weight, q = randn(3, 1, 8, grad=True), randn(3, 1, 8)
    for _ in range(3):  # every way to a plan
        product = weight * q
        rt.apply_rope_(q, None, frequencies(8), layout="thd")
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def test_second_derivatives_reach_learned_inputs():
    q, freqs, weight = randn(3, 2, 8, grad=True), randn(4, grad=True), randn(8, grad=True)
    positions = (q * 2)[:, 0, 0]  # content-dependent
    ours, _ = rt.apply_rope(q, None, freqs, positions, layout="thd", norm=rt.QKNorm(weight, None))
    results = []
    for y in (ours, rotate(rms_norm(q, weight), angles(positions, freqs))):
        first = torch.autograd.grad(loss(y), (q, freqs), create_graph=True)
        results.append(
            (*first, *torch.autograd.grad(loss(*first), (q, freqs, weight), retain_graph=True))
        )
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_selective_checkpointing_among_plain_layers():
    """The plain layers leave a recent plan, which the recomputation must not take."""
    inputs, freqs = [randn(3, 2, 8, grad=True) for _ in "qk"], frequencies(8)
    saved = [torch.ops.rope_triton.rotate.default]
    policy = functools.partial(create_selective_checkpoint_contexts, saved)

    def layer(q, k, **options):
        return [x.sin() for x in rt.apply_rope(q + 1, k + 1, freqs, layout="thd", **options)]

    def region(q, k):
        return layer(*layer(q, k), pairing="interleaved")

    def gradients(first):
        plans.known.clear()
        return torch.autograd.grad(sum(layer(*layer(*layer(*first(*inputs))))).sum(), inputs)

    selective = functools.partial(checkpoint, region, use_reentrant=False, context_fn=policy)
    torch.testing.assert_close(gradients(selective), gradients(region), rtol=0, atol=0)
