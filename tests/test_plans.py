"""A plan that was made for one call still checks, and rightly runs, every other."""

import gc
import random

import pytest
import torch

import rope_triton as rt
from rope_triton._launch import plans
from tests.oracle import DEVICE


class Draw:
    """A call's tensors, as views of one buffer. Now and then a size, stride or start is off."""

    def __init__(self, kind, seed, chance):
        self.kind, self.random, self.chance, self.used = kind, random.Random(seed), chance, 0
        self.floats = torch.randn(20_000, generator=torch.Generator().manual_seed(0)).to(DEVICE)

    def slip(self, value, *choices):
        return self.random.choice(choices) if self.random.random() < self.chance else value

    def sizes(self, *shape):
        return [self.slip(n, n + 1, max(n - 1, 0), 1) for n in shape]

    def view(self, *shape):
        dense = torch.empty(shape := self.sizes(*shape), device="meta")
        strides = [self.slip(n, 0, n // 2, n + 4) for n in dense.stride()]
        start = self.slip(self.used, max(self.used - 900, 0), self.used + 1)
        self.used += 900
        return self.floats.as_strided(shape, strides, start)

    def indices(self, *shape):
        shape = self.sizes(*shape)
        return torch.arange(torch.Size(shape).numel(), device=DEVICE).view(shape)

    def run(self, module):
        batch, length = self.random.randint(1, 3), self.random.randint(1, 4)
        offset = self.slip(0, 3, -1, 2**33)
        if self.kind == "tables":
            qkv, tables = (
                self.view(batch, 4, length, 8),
                rt.CosSin(self.view(4, 4), self.view(4, 4)),
            )
            k = qkv[:, self.slip(2, 1) :][:, :1]
            return module.apply_rope_(qkv[:, :2], k, tables, layout="bhsd", offset=offset)
        q, k, v = (self.view(batch, length, heads, 8) for heads in (2, 1, 1))
        options = {"layout": "bshd", "offset": offset, "q_gain": self.view(batch, length)}
        if self.kind == "new":
            norm = rt.QKNorm(self.view(2, 8), self.view(8))
            return module.apply_rope(
                q, k, self.view(4), self.indices(batch, length), norm=norm, **options
            )
        if self.kind == "out":
            out = self.slip(self.view(batch, length, 2, 8), q), self.view(batch, length, 1, 8)
            return module.apply_rope(q, k, self.view(4), out=out, **options)
        cache = rt.KVCache(self.view(3, 4, 1, 8), self.view(3, 4, 1, 8))
        slots = self.indices(batch, length) if self.kind == "paged" else None
        positions = None if slots is None else self.indices(length)
        return module.apply_rope_and_cache_(
            q, k, v, cache, slots, self.view(4), positions, **options
        )


def outcome(module, *arguments):
    draw = Draw(*arguments)
    try:
        return draw.run(module), draw.floats
    except (TypeError, ValueError) as error:
        return str(error), draw.floats


@pytest.mark.parametrize("kind", ["new", "tables", "out", "paged", "contiguous"])
def test_a_plan_agrees_with_the_reference_on_good_and_bad_calls(kind, backend):
    refused = 0
    for seed in range(40 if backend == "kernel" else 300):
        got, want = (
            outcome(module, kind, seed, 0.02 * (seed % 3)) for module in (rt, rt.reference)
        )
        if isinstance(want[0], str):
            refused += 1
            assert got[0] == want[0]
            got, want = got[1], want[1]
        torch.testing.assert_close(got, want, equal_nan=True, atol=2e-5, rtol=1e-5)
    assert refused


def test_nothing_grows_with_the_number_of_lengths(monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")

    def objects_after(lengths):
        for length in lengths:
            q, k = (torch.empty(1, length, n * 2, requires_grad=True) * 1 for n in (2, 1))
            views = (x.view(1, length, -1, 2).transpose(1, 2) for x in (q, k))
            sum(x.sum() for x in rt.apply_rope_(*views, torch.ones(1), layout="bhsd")).backward()
        gc.collect()
        return len(gc.get_objects()), sum(map(len, plans.known.values()))

    before, after = objects_after(range(1, 40)), objects_after(range(40, 440))
    assert after[0] < before[0] + 100
    assert after[1] == before[1]
