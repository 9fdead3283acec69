"""Each row of the serving page's table, run as it is printed, and read back as its engine reads."""

import re
from pathlib import Path

import pytest
import torch

import rope_triton as rt
from tests.oracle import (
    DEVICE,
    angles,
    assert_rounded,
    assert_same_bits,
    frequencies,
    randn,
    rotate,
    tensor,
)

PAGE = (Path(__file__).parent.parent / "docs" / "serving.md").read_text("utf-8")
TABLE = PAGE.split("## Each engine's cache")[1].split("\n#")[0]
ROWS = {row[0]: row[1:] for row in re.findall(r"\| (.*?)" + r" \| `(.*?)`" * 4 + r" \|", TABLE)}
SIZES = {"B": 2, "Hk": 3, "D": 8, "C": 24, "blocks": 5, "size": 4, "rows": 20}
D, C = SIZES["D"], SIZES["C"]

# Two sequences, with two new tokens each. Their blocks are [3, 1] and [4, 0, 2].
SEQUENCES, POSITIONS, BLOCKS = [0, 0, 1, 1], [3, 4, 7, 8], [3, 1, 0, 2]

# A token's key and value, from its sequence b, position p, block n and row r in that block.
READERS = {
    "vLLM": lambda c, c2, b, p, n, r: (c[n, :, r, :D], c[n, :, r, D:]),
    "vLLM, MLA": lambda c, c2, b, p, n, r: (c[n, r, C:][None], c[n, r, :C][None]),
    "SGLang": lambda c, c2, b, p, n, r: (c[4 * n + r], c2[4 * n + r]),
    "SGLang, MLA": lambda c, c2, b, p, n, r: (c[4 * n + r, :, C:], c[4 * n + r, :, :C]),
    "FlashInfer, NHD": lambda c, c2, b, p, n, r: (c[n, 0, r], c[n, 1, r]),
    "FlashInfer, HND": lambda c, c2, b, p, n, r: (c[n, 0, :, r], c[n, 1, :, r]),
    "nano-vllm": lambda c, c2, b, p, n, r: (c[n, r], c2[n, r]),
    "gpt-fast": lambda c, c2, b, p, n, r: (c[b, :, p], c2[b, :, p]),
    "transformers' `StaticCache`": lambda c, c2, b, p, n, r: (c[b, :, p], c2[b, :, p]),
    "flash-attn's `MHA`": lambda c, c2, b, p, n, r: (c[b, p, 0], c[b, p, 1]),
}


def test_every_row_is_run():
    assert list(ROWS) == list(READERS)
    assert TABLE.count("\n| ") == len(ROWS) + 1


@pytest.mark.parametrize("engine", READERS)
def test_row(engine, launches):
    shape, cache, slots, layout = ROWS[engine]
    c, c2 = torch.zeros(2, *eval(shape, dict(SIZES)), device=DEVICE)
    positions = tensor(POSITIONS)
    names = {**SIZES, "KVCache": rt.KVCache, "c": c, "c2": c2, "positions": positions}
    names["slot_mapping"] = names["out_cache_loc"] = tensor(BLOCKS) * 4 + positions % 4
    names |= {"kv_indices": tensor([3, 1, 4, 0, 2]), "kv_indptr": tensor([0, 2, 5])}
    names["batch_indices"] = tensor(SEQUENCES)
    names["page"] = eval(re.search("`page` is `(.*?)`", TABLE)[1], names)
    cache, slots, layout = (eval(code, names) for code in (cache, slots, layout))

    heads, v_size = (1, C) if "MLA" in engine else (SIZES["Hk"], D)
    q, k, v = randn(4, 6, D), randn(4, heads, D), randn(4, heads, v_size)
    want = [rotate(x, angles(positions, frequencies(D))) for x in (q, k)]
    inputs = q, k, v
    if layout != "thd":
        positions = positions.view(2, 2)
        inputs = [x.unflatten(0, (2, 2)).transpose(1, layout.index("s")) for x in inputs]
    rt.apply_rope_and_cache_(*inputs, cache, slots, frequencies(D), positions, layout=layout)

    assert_rounded(q, want[0])
    for token, (b, p, n) in enumerate(zip(SEQUENCES, POSITIONS, BLOCKS, strict=True)):
        key, value = READERS[engine](c, c2, b, p, n, p % 4)
        assert_rounded(key, want[1][token])
        assert_same_bits(value, v[token])
    assert c.count_nonzero() + c2.count_nonzero() == k.numel() + v.numel()
    assert len(launches) == 1
