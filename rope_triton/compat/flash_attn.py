"""`flash_attn.layers.rotary`. cos and sin are `[P, R / 2]` throughout."""

from torch import Tensor

from rope_triton.arguments import CosSin
from rope_triton.compat._common import pairing, shape_of
from rope_triton.functions import apply_rope, apply_rope_


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is `[B, S, H, D]`, or `[T, H, D]` with `cu_seqlens`; `max_seqlen` is optional."""
    tables = _tables(cos, sin)
    if cu_seqlens is not None and max_seqlen is not None:
        start = seqlen_offsets if isinstance(seqlen_offsets, int) else 0
        if start + max_seqlen > len(cos):
            raise ValueError(
                f"cos must have a row for each of max_seqlen={max_seqlen} positions "
                f"from {start}, got {len(cos)}"
            )
    return (apply_rope_ if inplace else apply_rope)(
        x,
        None,
        tables,
        layout="bshd" if cu_seqlens is None else "thd",
        offset=seqlen_offsets,
        cu_seqlens=cu_seqlens,
        pairing=pairing(interleaved),
    )[0]


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """In place on `[B, S, 3, H, D]`, or on `[B, S, Hq + 2 * Hk, D]` with `num_heads_q`."""
    shape = shape_of(qkv, "qkv", 4, 5)
    if len(shape) == 5 and shape[2] == 3 and num_heads_q in (None, shape[3]):
        q, k = qkv.select(2, 0), qkv.select(2, 1)
    elif (
        len(shape) == 4
        and num_heads_q
        and 0 < num_heads_q <= shape[2]
        and (shape[2] - num_heads_q) % 2 == 0
    ):
        q, k = (
            qkv.narrow(2, 0, num_heads_q),
            qkv.narrow(2, num_heads_q, (shape[2] - num_heads_q) // 2),
        )
    else:
        raise ValueError(
            "qkv must be [B, S, 3, H, D], or [B, S, num_heads_q + 2 * Hk, D], "
            f"got shape {list(shape)} with num_heads_q={num_heads_q}"
        )
    tables = _tables(cos, sin)
    if cos_k is None and sin_k is None:
        apply_rope_(
            q, k, tables, layout="bshd", offset=seqlen_offsets, pairing=pairing(interleaved)
        )
        return qkv
    # A launch reads one pair of tables, so k's own take a second. It must not fail after the first.
    k_tables = _tables(cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    if any(
        (x.shape, x.dtype, x.device) != (cos.shape, cos.dtype, cos.device) for x in k_tables[:2]
    ):
        got = [f"{x.dtype} {list(x.shape)} on {x.device}" for x in (cos, *k_tables[:2])]
        raise ValueError(f"cos_k and sin_k must be like cos, {got[0]}, got {got[1]} and {got[2]}")
    for x, own in ((q, tables), (k, k_tables)):
        apply_rotary_emb(x, *own[:2], interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """In place on the keys of `[B, S, 2, H, D]`."""
    if shape_of(kv, "kv", 5)[2] != 2:
        raise ValueError(f"kv must be [B, S, 2, H, D], got shape {list(kv.shape)}")
    apply_rotary_emb(kv.select(2, 0), cos, sin, interleaved, True, seqlen_offsets)
    return kv


def _tables(cos: Tensor, sin: Tensor) -> CosSin:
    shape_of(cos, "cos", 2)
    shape_of(sin, "sin", 2)
    return CosSin(cos, sin)
