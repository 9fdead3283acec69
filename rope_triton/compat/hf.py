"""`transformers.models.llama.modeling_llama`"""

from torch import Tensor

from rope_triton.arguments import CosSin, Layout
from rope_triton.compat._common import shape_of
from rope_triton.functions import apply_rope

# By q's rank, and by where `unsqueeze_dim` puts the heads, counted from the end.
_LAYOUTS: dict[tuple[int, int], Layout] = {(4, -3): "bhsd", (4, -2): "bshd", (3, -2): "thd"}


def apply_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    """cos and sin are `[B or 1, S, R]` or `[S, R]` with equal halves; only the first is read."""
    table, rank = shape_of(cos, "cos", 2, 3), len(shape_of(q, "q", 3, 4))
    if shape_of(sin, "sin", 2, 3) != table or table[-1] % 2:
        raise ValueError(
            "cos and sin must have one shape, of even width, "
            f"got {list(table)} and {list(sin.shape)}"
        )
    from_end = unsqueeze_dim if unsqueeze_dim < 0 else unsqueeze_dim - len(table) - 1
    if (rank, from_end) not in _LAYOUTS:
        raise ValueError(
            f"unsqueeze_dim must be the heads' dimension, got {unsqueeze_dim} "
            f"for q of shape {list(q.shape)} and cos of shape {list(table)}"
        )
    if len(table) == 2:
        cos, sin = cos[None], sin[None]
    half = table[-1] // 2
    tables = CosSin(cos[..., :half], sin[..., :half])
    return apply_rope(q, k, tables, layout=_LAYOUTS[rank, from_end])  # type: ignore[return-value]
