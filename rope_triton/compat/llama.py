"""Meta's `llama.model`, with its complex tables."""

import torch
from torch import Tensor

from rope_triton.compat._common import shape_of, split_complex
from rope_triton.functions import apply_rope
from rope_triton.module import Rope


def precompute_freqs_cis(dim: int, end: int, theta: float = 10000.0) -> Tensor:
    """complex64 `[end, dim / 2]`. The angles are formed in fp64, so far rows are exact too."""
    freqs = Rope(dim, base=theta).frequencies()
    angles = torch.outer(torch.arange(end, dtype=torch.float64, device="cpu"), freqs.cpu().double())
    return torch.complex(angles.cos().float(), angles.sin().float()).to(torch.get_default_device())


def apply_rotary_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    """xq and xk are `[B, S, H, D]`; freqs_cis is `[S, D / 2]`, or `[B, S, D / 2]` as in Llama 4."""
    table, (_, length, _, size) = shape_of(freqs_cis, "freqs_cis", 2, 3), shape_of(xq, "xq", 4)
    tables = split_complex(freqs_cis)
    if table[-2] != length or 2 * table[-1] != size:
        raise ValueError(f"freqs_cis must have shape [{length}, {size / 2:g}], got {list(table)}")
    return apply_rope(xq, xk, tables, layout="bshd", pairing="interleaved")  # type: ignore[return-value]
