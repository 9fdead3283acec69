"""A shift of cached keys as a packed call, in which no slot comes twice."""

from typing import Any

import torch
from torch import Tensor

from rope_triton._core.cache_checks import check_shift
from rope_triton._core.call import OPERANDS, SHIFT, Call, Packed
from rope_triton._core.packing import check_cache_type, split_offset
from rope_triton._core.validators import INDICES, check_starts, check_tensor
from rope_triton.arguments import CosSin, KVCache

NO_POSITION = -(2**63)  # a token there comes back NaN
_GAP = (None,) * (OPERANDS.index("slots") - OPERANDS.index("positions") - 1)


def pack_shift(
    cache: KVCache, slots: Tensor, freqs: Any, delta: Any, pairing: str, rotary_start: Any
) -> Packed:
    check_cache_type(cache)
    if isinstance(freqs, CosSin):
        raise TypeError(
            "freqs must be frequencies, got a CosSin: tables hold positions, not shifts"
        )
    for name, x in (("cache.k", cache.k), ("slots", slots), ("freqs", freqs)):
        check_tensor(name, x)
    deltas, offset = split_offset(delta, "delta")
    # Such keys were written as halves, and stay so.
    pairing = "half" if pairing == "interleaved_to_half" else pairing
    if type(rotary_start) is not int:
        check_starts("rotary_start", rotary_start)
        rotary_start = rotary_start[1] if isinstance(rotary_start, tuple) else rotary_start
    keys = cache.k.unsqueeze(1) if cache.k.ndim == 3 else cache.k
    options = (SHIFT, "bshd", pairing, rotary_start)
    if deltas is not None:  # they are about to be sorted with the slots
        check_shift(Call.unpack((keys, None, freqs, None, deltas, *_GAP, slots), options, offset))
    if slots.ndim == 1 and slots.dtype in INDICES and slots.shape[0] > 1:
        slots, deltas = _without_repeats(slots, deltas)
    return (keys, None, freqs, None, deltas, *_GAP, slots), options, offset


def _without_repeats(slots: Tensor, deltas: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Sequences that share a prefix name its slots again. The repeats become -1, with no sync.

    A slot that is to move by two different amounts has no right value, and gets NaN.
    """
    if deltas is None or deltas.numel() == 1:
        slots = slots.sort().values
    else:
        deltas, order = deltas.sort()
        slots, order = slots[order].sort(stable=True)
        deltas = deltas[order] if deltas.is_floating_point() else deltas[order].long()
        conflicts = deltas != deltas[torch.searchsorted(slots, slots, right=True) - 1]
        deltas = deltas.masked_fill(
            conflicts, torch.nan if deltas.is_floating_point() else NO_POSITION
        )
    later = slots[1:]
    later.masked_fill_(later == slots[:-1], -1)
    return slots, deltas
