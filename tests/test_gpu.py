"""What only a real GPU can show."""

import pytest
import torch

import rope_triton as rt
from bench.recording_driver import forget_everything
from rope_triton.frequency_cache import MOST_LENGTHS
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    counted,
    frequencies,
    randint,
    randn,
    rotate,
    tensor,
)

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.mark.parametrize("tokens", [3, 256])
@pytest.mark.parametrize("pdl", [False, True])
def test_graph_capture_with_a_cold_tuner(tokens, pdl, monkeypatch, tmp_path):
    monkeypatch.setenv("ROPE_TRITON_AUTOTUNE", "1")
    monkeypatch.setenv("ROPE_TRITON_CACHE_DIR", str(tmp_path))
    forget_everything()
    rope, source = rt.Rope(128).cuda(), randn(tokens, 48, 128, dtype=BF16)
    positions, slots = randint(0, 99, tokens), torch.randperm(tokens, device=DEVICE)
    cache = rt.KVCache(*randn(2, 16, 16, 8, 128, dtype=BF16))

    def step():
        q, k, v = (source * 1).split([32, 8, 8], 1)
        return rope.apply_and_cache_(q, k, v, cache, slots, positions, pdl=pdl)[0] * 1

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = step()
    positions += 1000
    graph.replay()
    keys = cache.k.clone()
    assert_same_bits(q, step())
    assert_same_bits(keys, cache.k)


def test_a_steady_call_neither_syncs_nor_allocates():
    rope, q = rt.Rope(128, scaling=rt.scaling.DynamicNTK(2, 8)).cuda(), randn(4, 2, 128)
    positions = randint(0, 99, 4)
    rope(q, None, positions, layout="thd", inplace=True, seq_len=99)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        rope(q, None, positions, layout="thd", inplace=True, seq_len=99)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_launches_follow_the_current_stream():
    q, freqs = randn(4096, 8, 128), frequencies(128)
    want = rotate(q * 2, counted(4096, freqs))
    rt.apply_rope_(q.clone(), None, freqs, layout="thd")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        got, _ = rt.apply_rope_(q * 2, None, freqs, layout="thd")
    torch.cuda.synchronize()
    assert_rounded(got, want)


@pytest.mark.parametrize("reader", ["graph", "stream"])
def test_long_frequencies_outlive_their_eviction(reader):
    rope, q = rt.Rope(128, scaling=rt.scaling.DynamicNTK(2, 8)).cuda(), randn(4, 2, 128)

    def step(length):
        return rope(q, layout="thd", offset=5, seq_len=length)[0]

    want = step(99)
    torch.cuda.synchronize()
    if reader == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            got = step(99)
    else:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            got = step(99)
    for length in range(100, 100 + 3 * MOST_LENGTHS):
        step(length)
    if reader == "graph":
        graph.replay()
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    q = randn(5, 2, 64)
    got, _ = rt.Rope(64)(q.to("cuda:1"), layout="thd")
    assert torch.cuda.current_device() == 0
    assert_rounded(got.to(DEVICE), rotate(q, counted(5, frequencies(64))))


@pytest.mark.parametrize("shape", [(1, 524_289, 32, 128), (1, 589_824, 1, 64), (65_536, 1, 4, 64)])
def test_huge_inputs(shape):
    q, freqs = torch.randn(shape, dtype=BF16, device=DEVICE), frequencies(shape[-1])
    want = rotate(q[-1:, -1:], counted(1, freqs, shape[1] + 6))
    assert_rounded(rt.apply_rope_(q, None, freqs, layout="bshd", offset=7)[0][-1:, -1:], want)


def test_many_uneven_sequences():
    bounds = torch.cat((tensor([0, 0]), randint(0, 65_536, 2399).sort().values, tensor([65_536])))
    q, freqs = randn(65_536, 2, 64), frequencies(64)
    positions = torch.arange(65_536, device=DEVICE) - bounds[:-1].repeat_interleave(bounds.diff())
    got, _ = rt.apply_rope(q, None, freqs, layout="thd", cu_seqlens=bounds)
    assert_rounded(got, rotate(q, angles(positions, freqs)))
