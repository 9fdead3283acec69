"""Seeded property tests."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rope_triton as rt
from rope_triton._core import overlap
from tests.oracle import PAIRINGS, assert_same_bits, frequencies, randn

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
far = st.integers(-(2**30), 2**30)


@st.composite
def cases(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    start, width, tail = (
        draw(st.integers(0, 5)),
        2 * draw(st.integers(1, 20)),
        draw(st.integers(0, 5)),
    )
    shape = (draw(st.integers(1, 5)), draw(st.integers(1, 3)), start + width + tail)
    options = {"layout": "thd", "rotary_start": start, "pairing": draw(st.sampled_from(PAIRINGS))}
    return randn(*shape), randn(*shape), frequencies(width), options


@with_fixtures
@given(cases(), far, far)
def test_dot_products_depend_only_on_distance_and_lengths_are_kept(launches, case, here, there):
    q, k, freqs, options = case
    scores = []
    for offset in (here, there):
        a, b = rt.apply_rope(q, k, freqs, offset=offset, **options)
        torch.testing.assert_close(a.norm(dim=-1), q.norm(dim=-1))
        scores.append(torch.einsum("shd,thd->hst", a.double(), b.double()))
    torch.testing.assert_close(*scores, atol=1e-5, rtol=0)
    assert launches


@with_fixtures
@given(cases(), far)
def test_inverse_undoes(launches, case, offset):
    q, k, freqs, options = case
    turned = rt.apply_rope(q, k, freqs, offset=offset, **options)
    undone = rt.apply_rope_(*turned, freqs, offset=offset, inverse=True, **options)
    torch.testing.assert_close(undone, (q, k), atol=2e-6, rtol=0)
    assert launches


@with_fixtures
@given(cases(), st.integers(0, 3), st.integers(1, 2), st.permutations(range(3)))
def test_bytes_outside_the_views_are_untouched(launches, case, margin, step, order):
    q, _, freqs, options = case
    sizes = [n * step + margin + 1 for n in q.shape]
    storage = randn(*(sizes[dim] for dim in order)).permute(*map(order.index, range(3)))
    window = tuple(slice(margin, margin + n * step, step) for n in q.shape)
    want = storage.clone()
    want[window] = rt.apply_rope(storage[window], None, freqs, offset=5, **options)[0]
    rt.apply_rope_(storage[window], None, freqs, offset=5, **options)
    assert_same_bits(storage.contiguous(), want.contiguous())
    assert launches


views = st.tuples(
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 9)), min_size=1, max_size=3),
    st.integers(0, 20),
)


@settings(max_examples=400)
@given(views, views)
def test_overlap_agrees_with_counting(first, second):
    storage = torch.empty(128, dtype=torch.int16)

    def build(dims, start):
        shape, strides = zip(*dims, strict=True)
        return storage.as_strided(shape, strides, start), torch.arange(128).as_strided(
            shape, strides, start
        ).flatten().tolist()

    (a, a_cells), (b, b_cells) = build(*first), build(*second)
    assert overlap.has_own_elements(a) == (len(set(a_cells)) == len(a_cells))
    regions = (overlap.Region.at(*overlap.geometry(x)) for x in (a, b))
    assert overlap.are_apart(*regions) == {*a_cells}.isdisjoint(b_cells)
