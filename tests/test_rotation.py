"""The forward rotation against the float64 oracle."""

import itertools

import pytest
import torch

import rope_triton as rt
from rope_triton._eager import backend as eager_backend
from tests.oracle import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    PAIRINGS,
    angles,
    assert_rounded,
    assert_same_bits,
    bits,
    counted,
    frequencies,
    randint,
    randn,
    relabel,
    rms_norm,
    rotate,
    tensor,
    to_layout,
)

pytestmark = pytest.mark.usefixtures("backend")
CALLS = pytest.mark.parametrize("call", [rt.apply_rope, rt.apply_rope_], ids=["new", "in_place"])


def check(call, q, k, want, *args, **kwargs):
    """`want` maps an input to its float64 result."""
    expected = [want(x) for x in (q, k)]
    before = [x.clone() for x in (q, k)]
    results = call(q, k, *args, **kwargs)
    for result, given, old, truth in zip(results, (q, k), before, expected, strict=True):
        assert_rounded(result, truth)
        assert result.dtype == given.dtype
        if call is rt.apply_rope_:
            assert result is given
        else:
            assert_same_bits(given, old)


@CALLS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(call, layout, backend, launches):
    batch, heads = 1 if layout == "thd" else 2, (1, 1) if layout == "bsd" else (3, 1)
    q, k = (randn(batch, 5, count, 32, dtype=torch.bfloat16) for count in heads)
    freqs = frequencies(32)
    results = call(to_layout(q, layout), to_layout(k, layout), freqs, layout=layout, offset=7)
    for result, x in zip(results, (q, k), strict=True):
        assert_rounded(result, relabel(rotate(x, counted(5, freqs, 7)), layout))
    assert len(launches) == (backend == "kernel")


@CALLS
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(("dtype", "inverse"), [*zip(DTYPES, (False, True, False), strict=True)])
def test_pairing_scale_and_inverse(call, pairing, dtype, inverse):
    q, k, freqs = randn(6, 3, 32, dtype=dtype), randn(6, 2, 32, dtype=dtype), frequencies(32)
    options = {"pairing": pairing, "scale": 1.25, "inverse": inverse}
    check(
        call,
        q,
        k,
        lambda x: rotate(x, counted(6, freqs), **options),
        freqs,
        layout="thd",
        **options,
    )


@CALLS
@pytest.mark.parametrize(
    ("head_dim", "width", "start"),
    [
        (128, 64, 0),
        (96, 96, 0),
        (80, 32, 0),
        (72, 72, 0),
        (192, 64, 128),
        (37, 10, 3),
        (2, 2, 0),
        (2048, 2048, 0),
        (1024, 2, 511),
    ],
)
def test_partial_and_odd_sizes(call, head_dim, width, start):
    q, k = (randn(3, heads, head_dim, dtype=torch.bfloat16) for heads in (2, 1))
    freqs, old = frequencies(width), q.clone()
    options = {"layout": "thd", "rotary_start": start, "scale": 2.0, "offset": 9}
    check(
        call,
        q,
        k,
        lambda x: rotate(x, counted(3, freqs, 9), start=start, scale=2),
        freqs,
        **options,
    )
    bits(old)[..., :start] = bits(old)[..., start + width :] = 0x7FA1  # a NaN with a payload
    result, _ = call(old.clone(), None, freqs, **options)
    assert (bits(result)[..., :start] == 0x7FA1).all()
    assert (bits(result)[..., start + width :] == 0x7FA1).all()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (2, 4)])
@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
def test_positions(dtype, shape, layout):
    x, freqs = randn(2, 4, 2, 16), frequencies(16)
    positions = (randn(*shape) * 1000).to(dtype)
    offset = tensor([5, -70], torch.int32)
    q, k = rt.apply_rope(to_layout(x, layout), None, freqs, positions, layout=layout, offset=offset)
    want = rotate(x, angles(positions.double() + offset[:, None], freqs))
    assert_rounded(q, relabel(want, layout))
    assert k is None


@CALLS
@pytest.mark.parametrize("bounds", [[0, 0, 3, 3, 4, 9, 9], [0, 11], [2, 5, 6], [0]])
@pytest.mark.parametrize("explicit", [False, True])
def test_packed_sequences(call, bounds, explicit):
    q, k, freqs = randn(11, 2, 16), randn(11, 1, 16), frequencies(12)
    offset, given = randint(0, 99, len(bounds) - 1), randint(0, 99, 11) if explicit else None
    weight = randn(16)

    def want(x):
        y = x.double().clone()
        for i, (a, b) in enumerate(itertools.pairwise(bounds)):
            positions = given[a:b] if explicit else torch.arange(b - a, device=DEVICE)
            angle = angles(positions + offset[i], freqs)
            y[a:b] = rotate(rms_norm(x[a:b], weight), angle, pairing="interleaved_to_half", scale=2)
        return y

    check(
        call,
        q,
        k,
        want,
        freqs,
        given,
        layout="thd",
        offset=offset,
        cu_seqlens=tensor(bounds, torch.int32),
        pairing="interleaved_to_half",
        scale=2.0,
        norm=rt.QKNorm(weight, weight),
    )


