"""`diffusers.models.embeddings`"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rope_triton._core.validators import ACTIVATIONS, describe
from rope_triton.arguments import CosSin, Layout
from rope_triton.compat._common import broadcast_rotation, pairing, shape_of, split_complex
from rope_triton.functions import apply_rope


def apply_rotary_emb(
    x: Tensor,
    freqs_cis: Tensor | Sequence[Tensor],
    use_real: bool = True,
    use_real_unbind_dim: int = -1,
    sequence_dim: int = 2,
) -> Tensor:
    """x is `[B, H, S, D]`, or `[B, S, H, D]` with `sequence_dim=1`; freqs_cis is two `[S, D]`.

    With `use_real=False`, x is `[B, S, H, D]` and freqs_cis is complex `[B or 1, S, D / 2]`.
    """
    shape = shape_of(x, "x", 4)
    if not use_real:
        return _times_complex(x, freqs_cis)  # type: ignore[arg-type]
    if sequence_dim not in (1, 2):
        raise ValueError(f"sequence_dim must be 1 or 2, got {describe(sequence_dim)}")
    if use_real_unbind_dim not in (-1, -2):
        raise ValueError(
            f"use_real_unbind_dim must be -1 or -2, got {describe(use_real_unbind_dim)}"
        )
    if len(freqs_cis) != 2:
        raise ValueError(f"freqs_cis must be (cos, sin), got {len(freqs_cis)} entries")
    if shape[3] % 2:
        raise ValueError(f"x must have an even head size, got shape {list(shape)}")
    cos, sin = freqs_cis
    table, interleaved = (shape[sequence_dim], shape[3]), use_real_unbind_dim == -1
    fits = (shape_of(cos, "cos"), shape_of(sin, "sin")) == (table, table)
    if not x.device == cos.device == sin.device:
        cos, sin = cos.to(x.device), sin.to(x.device)
    if fits and x.dtype in ACTIVATIONS:
        layout: Layout = "bshd" if sequence_dim == 1 else "bhsd"
        tables = CosSin(cos, sin, True)
        return apply_rope(x, None, tables, layout=layout, pairing=pairing(interleaved))[0]
    dtype = torch.promote_types(cos.dtype, torch.float32)
    cos, sin = (t[None].unsqueeze(3 - sequence_dim).to(dtype) for t in (cos, sin))
    return broadcast_rotation(x, cos, sin, interleaved).to(x.dtype)


def _times_complex(x: Tensor, freqs_cis: Tensor) -> Tensor:
    table, (batch, length, _, size) = shape_of(freqs_cis, "freqs_cis"), x.shape
    tables = split_complex(freqs_cis)
    fits = len(table) == 3 and (table[0] == 1 or table[0] == batch) and table[1] == length
    if fits and 2 * table[2] == size and x.dtype in ACTIVATIONS:
        return apply_rope(x, None, tables, layout="bshd", pairing="interleaved")[0]
    pairs = torch.view_as_complex(x.float().unflatten(3, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * freqs_cis.unsqueeze(2)).flatten(3).to(x.dtype)
