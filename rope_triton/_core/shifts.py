"""A shift of cached keys as a packed call, in which no slot comes twice."""

from typing import Any

import torch
from torch import Tensor

from rope_triton._core import checks
from rope_triton._core.call import SHIFT, Call, Packed
from rope_triton._core.packing import check_cache_type, split_offset
from rope_triton._core.validators import check_tensor
from rope_triton.arguments import CosSin, KVCache

NO_POSITION = -(2**63)  # a token there comes back NaN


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
    call = Call(
        job=SHIFT,
        q=cache.k.unsqueeze(1) if cache.k.ndim == 3 else cache.k,
        freqs=freqs,
        positions=deltas,
        slots=slots,
        # Such keys were written as halves, and stay so.
        pairing="half" if pairing == "interleaved_to_half" else pairing,
        rotary_start=rotary_start,
        offset=offset,
    )
    checks.check_types(call)
    checks.check_shapes(call)
    call = call.replace(rotary_start=call.start_of("k"))
    return (_without_repeats(call) if slots.shape[0] > 1 else call).pack()


def _without_repeats(call: Call) -> Call:
    """Sequences that share a prefix name its slots again. The repeats become -1, with no sync.

    A slot that is to move by two different amounts has no right value, and gets NaN.
    """
    slots, deltas = call.slots, call.positions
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
    repeats = torch.searchsorted(slots, slots) < torch.arange(len(slots), device=slots.device)
    return call.replace(slots=slots.masked_fill(repeats, -1), positions=deltas)
