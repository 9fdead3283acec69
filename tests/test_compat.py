"""The adapters of model code, against transformers and diffusers themselves, and the oracle."""

import subprocess
import sys

import pytest
import torch

from rope_triton.compat import diffusers, hf, llama
from tests.oracle import DEVICE, assert_rounded, counted, frequencies, randn, rotate


def assert_like_upstream(ours, theirs, leaves, **tolerance):
    """Values, dtypes and every gradient."""
    found = []
    for call in (ours, theirs):
        results = call()
        results = results if isinstance(results, tuple) else (results,)
        torch.manual_seed(1)
        seeds = [randn(*x.shape, dtype=x.dtype) for x in results]
        found.append((results, torch.autograd.grad(results, leaves, seeds)))
    torch.testing.assert_close(*found, **tolerance)


@pytest.fixture
def transformers_call():
    return pytest.importorskip("transformers.models.llama.modeling_llama").apply_rotary_pos_emb


@pytest.fixture
def diffusers_call():
    return pytest.importorskip("diffusers.models.embeddings").apply_rotary_emb


@pytest.mark.parametrize(
    ("shape", "table", "dim", "runs_kernel"),
    [
        ((2, 3, 5, 8), (2, 5, 8), 1, True),
        ((2, 5, 3, 8), (1, 5, 8), 2, True),
        ((2, 5, 3, 8), (2, 5, 8), -2, True),
        ((2, 3, 5, 8), (5, 8), 0, True),
        ((5, 3, 8), (5, 8), 1, True),
        ((5, 3, 8), (1, 5, 8), 2, False),  # the result gains a dimension
        ((1, 3, 5, 8), (2, 5, 8), 1, False),
        ((2, 3, 5, 8), (2, 1, 8), 1, False),
        ((2, 5, 5, 8), (5, 5, 8), 0, False),  # a table for each head
        ((2, 3, 5, 8), (2, 5, 1), 1, False),
        ((2, 3, 5, 7), (2, 5, 7), 1, False),
    ],
)
def test_hf_reads_whole_tables(shape, table, dim, runs_kernel, transformers_call, launches):
    leaves = [randn(*size, grad=True) for size in (shape, shape, table, table)]
    assert_like_upstream(
        lambda: hf.apply_rotary_pos_emb(*leaves, dim),
        lambda: transformers_call(*leaves, dim),
        leaves,
    )
    assert len(launches) == 2 * runs_kernel


@pytest.mark.parametrize(
    ("dtypes", "count"),
    [
        ("bfloat16 bfloat16 float32", 2),
        ("float32 float16 bfloat16", 2),
        ("float16 float16 bfloat16", 2),
        ("float32 float32 float64", 0),
        ("bfloat16 float32 bfloat16", 0),
    ],
)
def test_hf_promotes_dtypes(dtypes, count, transformers_call, launches):
    q, k, table = (getattr(torch, name) for name in dtypes.split())
    leaves = [randn(2, 3, 5, 8, dtype=dtype, grad=True) for dtype in (q, k)]
    tables = randn(2, 2, 5, 8, dtype=table)
    ours, theirs = (call(*leaves, *tables) for call in (hf.apply_rotary_pos_emb, transformers_call))
    torch.testing.assert_close(ours, theirs)
    exact = transformers_call(*(x.double() for x in (*leaves, *tables)))
    got, want = (torch.autograd.grad(a.sum() + b.sum(), leaves) for a, b in (ours, exact))
    torch.testing.assert_close(got, want)
    assert len(launches) == count


@pytest.mark.parametrize("width", [4, 6])
def test_hf_refuses_narrow_tables_as_llama_does(width, transformers_call):
    arguments = *randn(2, 2, 3, 5, 8), *randn(2, 2, 5, width)
    with pytest.raises(RuntimeError, match="must match"):
        transformers_call(*arguments)
    with pytest.raises(ValueError, match=f"8 channels, got widths {width}"):
        hf.apply_rotary_pos_emb(*arguments)


