"""The small records that the public calls accept."""

from typing import Literal, NamedTuple

from torch import Tensor

Layout = Literal["bshd", "bhsd", "sbhd", "thd", "bsd"]
Pairing = Literal["half", "interleaved", "interleaved_to_half"]


class CosSin(NamedTuple):
    """Ready-made tables, in place of frequencies. Any float dtype and strides.

    `[P, R/2]` has a row for each position; `[B or 1, S, R/2]` has one for each token, and
    `[B or 1, S, G, R/2]` one for each token and group of heads. With `per_channel` the rows are
    R wide, in the order that `pairing` writes, and the two entries of a pair may differ.
    """

    cos: Tensor
    sin: Tensor
    per_channel: bool = False


class PaddedCosSin(CosSin):
    """`[P, R/2]` tables that leave a token outside them unturned, where `CosSin` gives NaN."""

    __slots__ = ()


class QKNorm(NamedTuple):
    """A norm of q and of k, times `weight + weight_offset`, plus a bias.

    Each weight and bias is None, `[D]`, or a row for each head as `[H, D]` or `[H * D]`.

    Attributes:
        eps: None means what it does in `nn.RMSNorm`.
        center: Subtract the mean first, which makes the RMS norm a LayerNorm.
        over: "head", or "token" for one norm over all of a token's q heads and one over its k's.
        after: Rotate first, then norm.
    """

    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float | None = 1e-6
    weight_offset: float = 0.0
    q_bias: Tensor | None = None
    k_bias: Tensor | None = None
    center: bool = False
    over: Literal["head", "token"] = "head"
    after: bool = False


class KVCache(NamedTuple):
    """Keys and values, with any strides. `v=None` for a latent cache.

    With slots, each is `[blocks, block_size, Hk, D]` or `[slots, Hk, D]`. Without, each has the
    dimensions that the call's layout names.

    An fp8 cache stores `x / scale`, saturating. A scale is a number, or fp32 `[1]` or `[Hk]`.
    """

    k: Tensor
    v: Tensor | None
    k_scale: Tensor | float | None = None
    v_scale: Tensor | float | None = None
