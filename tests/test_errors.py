"""Bad input raises a clear error, and nothing is written."""

import inspect
import subprocess
import sys

import pytest
import torch

import rope_triton as rt
from tests.oracle import assert_same_bits, frequencies, randint, randn, tensor

TABLES = rt.CosSin(*randn(2, 5, 4))
BY_TOKEN = rt.CosSin(*randn(2, 2, 3, 4))
BAD = [
    ({"q": None}, TypeError, "q must be a tensor, got None"),
    ({"q": [1.0]}, TypeError, "q must be a tensor"),
    ({"q": randn(2, 3, 8)}, ValueError, r"q must have shape \[B, S, H, D\].*got \[2, 3, 8\]"),
    ({"q": randn(2, 3, 4, 8).double()}, TypeError, "q must be .*got torch.float64"),
    ({"q": randn(2, 3, 4, 8).to_sparse()}, TypeError, "q must be a strided"),
    ({"q": randn(2, 3, 1, 8).expand(2, 3, 4, 8)}, ValueError, "q is written in place.*expanded"),
    ({"q": randn(1, 1, 1, 4096), "k": None}, ValueError, "at most 2048, got 4096"),
    ({"k": randn(2, 4, 2, 8)}, ValueError, r"k must have shape .*got \[2, 4, 2, 8\]"),
    ({"k": randn(2, 3, 2, 16)}, ValueError, "k must have shape"),
    ({"k": randn(2, 3, 2, 8).half()}, TypeError, "k must be torch.float32, got torch.float16"),
    ({"k": torch.empty(2, 3, 2, 8, device="meta")}, ValueError, "k must be on q's device.*meta"),
    ({"freqs": tuple(TABLES)}, TypeError, "freqs must be a tensor"),
    ({"freqs": randn(4).bfloat16()}, TypeError, "freqs must be torch.float32, got torch.bfloat16"),
    ({"freqs": randn(8)}, ValueError, "freqs turn 16 channels"),
    ({"freqs": randn(0)}, ValueError, "freqs must have shape"),
    ({"freqs": randn(4, 4)}, ValueError, "4 rows, which must divide k's 2 heads"),
    ({"freqs": rt.CosSin(TABLES.cos, None)}, TypeError, "CosSin.sin"),
    ({"freqs": rt.CosSin(TABLES.cos, randn(4, 4))}, ValueError, "CosSin.sin must have shape"),
    ({"freqs": TABLES, "offset": 3}, ValueError, "from 3 to 5, but the CosSin tables have 5 rows"),
    ({"freqs": TABLES, "offset": -1}, ValueError, "offset=-1"),
    ({"freqs": TABLES, "positions": randn(3)}, TypeError, "positions must be torch.int32"),
    ({"freqs": BY_TOKEN, "offset": 1}, ValueError, "offset must be 0"),
    ({"freqs": BY_TOKEN, "positions": randint(0, 3, 3)}, ValueError, "positions has no meaning"),
    ({"positions": [0, 1, 2]}, TypeError, "positions must be a tensor"),
    ({"positions": randint(0, 3, 3, 2)}, ValueError, r"positions must .*got \[3, 2\]"),
    ({"positions": randn(3).bfloat16()}, TypeError, "positions must .*got torch.bfloat16"),
    ({"positions": randint(0, 3, 3), "axes": [0, 1, 0, 1]}, ValueError, r"shape \[2, 3\]"),
    ({"axes": [0, 1]}, ValueError, "axes must have one entry a frequency, 4, got 2"),
    ({"axes": [0, 1, 0, -1]}, ValueError, "axes must hold .*got -1"),
    ({"axes": [0.5] * 4}, TypeError, "axes must be a sequence of ints"),
    ({"offset": 1.5}, TypeError, "offset must be an int or a tensor, got 1.5"),
    ({"offset": 2**70}, ValueError, "offset must be between"),
    ({"offset": randint(0, 3, 3)}, ValueError, r"offset must have shape \[2\]"),
    ({"cu_seqlens": tensor([0, 3])}, ValueError, "cu_seqlens needs layout 'thd', got 'bshd'"),
    ({"layout": "hbsd"}, ValueError, "layout must be one of .*got 'hbsd'"),
    ({"layout": ["bshd"]}, ValueError, "layout must be one of"),
    ({"pairing": "neox"}, ValueError, "pairing must be one of .*got 'neox'"),
    ({"rotary_start": -2}, ValueError, "rotary_start must be at least 0, got -2"),
    ({"rotary_start": 2}, ValueError, "rotary_start=2"),
    ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ({"scale": randn(1)}, TypeError, "scale must be a number"),
    ({"inverse": "no"}, TypeError, "inverse must be True or False"),
    ({"norm": randn(8)}, TypeError, "norm must be a QKNorm"),
    ({"norm": rt.QKNorm(randn(4), randn(8))}, ValueError, r"norm.q_weight .*got \[4\]"),
    ({"norm": rt.QKNorm(randn(8), randn(8), -1.0)}, ValueError, "norm.eps"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD)
@pytest.mark.parametrize("call", [rt.apply_rope_, rt.reference.apply_rope_])
@pytest.mark.parametrize("grad", [False, True])
def test_bad_argument(call, change, error, message, grad, launches):
    q, k = randn(2, 3, 4, 8, grad=grad) * 1, randn(2, 3, 2, 8, grad=grad) * 1
    before = q.clone(), k.clone()
    with pytest.raises(error, match=message):
        call(**{"q": q, "k": k, "freqs": frequencies(8), "layout": "bshd", **change})
    torch.testing.assert_close((q, k), before, rtol=0, atol=0)
    assert not launches


@pytest.mark.parametrize("grad", [False, True])
def test_overlap_is_caught_even_after_a_safe_call_of_the_same_shapes(grad):
    packed, freqs = randn(3, 6, 8, grad=grad) * 1, frequencies(8)
    for _ in range(3):
        rt.apply_rope_(packed[:, :2], packed[:, 2:4], freqs, layout="thd")
    before = packed.clone()
    for k in (packed[:, 1:3], packed[:, :2]):
        with pytest.raises(ValueError, match="q is written in place, so it must not overlap k"):
            rt.apply_rope_(packed[:, :2], k, freqs, layout="thd")
    assert_same_bits(packed, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_kv_heads": 3}, "more than 2 \\* num_kv_heads = 6 heads"),
        ({"num_kv_heads": 0}, "num_kv_heads must be at least 1"),
        ({"layout": "bsd"}, "layout must be one of"),
    ],
)
def test_bad_packing(change, message):
    with pytest.raises(ValueError, match=message):
        rt.apply_rope_qkv(
            randn(3, 6, 8), frequencies(8), **{"layout": "thd", "num_kv_heads": 1, **change}
        )


