"""`transformers.models.llama.modeling_llama`"""

import torch
from torch import Tensor

from rope_triton._core.validators import ACTIVATIONS, check_int
from rope_triton.arguments import CosSin, Layout
from rope_triton.compat._common import broadcast_rotation, shape_of
from rope_triton.functions import apply_rope

# By q's rank, and by where `unsqueeze_dim` puts the heads, counted from the end.
_LAYOUTS: dict[tuple[int, int], Layout] = {(4, -3): "bhsd", (4, -2): "bshd", (3, -2): "thd"}


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """cos and sin are `[B or 1, S, D]` or `[S, D]`. The results have the widest of the dtypes."""
    table = shape_of(cos, "cos")
    check_int("unsqueeze_dim", unsqueeze_dim, -len(table) - 1)
    heads = unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - len(table) - 1
    layout = _layout(shape_of(q, "q"), shape_of(k, "k"), table, shape_of(sin, "sin"), heads)
    if not q.dtype == k.dtype == cos.dtype == sin.dtype:
        dtype = torch.promote_types(cos.dtype, sin.dtype)
        q, k = (x.to(torch.promote_types(x.dtype, dtype)) for x in (q, k))
    if layout and q.dtype == k.dtype in ACTIVATIONS and cos.is_floating_point():
        return apply_rope(q, k, CosSin(cos, sin, True), layout=layout)  # type: ignore[return-value]
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return broadcast_rotation(q, cos, sin, False), broadcast_rotation(k, cos, sin, False)


def _layout(
    q: torch.Size, k: torch.Size, cos: torch.Size, sin: torch.Size, heads: int
) -> Layout | None:
    """None unless the tables have a row for each token, and broadcast over the heads."""
    layout, rows = _LAYOUTS.get((len(q), heads)), -2 if heads == -3 else -3
    fits = (
        layout is not None
        and 2 <= len(cos) < len(q) == len(k)
        and cos == sin
        and cos[-1] == q[-1] == k[-1]
        and cos[-1] % 2 == 0
        and cos[-2] == q[rows] == k[rows]
        and q[0] == k[0]
        and (len(cos) == 2 or cos[0] == 1 or cos[0] == q[0])
    )
    return layout if fits else None
