"""flash-attn's adapters against the float64 oracle, with all that autograd can do around them."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rope_triton as rt
from rope_triton.compat import flash_attn
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randn,
    rotate,
    tensor,
)

BOTH_PAIRINGS = pytest.mark.parametrize("interleaved", [False, True])


def pairing(interleaved):
    return "interleaved" if interleaved else "half"


def tables(width, rows=40):
    angle = counted(rows, frequencies(width))[:, 0]
    return angle.cos().float(), angle.sin().float()


@BOTH_PAIRINGS
@pytest.mark.parametrize("inplace", [False, True])
def test_packed_sequences(interleaved, inplace, launches):
    x = randn(6, 2, 16)
    want = rotate(
        x, angles(tensor([3, 4, 0, 1, 2, 3]), frequencies(8)), pairing=pairing(interleaved)
    )
    got = flash_attn.apply_rotary_emb(
        x, *tables(8), interleaved, inplace, tensor([3, 0]), tensor([0, 2, 6], torch.int32), 4
    )
    assert_rounded(got, want)
    assert (got is x) == inplace
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("call", "shape", "options", "turned"),
    [
        (flash_attn.apply_rotary_emb_qkv_, (3, 2), {}, 4),
        (flash_attn.apply_rotary_emb_qkv_, (7,), {"num_heads_q": 3, "interleaved": True}, 5),
        (flash_attn.apply_rotary_emb_kv_, (2, 3), {"interleaved": True}, 3),
    ],
)
def test_packed_with_gradients(call, shape, options, turned, launches):
    leaf = randn(2, 5, *shape, 16, grad=True)
    heads, packed = leaf.flatten(2, -2), leaf * 1
    rotated = rotate(
        heads[:, :, :turned],
        counted(5, frequencies(8), 7),
        pairing=pairing(options.get("interleaved")),
    )
    want = torch.cat((rotated, heads[:, :, turned:]), 2).view_as(leaf)
    assert call(packed, *tables(8), seqlen_offsets=7, **options) is packed
    assert_rounded(packed, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaf) for y in (packed, want)))
    assert len(launches) == 2


@pytest.mark.parametrize("needs_grad", [False, True])
def test_tables_for_k(needs_grad, launches):
    qkv, (cos, sin) = randn(2, 5, 3, 2, 8, grad=needs_grad), tables(4, 9)
    q = rotate(qkv[:, :, 0], counted(5, frequencies(8)))
    k = rotate(qkv[:, :, 1], counted(5, frequencies(4)), scale=2)
    want = torch.stack((q, k, qkv[:, :, 2].double()), 2)
    assert_rounded(flash_attn.apply_rotary_emb_qkv_(qkv, *tables(8), cos * 2, sin * 2), want)
    assert len(launches) == 2


@pytest.mark.parametrize("learned", range(2))
def test_learned_tables_for_one_of_q_and_k(learned, launches):
    qkv, both = randn(2, 5, 3, 2, 8), [randn(2, 5, 4), randn(2, 5, 4)]
    both[learned].requires_grad_()
    turned = [rotate(qkv[:, :, i], tables=both[i][:, :, None]) for i in range(2)]
    want = torch.stack((*turned, qkv[:, :, 2].double()), 2)
    assert flash_attn.apply_rotary_emb_qkv_(qkv, *both[0], *both[1]) is qkv
    assert_rounded(qkv, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), both[learned]) for y in (qkv, want))
    )
    assert launches


def test_packed_qkv_of_any_strides(launches):
    qkv = randn(3, 5, 2, 2, 8).permute(2, 1, 0, 3, 4)
    want = torch.cat((rotate(qkv[:, :, :2], counted(5, frequencies(8))[:, None]), qkv[:, :, 2:]), 2)
    flash_attn.apply_rotary_emb_qkv_(qkv, *tables(8))
    assert_rounded(qkv, want)
    assert len(launches) == 1


@pytest.mark.parametrize("offsets", [[0, -2], [4, 100], -2])
def test_tokens_outside_the_tables_stay_as_they_are(offsets, launches):
    x, offsets = randn(2, 5, 3, 8, grad=True), offsets if offsets == -2 else tensor(offsets)
    positions = torch.arange(5, device=DEVICE) + torch.as_tensor(offsets).view(-1, 1).to(DEVICE)
    want = rotate(x, angles(positions * (positions >= 0) * (positions < 6), frequencies(8)))
    got = flash_attn.apply_rotary_emb(x, *tables(8, 6), seqlen_offsets=offsets)
    assert_rounded(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (got, want)))
    assert len(launches) == 2


def test_apply_rotary_inside_a_callers_own_function(launches):
    class Turn(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            flash_attn.apply_rotary(x[:, :, :2], *tables(8), inplace=True)
            return x

        @staticmethod
        def backward(ctx, grad):
            flash_attn.apply_rotary(grad[:, :, :2], *tables(8), inplace=True, conjugate=True)
            return grad

    x = randn(2, 5, 3, 8, grad=True)
    got = Turn.apply(x * 1)
    want = torch.cat((rotate(x[:, :, :2], counted(5, frequencies(8))), x[:, :, 2:]), 2)
    assert_rounded(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (got, want)))
    assert len(launches) == 2


COS, SIN = tables(8)
MODULE = flash_attn.RotaryEmbedding(8, device=DEVICE)
# Each takes [B, S, 6, D], and turns so many of the heads.
IN_PLACE = {
    "x": (lambda x: flash_attn.apply_rotary_emb(x, COS, SIN, inplace=True), 6),
    "qkv": (lambda x: flash_attn.apply_rotary_emb_qkv_(x.unflatten(2, (3, 2)), COS, SIN), 4),
    "gqa": (lambda x: flash_attn.apply_rotary_emb_qkv_(x, COS, SIN, num_heads_q=4), 5),
    "kv": (lambda x: flash_attn.apply_rotary_emb_kv_(x.unflatten(2, (2, 3)), COS, SIN), 3),
    "module": (lambda x: MODULE(x, num_heads_q=2), 4),
}


def offloaded(call, x):
    with torch.autograd.graph.save_on_cpu():
        return call(x * 1)


UNSAFE = {
    "leaf": lambda call, x: call(x),
    "unbound": lambda call, x: call(torch.stack((x, x)).unbind()[1]),
    "checkpoint": lambda call, x: checkpoint(call, x * 1, use_reentrant=False),
    "reentrant": lambda call, x: checkpoint(
        lambda y: call(torch.stack((y, y)).unbind()[0]), x, use_reentrant=True
    ),
    "offloaded": offloaded,
}


def assert_turns(run, turned):
    x = randn(1, 3, 6, 8, grad=True)
    before = x.detach().clone()
    want = torch.cat((rotate(x[:, :, :turned], counted(3, frequencies(8))), x[:, :, turned:]), 2)
    got = run(x).flatten(2, -2)
    assert_rounded(got, want)
    assert_same_bits(x, before)
    got.sin().sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(want.sin().sum(), x))


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("setting", UNSAFE)
def test_new_tensors_where_a_write_is_unsafe(name, setting, launches):
    call, turned = IN_PLACE[name]
    assert_turns(lambda x: UNSAFE[setting](call, x), turned)
    assert launches


@pytest.mark.versions
@pytest.mark.parametrize(("name", "setting"), [("qkv", "leaf"), ("x", "unbound"), ("kv", None)])
def test_a_compiled_call_writes_where_an_eager_one_does(name, setting, launches):
    call, turned = IN_PLACE[name]

    def run(x):
        if setting is not None:
            return UNSAFE[setting](call, x)
        call(x := x * 1)
        return x

    torch.compiler.reset()
    assert_turns(torch.compile(run, fullgraph=True, backend="aot_eager"), turned)
    assert len(launches) == 2


def test_no_new_tensor_for_a_caller_who_may_drop_it():
    frozen, leaf = randn(1, 3, 6, 8), randn(1, 3, 6, 8, grad=True)
    with torch.autograd.graph.save_on_cpu():
        with pytest.raises(rt.UnsafeWriteError):
            IN_PLACE["x"][0](frozen)
        assert_rounded(MODULE(frozen, num_heads_q=6), rotate(frozen, counted(3, frequencies(8))))
    with pytest.raises(rt.UnsafeWriteError):
        flash_attn.apply_rotary(leaf, COS, SIN, inplace=True)


@pytest.mark.parametrize("name", ["x", "module"])
def test_a_reentrant_checkpoint_does_not_turn_its_input_twice(name):
    x = randn(1, 3, 6, 8, grad=True)
    y = checkpoint(lambda x: IN_PLACE[name][0](x).sin(), x * 1, use_reentrant=True)
    with pytest.raises(rt.UnsafeWriteError):
        y.sum().backward()


@BOTH_PAIRINGS
@pytest.mark.parametrize(("scale_base", "keys", "count"), [(None, 5, 1), (None, 2, 2), (4, 5, 2)])
def test_module_with_q_and_kv(interleaved, scale_base, keys, count, launches):
    module = flash_attn.RotaryEmbedding(8, 100, interleaved, scale_base, DEVICE)
    q, kv = randn(2, 5, 3, 12), randn(2, keys, 2, 1, 12)
    positions = torch.arange(5, device=DEVICE) + tensor([[0], [3]])
    angle, gain = angles(positions, frequencies(8, 100)), torch.ones(1, 5, 1, 1, device=DEVICE)
    if scale_base:  # xPos, about the middle of the tables
        decay = (torch.arange(4, device=DEVICE).double() / 4 + 0.4) / 1.4
        gain = decay ** ((positions[..., None, None] - 5) / scale_base)
    want_q = rotate(q, angle, pairing=pairing(interleaved), scale=gain)
    k = rotate(kv[:, :, 0], angle[:, :keys], pairing=pairing(interleaved), scale=1 / gain[:, :keys])
    want_kv = torch.stack((k, kv[:, :, 1].double()), 2)
    got = module(q, kv, seqlen_offset=positions[:, 0], max_seqlen=10)
    assert got[0] is q and got[1] is kv
    assert_rounded(q, want_q)
    assert_rounded(kv, want_kv)
    assert len(launches) == count


@pytest.mark.parametrize("keys", [5, 2])
def test_q_turns_once_where_only_kv_is_unsafe(keys, launches):
    q, kv = randn(2, 5, 3, 8), randn(2, keys, 2, 1, 8, grad=True)
    want = rotate(q, counted(5, frequencies(8))), rotate(kv[:, :, 0], counted(keys, frequencies(8)))
    got_q, got_kv = MODULE(q, kv)
    assert_rounded(got_q, want[0])
    assert_rounded(got_kv[:, :, 0], want[1])
    assert len(launches) == 1 + (keys != 5)


def test_the_modules_tables_survive_casts_meta_devices_and_inference():
    def tables_of(module):
        module._update_cos_sin_cache(3000, device=COS.device, dtype=torch.float32)
        return module._cos_cached, module._sin_k_cached

    plain = flash_attn.RotaryEmbedding(8, scale_base=512).to(DEVICE)
    cast = copy.deepcopy(plain).bfloat16().float()
    empty = flash_attn.RotaryEmbedding(8, scale_base=512, device="meta").to_empty(device=DEVICE)
    with torch.inference_mode():
        want = tables_of(plain)
    assert not want[0].is_inference() and not plain.state_dict()
    torch.testing.assert_close([tables_of(cast), tables_of(empty)], [want, want])


@pytest.mark.versions
@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_the_module_decodes_compiled(dynamic, launches):
    torch.compiler.reset()
    module = flash_attn.RotaryEmbedding(8, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="eager")
    for offset in range(12):  # more than dynamo would compile
        qkv = randn(1, 1, 3, 1, 8)
        want = rotate(qkv[:, :, :2], counted(1, frequencies(8), offset))
        assert_rounded(compiled(qkv, seqlen_offset=offset)[:, :, :2], want)
    assert len(launches) == 12


X = randn(2, 5, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn.apply_rotary_emb_qkv_(X, COS, SIN), "num_heads_q=None"),
        (
            lambda: flash_attn.apply_rotary_emb_qkv_(X, COS, SIN, *tables(8, 2), num_heads_q=1),
            "cos_k must have a row",
        ),
        (
            lambda: flash_attn.apply_rotary_emb_qkv_(X, COS, SIN, *tables(16), num_heads_q=1),
            "cos_k and sin_k must be",
        ),
        (
            lambda: flash_attn.apply_rotary_emb(
                X[0], *tables(8, 2), cu_seqlens=tensor([0, 5]), max_seqlen=5
            ),
            "max_seqlen=5",
        ),
        (lambda: flash_attn.apply_rotary(X, *tables(8, 4), tensor([0, 0])), "got 4"),
        (lambda: flash_attn.apply_rotary(X, COS, SIN, 36), "from 36, got 40"),
        (lambda: flash_attn.apply_rotary_emb_kv_(X, COS, SIN), "kv must have 5 dimensions"),
        (lambda: flash_attn.RotaryEmbedding(8)(X, None, tensor([0, 1])), "max_seqlen is needed"),
    ],
)
def test_refusals(call, message, launches):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not launches