def test_too_many_tokens_are_refused_at_once():
    q = torch.empty(2**30 + 1, 1, 2, device="meta")
    with pytest.raises(ValueError, match="at most 1073741824 tokens"):
        rt.apply_rope(q, None, torch.ones(1, device="meta"), layout="thd")


def test_unknown_backend(monkeypatch):
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "cuda")
    with pytest.raises(ValueError, match=r"ROPE_TRITON_BACKEND must be .*got 'cuda'"):
        rt.apply_rope(randn(1, 1, 2), None, frequencies(2), layout="thd")


@pytest.mark.parametrize(
    "name",
    ["apply_rope", "apply_rope_", "apply_rope_qkv", "apply_rope_and_cache_", "shift_cached_keys_"],
)
def test_the_reference_has_the_same_signatures(name):
    assert inspect.signature(getattr(rt.reference, name)) == inspect.signature(getattr(rt, name))


def test_works_without_triton_numpy_or_transformers(monkeypatch):
    monkeypatch.delenv("ROPE_TRITON_BACKEND", raising=False)
    program = """
import sys
sys.modules.update(triton=None, numpy=None, transformers=None)
import torch, rope_triton as rt
q = torch.tensor([[[1.0, 0.0]]], requires_grad=True)
rt.Rope(2)(q, layout="thd", offset=131071)[0][..., 0].sum().backward()
print(f"{q.grad[0, 0, 1]:.5f}")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "0.57524"
