"""A compiled call on `.view(fp8)` of a uint8 pool writes the right bytes, and copies none."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import rope_triton as rt
from tests.oracle import DEVICE, frequencies, randn, tensor

pytestmark = pytest.mark.versions
FP8, FREQS = torch.float8_e5m2, frequencies(8)


def cast_last(pool, layer):
    return [x.view(FP8) for x in pool[layer].transpose(1, 2).split(8, -1)]


def cast_first(pool, layer):
    return pool.view(FP8)[layer].transpose(1, 2).split(8, -1)


def cast_and_fill(pool, layer):
    return pool[layer].view(FP8).fill_(2.0).transpose(1, 2).split(8, -1)


@pytest.mark.parametrize("views", [cast_last, cast_first, cast_and_fill])
def test_layers_of_one_pool(views, launches):
    def step(q, k, v, slots, pool):
        for layer in range(2):
            rt.apply_rope_and_cache_(q, k, v, rt.KVCache(*views(pool, layer)), slots, FREQS, slots)

    pool = torch.zeros(2, 3, 1, 4, 16, dtype=torch.uint8, device=DEVICE)
    ours = [*(randn(3, 1, 8) for _ in "qkv"), tensor([7, 0, 2]), pool]
    theirs = [x.clone() for x in ours]
    torch.compiler.reset()
    backend = "aot_eager" if views is cast_and_fill else "inductor"
    _, code = run_and_get_code(torch.compile(step, fullgraph=True, backend=backend), *ours)
    assert len(launches) == 2
    step(*theirs)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert not any("_fused_" in text for text in code)  # how Inductor names its own kernels