@CALLS
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :4, :16],
        lambda x: x[:, :, ::2, 1:17],
        lambda x: x[:, :, :4, ::2],
        lambda x: x.transpose(2, 3)[:, :, :4].repeat(1, 1, 1, 2).mT.contiguous().mT,
    ],
    ids=["sliced", "misaligned", "channel_stride", "channels_outermost"],
)
def test_strides(call, view):
    both, freqs = view(randn(2, 3, 8, 32, dtype=torch.float16)), frequencies(16)
    q, k = both[:, :, :3], both[:, :, 3:]
    check(
        call,
        q,
        k,
        lambda x: rotate(x, counted(3, freqs)),
        freqs.repeat_interleave(2)[::2],
        layout="bshd",
    )


@pytest.mark.parametrize("inference", [False, True])
def test_repeated_calls_return_new_tensors_laid_out_like_their_inputs(inference, backend):
    storage, freqs, kept = randn(4 + 2 * 3 * 6 * 8), frequencies(8), []
    for start in (0, 0, 0, 4, 1, 0):  # 1 is misaligned
        q, k = storage[start:][:288].view(2, 3, 6, 8).transpose(1, 2).split([4, 2], 1)
        with torch.inference_mode(inference):
            kept += zip((q, k), rt.apply_rope(q, k, freqs, layout="bhsd"), strict=True)
    for x, y in kept:
        assert (y.stride(), y.is_inference()) == (torch.empty_like(x).stride(), inference)
        assert_rounded(y.transpose(1, 2), rotate(x.transpose(1, 2), counted(3, freqs)))


def test_expanded_and_negated_inputs():
    q, freqs = randn(1, 3, 1, 8).expand(2, 3, 4, 8), frequencies(8)
    turns = torch.polar(torch.ones(3, 4, device=DEVICE), counted(3, freqs)[:, 0].float()).conj()
    for _ in range(3):  # the third call finds a recent plan
        assert_rounded(rt.apply_rope(q, q, freqs, layout="bshd")[1], rotate(q, counted(3, freqs)))
        for tables, sign in ((turns.conj(), 1), (turns, -1)):
            got, _ = rt.apply_rope(q, None, rt.CosSin(tables.real, tables.imag), layout="bshd")
            assert_rounded(got, rotate(q, sign * counted(3, freqs)))


@CALLS
@pytest.mark.parametrize(
    ("dtype", "table_dtype"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.float64),
    ],
)
@pytest.mark.parametrize("form", ["by_position", "by_offset", "by_token", "by_row"])
def test_tables(call, dtype, table_dtype, form):
    q, k = randn(2, 3, 2, 16, dtype=dtype), randn(2, 3, 1, 16, dtype=dtype)
    shape = {"by_token": (2, 3), "by_row": (1, 3)}.get(form, (20,))
    cos, sin = randn(*shape, 8, 2, dtype=table_dtype).clamp(-1, 1).unbind(-1)
    positions = randint(0, 20, 2, 3) if form == "by_position" else None
    rows = {"by_position": positions, "by_offset": slice(17, 20)}.get(form, ...)
    tables = cos[rows].unsqueeze(-2), sin[rows].unsqueeze(-2)
    check(
        call,
        q,
        k,
        lambda x: rotate(x, tables=tables),
        rt.CosSin(cos, sin),
        positions,
        layout="bshd",
        offset=17 if form == "by_offset" else 0,
    )


def test_position_outside_the_table_gives_nan():
    q, (cos, sin) = randn(4, 2, 8), randn(2, 2048, 4)
    got, _ = rt.apply_rope(
        q, None, rt.CosSin(cos, sin), tensor([2047, 2048, 5000, -1]), layout="thd"
    )
    assert_rounded(got[0], rotate(q[0], tables=(cos[2047], sin[2047])))
    assert got[1:].isnan().all()


