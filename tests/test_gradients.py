"""Gradients against autograd through the float64 oracle."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import rope_triton as rt
from tests.oracle import (
    DEVICE,
    PAIRINGS,
    angles,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randn,
    rms_norm,
    rotate,
    tensor,
)

COPIES = {"aten::copy_", "aten::cat", "aten::zero_", "aten::fill_", "aten::clone", "aten::add"}


def compare(ours, truth, leaves, tolerance=2e-5):
    outputs, expected = ours(), truth()
    seeds = [torch.randn_like(y) for y in outputs]
    got = torch.autograd.grad(outputs, leaves, seeds)
    want = torch.autograd.grad(expected, leaves, [seed.double() for seed in seeds])
    for a, b in zip(got, want, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())


def in_place(q, k, *args, **kwargs):
    return rt.apply_rope_(q * 1, k * 1, *args, **kwargs)


def packed(q, k, *args, **kwargs):
    return rt.apply_rope_qkv(torch.cat((q, k, k), -2), *args, num_kv_heads=k.shape[-2], **kwargs)[
        :2
    ]


CALLS = pytest.mark.parametrize("call", [rt.apply_rope, in_place, packed])


@CALLS
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("inverse", [False, True])
def test_plain(call, pairing, inverse, backend, launches):
    q, k, freqs = randn(2, 3, 3, 20, grad=True), randn(2, 3, 1, 20, grad=True), frequencies(12)
    options = {"pairing": pairing, "scale": 1.5, "inverse": inverse}
    compare(
        lambda: call(q, k, freqs, layout="bshd", rotary_start=4, offset=10**6, **options),
        lambda: [rotate(x, counted(3, freqs, 10**6), start=4, **options) for x in (q, k)],
        (q, k),
    )
    assert len(launches) == (2 if backend == "kernel" else 0)


@CALLS
@pytest.mark.parametrize(
    ("pairing", "width", "rows", "inverse"),
    [("half", 24, 1, False), ("interleaved", 12, 2, True), ("interleaved_to_half", 8, 1, False)],
)
def test_norm_frequencies_and_positions_together(
    call, pairing, width, rows, inverse, backend, launches
):
    q, k = randn(2, 5, 4, 24, grad=True), randn(2, 5, 2, 24, grad=True)
    weights = {4: randn(24, grad=True), 2: randn(24, grad=True)}
    freqs, positions = randn(rows, width // 2, grad=True), randn(2, 2, 5, grad=True)
    axes, start = [i % 2 for i in range(width // 2)], (24 - width) // 2
    options = {"pairing": pairing, "scale": 0.5, "inverse": inverse}

    def truth(x):
        by_pair = positions[axes].permute(1, 2, 0).unsqueeze(2).double() + 3
        angle = by_pair * freqs.repeat_interleave(x.shape[2] // rows, 0).double()
        return rotate(rms_norm(x, weights[x.shape[2]], 1e-3, 1.0), angle, start=start, **options)

    norm = rt.QKNorm(weights[4], weights[2], 1e-3, 1.0)
    compare(
        lambda: call(
            q,
            k,
            freqs,
            positions,
            layout="bshd",
            axes=axes,
            rotary_start=start,
            offset=3,
            norm=norm,
            **options,
        ),
        lambda: [truth(q), truth(k)],
        (q, k, freqs, positions, *weights.values()),
    )
    assert len(launches) == (2 if backend == "kernel" else 0)


@pytest.mark.parametrize("shape", [(9,), (2, 3), (1, 3)])
def test_tables(shape, backend):
    q, k = randn(2, 3, 2, 16, grad=True), randn(2, 3, 1, 16)
    cos, sin = randn(*shape, 8, grad=True), randn(*shape, 8, grad=True)
    positions = tensor([[1, 1, 8], [0, 1, 2]]) if len(shape) == 1 else None
    rows = ... if positions is None else positions
    options = {"scale": 2.0, "inverse": True}
    compare(
        lambda: rt.apply_rope(q, k, rt.CosSin(cos, sin), positions, layout="bshd", **options),
        lambda: [
            rotate(x, tables=(cos[rows][..., None, :], sin[rows][..., None, :]), **options)
            for x in (q, k)
        ],
        (q, cos, sin),
    )


def test_many_programs_in_bf16_and_deterministic(backend):
    q, k = (randn(2, 37, heads, 128, dtype=torch.bfloat16, grad=True) for heads in (7, 1))
    weight, freqs = randn(128, grad=True), frequencies(128).requires_grad_()
    positions = randn(37, grad=True)

    def ours():
        return rt.apply_rope(q, k, freqs, positions, layout="bshd", norm=rt.QKNorm(weight, weight))

    def truth():
        return [rotate(rms_norm(x, weight), angles(positions, freqs)) for x in (q, k)]

    compare(ours, truth, (weight, freqs, positions))
    first, second = (torch.autograd.grad(ours(), (q, weight, freqs), (q, k)) for _ in range(2))
    for a, b in zip(first, second, strict=True):
        assert_same_bits(a, b)
    wide = q.detach().double().requires_grad_()
    exact = rotate(rms_norm(wide, weight), angles(positions, freqs))
    assert_rounded(first[0], torch.autograd.grad(exact, wide, wide)[0])


def test_padding_passes_its_gradient_and_its_nans_reach_no_parameter(backend):
    x, weight, freqs = randn(7, 2, 8), randn(8, grad=True), frequencies(8).requires_grad_()
    x[5:] = torch.nan
    x.requires_grad_()
    positions = tensor([0, 1, 0, 1, 2])
    compare(
        lambda: rt.apply_rope(
            x, None, freqs, layout="thd", cu_seqlens=tensor([0, 2, 5]), norm=rt.QKNorm(weight, None)
        )[:1],
        lambda: [torch.cat((rotate(rms_norm(x[:5], weight), angles(positions, freqs)), x[5:]))],
        (x, weight, freqs),
    )


@pytest.mark.parametrize("shape", [(0, 2, 8), (3, 0, 8)])
def test_empty(shape):
    q, weight, freqs = randn(*shape, grad=True), randn(8, grad=True), randn(4, grad=True)
    outputs = rt.apply_rope(q, q, freqs, layout="thd", norm=rt.QKNorm(weight, weight))
    grads = torch.autograd.grad(sum(y.sum() for y in outputs), (q, weight, freqs))
    assert grads[0].shape == shape
    assert not grads[1].any()
    assert not grads[2].any()


@pytest.mark.parametrize("call", [rt.apply_rope, in_place])
def test_no_activation_is_saved_and_a_frozen_k_stays_frozen(call):
    freqs = frequencies(8)
    q, k = call(randn(3, 2, 8, grad=True), randn(3, 1, 8), freqs, layout="thd")
    assert [x is freqs for x in q.grad_fn.saved_tensors if x is not None] == [True]
    assert not k.requires_grad


@pytest.mark.parametrize("kind", ["new", "in_place", "packed"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_training_step_copies_nothing(kind, bias, launches):
    x, freqs = randn(2, 3, 8), frequencies(8)
    counts = (4,) if kind == "packed" else (2, 1)
    layers = [torch.nn.Linear(8, 8 * heads, bias, DEVICE) for heads in counts]
    projected = [layer(x) for layer in layers]
    heads = [y.view(2, 3, -1, 8).transpose(1, 2) for y in projected]
    seeds = [randn(2, 3, count, 8).transpose(1, 2) for count in (2, 1, 1)]
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        if kind == "packed":
            outputs = rt.apply_rope_qkv(*heads, freqs, layout="bhsd", num_kv_heads=1)
        else:
            call = rt.apply_rope if kind == "new" else rt.apply_rope_
            outputs = call(*heads, freqs, layout="bhsd")
        weights = [layer.weight for layer in layers]
        torch.autograd.grad(outputs, weights, seeds[: len(outputs)])
    copies = [event for event in trace.events() if event.name in COPIES]
    assert not [event.name for event in copies if not is_by_interpreter(event)]
    assert len(launches) == 2


def is_by_interpreter(event):
    """It copies storages back after a launch, and its rounding fixes use PyTorch."""
    while event.cpu_parent is not None and event.name != "launch":
        event = event.cpu_parent
    return event.name == "launch"


def test_k_alone_has_heads():
    k, weights = randn(3, 2, 8), [randn(8, grad=True) for _ in "qk"]
    compare(
        lambda: rt.apply_rope(k[:, :0], k, frequencies(8), layout="thd", norm=rt.QKNorm(*weights)),
        lambda: [
            rotate(rms_norm(x, w), counted(3, frequencies(8)))
            for x, w in zip((k[:, :0], k), weights, strict=True)
        ],
        weights,
    )


@pytest.mark.parametrize("learned", ["q", "k", "q_weight", "k_weight", "freqs", "positions"])
@pytest.mark.parametrize("inplace", [False, True])
def test_each_input_alone_needs_a_gradient(learned, inplace, backend):
    """With eps=0 and a packed projection, whose padded tile holds zeros."""
    shapes = {
        "q": (3, 3, 8),
        "k": (3, 2, 8),
        "q_weight": (8,),
        "k_weight": (8,),
        "freqs": (4,),
        "positions": (3,),
    }
    x = {name: randn(*shape, grad=name == learned) for name, shape in shapes.items()}

    def ours():
        both, norm = torch.cat((x["q"], x["k"]), 1), rt.QKNorm(x["q_weight"], x["k_weight"], 0.0)
        call = rt.apply_rope_ if inplace else rt.apply_rope
        return [
            torch.cat(
                call(both[:, :3], both[:, 3:], x["freqs"], x["positions"], layout="thd", norm=norm),
                1,
            )
        ]

    def truth():
        normed = torch.cat([rms_norm(x[name], x[f"{name}_weight"], 0.0) for name in "qk"], 1)
        return [rotate(normed, angles(x["positions"], x["freqs"]))]

    compare(ours, truth, [x[learned]])


@pytest.mark.parametrize("rows", [1, 4])
def test_in_place_on_the_first_heads_of_a_projection(rows, backend):
    x, freqs = randn(3, 7, 8, grad=True), randn(rows, 4)

    def ours():
        rt.apply_rope_((whole := x * 1)[:, :4], None, freqs, layout="thd")
        return [whole]

    compare(ours, lambda: [torch.cat((rotate(x[:, :4], counted(3, freqs)), x[:, 4:]), 1)], [x])


def test_repeated_steps_reuse_their_plans(launches):
    q, k, freqs = randn(3, 2, 8, grad=True), randn(3, 1, 8, grad=True), frequencies(8)
    for offset in range(4):
        compare(
            lambda offset=offset: rt.apply_rope(q, k, freqs, layout="thd", offset=offset),
            lambda offset=offset: [rotate(x, counted(3, freqs, offset)) for x in (q, k)],
            (q, k),
        )
    assert len(launches) == 8


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_leaves_its_input_without_a_gradient_in_every_step(used):
    inputs, freqs = [randn(3, 2, 8, grad=True) for _ in "qk"], frequencies(8)
    for _ in range(5):
        y, seed = rt.apply_rope(*inputs, freqs, layout="thd")[used], randn(3, 2, 8)
        found = torch.autograd.grad(y, inputs, seed, allow_unused=True)
        assert found[1 - used] is None
        assert_rounded(found[used], rotate(seed, -counted(3, freqs)))