@pytest.mark.parametrize("unbind_dim", [-1, -2])
@pytest.mark.parametrize(
    ("sequence_dim", "table", "dtype", "count"),
    [
        (2, (5, 8), torch.float32, 2),
        (1, (3, 8), torch.float32, 2),
        (2, (1, 8), torch.float32, 0),
        (1, (3, 8), torch.float64, 0),
    ],
)
def test_diffusers(unbind_dim, sequence_dim, table, dtype, count, diffusers_call, launches):
    x, tables = randn(2, 3, 5, 8, dtype=dtype, grad=True), randn(2, *table, grad=True)
    arguments = x, tables, True, unbind_dim, sequence_dim
    assert_like_upstream(
        lambda: diffusers.apply_rotary_emb(*arguments),
        lambda: diffusers_call(*arguments),
        (x, tables),
    )
    assert len(launches) == count


@pytest.mark.parametrize("table_dtype", [torch.bfloat16, torch.float64])
def test_diffusers_keeps_the_dtype(table_dtype, diffusers_call, launches):
    x, tables = randn(2, 3, 5, 8, dtype=torch.bfloat16), randn(2, 5, 8, dtype=table_dtype).cpu()
    torch.testing.assert_close(diffusers.apply_rotary_emb(x, tables), diffusers_call(x, tables))
    assert len(launches) == 1


@pytest.mark.parametrize(("rows", "count"), [((1, 5), 2), ((2, 5), 2), ((2, 1), 0)])
def test_diffusers_with_complex_tables(rows, count, diffusers_call, launches):
    x, parts = randn(2, 5, 3, 8, grad=True), randn(2, *rows, 4, grad=True)
    assert_like_upstream(
        lambda: diffusers.apply_rotary_emb(x, torch.complex(*parts).conj(), use_real=False),
        lambda: diffusers_call(x, torch.complex(*parts).conj(), use_real=False),
        (x, parts),
    )
    assert len(launches) == count


def test_llama(launches):
    q, k = randn(2, 3, 4, 8, dtype=torch.bfloat16), randn(2, 3, 2, 8, dtype=torch.bfloat16)
    freqs_cis = llama.precompute_freqs_cis(8, 100_003, 500_000.0).to(DEVICE)
    assert freqs_cis.dtype == torch.complex64
    for got, x in zip(llama.apply_rotary_emb(q, k, freqs_cis[-3:]), (q, k), strict=True):
        assert_rounded(
            got, rotate(x, counted(3, frequencies(8, 5e5), 100_000), pairing="interleaved")
        )
    assert len(launches) == 1


@pytest.mark.slow
def test_no_upstream_is_imported():
    names = "diffusers", "flash_attn", "flashinfer", "sglang", "transformers", "vllm"
    code = f"import sys, rope_triton.compat; sys.exit(any(map(sys.modules.get, {names})))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


X, TABLE = randn(2, 5, 3, 8), randn(3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hf.apply_rotary_pos_emb(X, None, X[0], X[0]), "k must be a tensor"),
        (lambda: hf.apply_rotary_pos_emb(X, X, X[0], X[0], X), "unsqueeze_dim must be an int"),
        (lambda: llama.apply_rotary_emb(X, X, TABLE), "freqs_cis must be complex"),
        (
            lambda: llama.apply_rotary_emb(X, X, llama.precompute_freqs_cis(8, 9)),
            r"shape \[5, 4\], got \[9, 4\]",
        ),
        (lambda: diffusers.apply_rotary_emb(X, (TABLE[:, :4],) * 2), "got widths 4"),
        (lambda: diffusers.apply_rotary_emb(X, TABLE), r"must be \(cos, sin\)"),
        (lambda: diffusers.apply_rotary_emb(X, (TABLE,) * 2, sequence_dim=0), "sequence_dim"),
        (lambda: diffusers.apply_rotary_emb(X, (TABLE,) * 2, True, 1), "use_real_unbind_dim"),
    ],
)
def test_refusals(call, message, launches):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not launches