@CALLS
@pytest.mark.parametrize(("q_heads", "k_heads", "rows"), [(6, 2, 2), (4, 4, 4), (3, 1, 1)])
def test_frequencies_for_each_head(call, q_heads, k_heads, rows):
    q, k, freqs = randn(4, q_heads, 16), randn(4, k_heads, 16), randn(rows, 8)
    freqs[-1] = 0
    unturned = q[:, -1].clone()

    def want(x):
        return rotate(x, counted(4, freqs.repeat_interleave(x.shape[1] // rows, 0), 3))

    assert_same_bits(rt.apply_rope(q, k, freqs, layout="thd", offset=3)[0][:, -1], unturned)
    check(call, q, k, want, freqs, layout="thd", offset=3)


@pytest.mark.parametrize("axes", [rt.axes.sections([4, 8, 8]), rt.axes.interleaved([8, 6, 6])])
@pytest.mark.parametrize("kind", ["int", "float", "table"])
def test_axes(axes, kind):
    q, k, freqs = randn(2, 3, 2, 40), randn(2, 3, 1, 40), frequencies(40)
    positions = randn(3, 2, 3) * 50 if kind == "float" else randint(0, 50, 3, 2, 3)
    angle = (positions[list(axes)].permute(1, 2, 0).double() * freqs.double()).unsqueeze(2)
    if kind == "table":
        freqs = rt.CosSin(counted(50, freqs)[:, 0].cos(), counted(50, freqs)[:, 0].sin())
    check(
        rt.apply_rope_,
        q,
        k,
        lambda x: rotate(x, angle),
        freqs,
        positions,
        layout="bshd",
        axes=list(axes),
    )


@pytest.mark.parametrize(
    ("pairing", "want"),
    [
        ("interleaved", [-1.14264, 1.92208, 2.95985, 4.02980]),
        ("half", [-1.98411, 1.95990, 2.46238, 4.01980]),
    ],
)
def test_known_values_with_axes(pairing, want):
    x, positions = tensor([[[1.0, 2, 3, 4]]]), tensor([[1], [1], [1]])
    got, _ = rt.apply_rope(
        x, None, frequencies(4), positions, layout="thd", axes=[0, 2], pairing=pairing
    )
    assert got.flatten().tolist() == pytest.approx(want, abs=1e-5)


@CALLS
@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize(("head_dim", "width", "start"), [(32, 32, 0), (40, 12, 8)])
def test_norm(call, pairing, head_dim, width, start):
    q, k = (randn(3, heads, head_dim, dtype=torch.bfloat16) * 9 for heads in (3, 2))
    freqs = frequencies(width)
    weights = {3: randn(head_dim, dtype=torch.bfloat16), 2: randn(head_dim)}

    def want(x):
        normed = rms_norm(x, weights[x.shape[1]], 1e-2, 1.0)
        return rotate(normed, counted(3, freqs), pairing=pairing, start=start)

    norm = rt.QKNorm(weights[3], weights[2], 1e-2, 1.0)
    check(call, q, k, want, freqs, layout="thd", pairing=pairing, rotary_start=start, norm=norm)


@CALLS
def test_empty_tensors(call):
    freqs = frequencies(8)
    for shape in [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)]:
        q, k = call(randn(*shape), randn(*shape), freqs, layout="bshd")
        assert q.shape == k.shape == shape
    k = randn(2, 3, 2, 8)
    want = rotate(k, counted(3, freqs))
    assert_rounded(call(randn(2, 3, 0, 8), k, freqs, layout="bshd")[1], want)


def test_addresses_past_32_bits():
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=DEVICE)
    freqs = frequencies(16)
    for strides in [(2**30, 16, 1), (16, 2**30, 1)]:
        q = storage.as_strided((3, 3, 16), strides).copy_(randn(3, 3, 16))
        want = rotate(q, counted(3, freqs))
        assert_rounded(rt.apply_rope_(q, None, freqs, layout="thd")[0], want)


@pytest.mark.parametrize("shape", [(1, 70_000, 1, 2), (70_000, 1, 1, 2)])
def test_more_rows_than_a_grid_axis_holds(shape):
    q, freqs = randn(*shape), frequencies(2)
    assert_rounded(
        rt.apply_rope(q, None, freqs, layout="bshd", offset=3)[0],
        rotate(q, counted(shape[1], freqs, 3)),
    )


def test_large_input_with_every_option():
    q, k, freqs = randn(3, 150, 7, 128), randn(3, 150, 1, 128), frequencies(96)
    positions, weight = randint(0, 10**6, 3, 150), randn(128)

    def want(x):
        return rotate(rms_norm(x, weight), angles(positions, freqs), start=32)

    check(
        rt.apply_rope_,
        q,
        k,
        want,
        freqs,
        positions,
        layout="bshd",
        rotary_start=32,
        norm=rt.QKNorm(weight, weight),
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cpu_backend_in_pieces(layout, monkeypatch):
    monkeypatch.setattr(eager_backend, "PIECE_ELEMENTS", 40)
    batch, heads = 1 if layout == "thd" else 3, 1 if layout == "bsd" else 2
    x, freqs, positions = randn(batch, 7, heads, 8), randn(heads, 4), randint(0, 99, batch, 7)
    got, _ = rt.apply_rope_(to_layout(x, layout), None, freqs, positions, layout=layout)
    assert_rounded(got, relabel(rotate(x, angles(positions, freqs)), layout))


def test_large_transposed_views_of_a_projection():
    x, freqs, positions = randn(2, 130, 8, 64), randn(2, 32), randint(0, 99, 2, 130)
    got, _ = rt.apply_rope(x.transpose(1, 2), None, freqs, positions, layout="bhsd")
    want = rotate(x, angles(positions, freqs.repeat_interleave(4, 0)))
    assert_rounded(got.transpose(1, 2), want)
