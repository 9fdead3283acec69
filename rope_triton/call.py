"""The flat form that every public call takes below the API: tensors, options and an offset.

The hot path passes plain tuples, which are several times cheaper to build than named ones.
`Operands` and `Options` give their fields names wherever time matters less.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from rope_triton.arguments import CosSin, KVCache, QKNorm

Tensors: TypeAlias = tuple[Any, ...]  # a prefix of `Operands`
Settings: TypeAlias = tuple[Any, ...]  # a prefix of `Options`
Call: TypeAlias = tuple[Tensors, Settings, int]


class Operands(NamedTuple):
    # The inputs of a rotation.
    q: Tensor
    k: Tensor | None
    freqs: Tensor  # the cosine table, where `sin` is set
    sin: Tensor | None = None
    positions: Tensor | None = None
    offsets: Tensor | None = None
    cu_seqlens: Tensor | None = None
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None
    # Its outputs; without them it works in place. v is only copied.
    q_out: Tensor | None = None
    k_out: Tensor | None = None
    v: Tensor | None = None
    v_out: Tensor | None = None
    # The cache write.
    slots: Tensor | None = None
    k_cache: Tensor | None = None
    v_cache: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    q_fp8: Tensor | None = None
    q_scale: Tensor | None = None
    # The backward kernel: incoming gradients, and the fields of `Sums`.
    q_grad: Tensor | None = None
    k_grad: Tensor | None = None
    weight_sums: Tensor | None = None
    freq_sums: Tensor | None = None
    position_sums: Tensor | None = None
    table_sums: Tensor | None = None

    @property
    def shifts_cache(self) -> bool:
        """Whether q is a cache whose keys turn where they lie, by `positions` plus the offset."""
        return self.slots is not None and self.k_cache is None

    @property
    def freq_rows(self) -> int:
        """How many groups of heads have frequencies of their own."""
        return len(self.freqs) if self.sin is None and self.freqs.ndim == 2 else 1

    @property
    def written(self) -> list[str]:
        """The caller's tensors that this call changes."""
        names = () if self.q_out is not None else WRITTEN_IN_PLACE
        return [name for name in names if getattr(self, name) is not None]


WRITTEN_IN_PLACE = ("q", "k", "k_cache", "v_cache", "q_fp8")
# The kernels read these an element at a time, so no plan depends on their alignment.
READ_SINGLY = ("positions", "offsets", "cu_seqlens", "slots", "k_scale", "v_scale", "q_scale")
INPUT_COUNT = Operands._fields.index("q_out")
SERVING_COUNT = Operands._fields.index("q_grad")


class Options(NamedTuple):
    layout: str
    pairing: str = "half"
    rotary_start: int = 0
    scale: float = 1.0
    axes: tuple[int, ...] | None = None
    inverse: bool = False
    eps: float = 0.0
    weight_offset: float = 0.0
    dependent_launch: bool = False

    @property
    def adjacent(self) -> tuple[bool, bool]:
        """Whether pairs are neighbours when read, and when written."""
        reads, writes = self.pairing != "half", self.pairing == "interleaved"
        return (writes, reads) if self.inverse else (reads, writes)


@functools.lru_cache(maxsize=256)
def inverted(settings: Settings) -> Settings:
    return (*settings[:5], not settings[5], *settings[6:])


def describe(value: object) -> str:
    """A value as an error message shows it."""
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def flatten_rotation(
    q: Tensor,
    k: Tensor | None,
    freqs: Tensor | CosSin,
    positions: Tensor | None,
    layout: str,
    offset: Any,
    cu_seqlens: Tensor | None,
    pairing: str,
    rotary_start: int,
    scale: float,
    axes: Sequence[int] | None,
    inverse: bool,
    norm: QKNorm | None,
) -> Call:
    sin = offsets = q_weight = k_weight = None
    eps = weight_offset = 0.0
    if isinstance(freqs, CosSin):
        freqs, sin = freqs
        if freqs is None or sin is None:
            raise TypeError("CosSin.cos and CosSin.sin must be tensors, got None")
    elif freqs is None:
        raise TypeError("freqs must be a tensor or a CosSin, got None")
    if q is None:
        raise TypeError("q must be a tensor, got None")
    if type(offset) is not int:
        offsets, offset = _split_offset(offset, "offset")
    if norm is not None:
        if not isinstance(norm, QKNorm) or norm.q_weight is None:
            raise TypeError(f"norm must be a QKNorm with a q_weight, got {describe(norm)}")
        q_weight, k_weight, eps, weight_offset = norm
        if k is None:
            k_weight = None
    if axes is not None and type(axes) is not tuple:
        axes = as_axes(axes)
    return (
        (q, k, freqs, sin, positions, offsets, cu_seqlens, q_weight, k_weight),
        (layout, pairing, rotary_start, scale, axes, inverse, eps, weight_offset),
        offset,
    )


def with_cache(
    call: Call,
    v: Tensor | None,
    cache: KVCache,
    slots: Tensor,
    q_fp8: Tensor | None,
    q_scale: Tensor | None,
    dependent_launch: bool,
) -> Call:
    _require_cache(cache, slots)
    inputs, settings, offset = call
    if settings[0] != "thd":
        raise ValueError(f"layout must be 'thd' for a cache write, got {describe(settings[0])}")
    if inputs[4] is None and not (isinstance(inputs[3], Tensor) and inputs[3].ndim == 3):
        raise TypeError("positions must be a tensor with one entry a token, got None")
    tensors = (*inputs, None, None, v, None, slots, *cache, q_fp8, q_scale)
    return tensors, (*settings, dependent_launch), offset


def flatten_shift(
    cache: KVCache, slots: Tensor, freqs: Tensor, delta: Any, pairing: str, rotary_start: int
) -> Call:
    _require_cache(cache, slots)
    if isinstance(freqs, CosSin):
        raise TypeError(
            "freqs must be frequencies, got a CosSin: tables hold positions, not shifts"
        )
    deltas, offset = _split_offset(delta, "delta")
    # Such keys were written as halves, and stay so.
    pairing = "half" if pairing == "interleaved_to_half" else pairing
    operands = Operands(cache.k, None, freqs, positions=deltas, slots=slots)
    return operands[:SERVING_COUNT], Options("bshd", pairing, rotary_start), offset


def as_axes(axes: Any, name: str = "axes") -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axes.tolist() if isinstance(axes, Tensor) else axes))
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {describe(axes)}") from None


def _split_offset(value: Any, name: str) -> tuple[Tensor | None, Any]:
    if isinstance(value, Tensor):
        return value, 0
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return None, value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int or a tensor, got {describe(value)}")
    return None, operator.index(value)


def _require_cache(cache: KVCache, slots: Tensor) -> None:
    if not isinstance(cache, KVCache) or cache.k is None:
        raise TypeError(f"cache must be a KVCache with keys, got {describe(cache)}")
    if slots is None:
        raise TypeError("slots must be a tensor, got None")
