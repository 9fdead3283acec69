"""The argument checks of the calls that touch a cache."""

from typing import Any

import torch

from rope_triton._core import layouts
from rope_triton._core.call import Call
from rope_triton._core.requirements import is_like_q, require
from rope_triton._core.validators import ACTIVATIONS, FP8, INDICES, MAX_HEAD_DIM, describe

_SCALED = {"k_scale": "k_cache", "v_scale": "v_cache", "q_scale": "q_fp8"}


def cache_dims(call: Call, values: Any, missing: int) -> list[Any]:
    """A cache's shape or strides, as [block or sequence, row, head, channel]."""
    if call.has_contiguous_cache:
        return layouts.reorder(values, call.layout, missing)
    return [values[0], missing, *values[1:]] if len(values) == 3 else list(values)


def check_shift(call: Call) -> None:
    _check_format(call, "q")
    require(call, "q", ACTIVATIONS + FP8, call.q.ndim == 4, "[blocks, block_size, Hk, D]")
    require(call, "slots", INDICES, call.slots.ndim == 1, "[N]")
    if (deltas := call.positions) is not None:
        count = call.slots.shape[0]
        fits = deltas.ndim < 2 and (deltas.numel() == 1) | (deltas.numel() == count)
        require(call, "positions", (*INDICES, torch.float32), fits, f"[{count}], one entry a slot")


def check_cache(call: Call) -> None:
    if call.k is None:
        raise TypeError("k must be a tensor to be cached, got None")
    if (call.v is None) != (call.v_cache is None):
        raise ValueError(
            "v and cache.v must both be tensors or both be None, "
            f"got {describe(call.v)} and {describe(call.v_cache)}"
        )
    if call.slots is None:
        _check_rows(call)
    else:
        _check_slots(call)
    _check_store(call, "k")
    if call.v is not None:
        _check_passing(call, "v", "k")
        _check_store(call, "v")
    if call.q_nope is not None:
        _check_passing(call, "q_nope", "q")
    for field in ("q", "q_nope"):
        if (fp8 := getattr(call, f"{field}_fp8")) is not None:
            shape = getattr(call, field).shape
            require(call, f"{field}_fp8", FP8, tuple(fp8.shape) == tuple(shape), list(shape))
    for field in _SCALED:
        _check_scale(call, field)


def _check_slots(call: Call) -> None:
    batch, length, _, _ = call.sizes
    shape = call.slots.shape
    if call.layout == "thd":
        fits, wanted = len(shape) == 1 and shape[0] <= length, f"[{length}] or shorter"
    else:
        fits, wanted = tuple(shape) == (batch, length), f"[{batch}, {length}], one entry a token"
    require(call, "slots", INDICES, fits, wanted)
    if call.positions is None and call.freqs is not None and not call.has_token_tables:
        raise TypeError("positions must be a tensor with one entry a token, got None")


def _check_rows(call: Call) -> None:
    """Without slots, a token's position is its row."""
    positions = call.positions
    if positions is not None and (call.axes is not None or positions.dtype not in INDICES):
        raise ValueError(
            "positions must be one integer a token where slots is None, since they name the "
            f"cache's rows, got {describe(positions)}{' with axes' * (call.axes is not None)}; "
            "pass slots"
        )
    if positions is None and call.offsets is None and call.k_cache.ndim == len(call.layout):
        rows, end = layouts.sizes(call.k_cache, call.layout)[1], call.offset + call.sizes[1]
        if end > rows:
            raise ValueError(
                f"with offset={call.offset} the positions run to {end - 1}, "
                f"but cache.k has {rows} rows a sequence in layout {call.layout!r}"
            )


def _check_passing(call: Call, field: str, partner: str) -> None:
    """A tensor that only moves has its partner's heads, of any size."""
    x, like = getattr(call, field), getattr(call, partner)
    fits = is_like_q(call, x, "hd") and tuple(x.shape[:-1]) == tuple(like.shape[:-1])
    wanted = [*like.shape[:-1], f"1 to {MAX_HEAD_DIM}"]
    require(call, field, [like.dtype], fits and 0 < x.shape[-1] <= MAX_HEAD_DIM, wanted)


def _check_store(call: Call, source: str) -> None:
    field = f"{source}_cache"
    cache, (batch, _, heads, size) = (
        getattr(call, field),
        layouts.sizes(getattr(call, source), call.layout),
    )
    _check_format(call, field)
    if call.has_contiguous_cache:
        names = {"b": f"{batch} or more", "h": heads, "d": size}
        ranks: tuple[int, ...] = (len(call.layout),)
        wanted = (
            f"[{', '.join(str(names.get(x, 'rows')) for x in call.layout)}] where slots is None"
        )
    else:
        ranks, wanted = (3, 4), f"[blocks, block_size, {heads}, {size}] or [slots, {heads}, {size}]"
    fits = cache.ndim in ranks
    if fits:
        shape = cache_dims(call, cache.shape, 1)
        fits = shape[2:] == [heads, size] and (call.slots is not None or shape[0] >= batch)
        if source == "v":
            fits = fits and shape[:2] == cache_dims(call, call.k_cache.shape, 1)[:2]
            wanted += ", with the rows of cache.k"
    require(call, field, ACTIVATIONS + FP8, fits, wanted)


def _check_format(call: Call, field: str) -> None:
    cache, name = getattr(call, field), call.name_of(field)
    if cache.ndim == 5:
        raise ValueError(
            f"{name} must have 3 or 4 dimensions, got shape {list(cache.shape)}. 5-D keys, as in "
            "ROCm's paged attention and SGLang's vectorized_5d, cannot be written; if the "
            "dimension of 2 holds keys and values, pass each on its own."
        )
    if cache.dtype in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        raise TypeError(
            f"{name} must be bf16, fp16, fp32 or fp8, got {cache.dtype}. If its bytes are fp8, "
            "pass a view such as .view(torch.float8_e4m3fn). nvfp4, int8, fp8_ds_mla and other "
            "formats with scales inside the cache cannot be written."
        )


def _check_scale(call: Call, field: str) -> None:
    scale, target = getattr(call, field), getattr(call, _SCALED[field])
    if scale is None and getattr(call, f"{field}_number") is None:
        return
    if field == "q_scale" and target is None:
        target = call.q_nope_fp8
    if target is None or target.dtype not in FP8:
        raise ValueError(
            f"{call.name_of(field)} needs an fp8 {call.name_of(_SCALED[field])}, "
            f"got {describe(target)}"
        )
    if scale is not None:
        heads = layouts.sizes(call.q if field == "q_scale" else call.k, call.layout)[2]
        fits = scale.ndim < 2 and int(scale.numel()) in (1, heads)
        shapes = f"[1 or {heads}], for the tensor or each head; per-token scales cannot be written"
        require(call, field, [torch.float32], fits, shapes)
