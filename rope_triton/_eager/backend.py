"""What one launch of the forward kernel does, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from rope_triton._core import layouts
from rope_triton._core.cache_checks import cache_dims
from rope_triton._core.call import SHIFT, Call
from rope_triton._core.validators import FP8
from rope_triton._eager.angles import Angles, find_angles, find_position
from rope_triton._eager.heads import Heads, heads_of, transformed

# On a CPU, a piece of this many elements keeps its fp32 temporaries in the cache.
PIECE_ELEMENTS = 2**19
THREADED_ELEMENTS = 2**17  # from here on, the order of memory matters more than a few views


def execute(call: Call, may_read: bool = False) -> None:
    """Write the outputs of a call that has them all. `may_read` is as in `find_position`."""
    if call.job == SHIFT:
        _shift_keys(call)
        return
    position, slots, fits = find_position(call, may_read), None, None
    if call.k_cache is not None:
        slots, fits = _find_slots(call, position.whole)
    angles, results = find_angles(call, position, fits), {"v": call.v, "q_nope": call.q_nope}
    for field, copy in (("q", call.q_fp8), ("k", call.k_cache)):
        x, target = getattr(call, field), getattr(call, f"{field}_out")
        if x is not None and target is None:
            target = x if call.is_in_place(field) else None if copy is None else torch.empty_like(x)
        if target is not None:
            _transform_into(target, heads_of(call, field), angles, call, call.layout)
        results[field] = target
    if call.v_out is not None:
        call.v_out.copy_(call.v)
    if slots is not None:
        _write_copies(call, results, slots, angles)


def _transform_into(target: Tensor, heads: Heads, angles: Angles, call: Call, layout: str) -> None:
    x = heads.x
    if x.numel() >= THREADED_ELEMENTS and layout == "bhsd" and x.stride(1) < x.stride(2):
        # In memory order, each thread meets the same elements in every step.
        target, heads, angles = _each(lambda t: t.transpose(1, 2), target, heads, angles)
        x, layout = heads.x, "bshd"
    if x.numel() > PIECE_ELEMENTS and x.is_cpu:
        for dim in layouts.DIMENSIONS[layout][:2]:  # the batch, then its rows
            if dim is not None and (size := x.shape[dim]) > 1:
                step = max(1, size * PIECE_ELEMENTS // x.numel())
                for start in range(0, size, step):
                    piece = (dim, start, min(step, size - start))
                    _transform_into(*_each(_narrowing(*piece), target, heads, angles), call, layout)
                return
    target.copy_(transformed(heads, angles, call, layout, watched=False))


def _narrowing(dim: int, start: int, length: int) -> Any:
    return lambda x: x if x.shape[dim] == 1 else x.narrow(dim, start, length)


def _each(view: Any, target: Tensor, heads: Heads, angles: Angles) -> tuple[Tensor, Heads, Angles]:
    def viewed(values: tuple[Any, ...]) -> list[Any]:
        return [view(x) if isinstance(x, Tensor) else x for x in values]

    return view(target), Heads(*viewed(heads)), Angles(*viewed(angles))


def _find_slots(call: Call, position: Tensor) -> tuple[Tensor, Tensor]:
    """[batch, row] slots, negative for no write; and as [batch, row, 1], those that fit."""
    batch, length, _, _ = call.sizes
    blocks, block_size = cache_dims(call, call.k_cache.shape, 1)[:2]
    if call.slots is None:
        rows = position[:, :, 0, 0].to(call.q.device).expand(batch, length)
        starts = torch.arange(batch, device=rows.device)[:, None] * block_size
        return torch.where(rows < 0, -1, starts + rows), (rows < block_size).unsqueeze(-1)
    slots = torch.atleast_2d(call.slots.long())
    slots = torch.nn.functional.pad(slots, (0, length - slots.shape[1]), value=-1)
    return slots, (slots < blocks * block_size).unsqueeze(-1)


def _write_copies(call: Call, results: dict[str, Any], slots: Tensor, angles: Angles) -> None:
    assert angles.known is not None
    known = layouts.to_bshd(angles.known, call.layout)[:, :, 0, 0]
    tokens = ((slots >= 0) & known).nonzero(as_tuple=True)
    for field in "kv":
        if (cache := getattr(call, f"{field}_cache")) is not None:
            if call.has_contiguous_cache:
                cache = layouts.to_bshd(cache, call.layout)
            cache = cache.unsqueeze(1) if cache.ndim == 3 else cache
            rows = layouts.to_bshd(results[field], call.layout)[tokens]
            cache[_place(cache, slots[tokens])] = _stored(rows, cache.dtype, _scale(call, field))
    for field in ("q", "q_nope"):
        if (fp8 := getattr(call, f"{field}_fp8")) is not None:
            rows = layouts.to_bshd(results[field], call.layout)
            layouts.to_bshd(fp8, call.layout).copy_(_stored(rows, fp8.dtype, _scale(call, "q")))


def _scale(call: Call, field: str) -> Tensor | None:
    if (number := getattr(call, f"{field}_scale_number")) is not None:
        # A GPU would multiply by a number's reciprocal, which rounds differently.
        return torch.full((1,), number, dtype=torch.float32, device=call.q.device)
    return getattr(call, f"{field}_scale")  # type: ignore[no-any-return]


def _stored(x: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    if dtype in FP8:
        x = x.float() if scale is None else x.float() / scale.reshape(-1, 1)
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def _place(cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    return slots // cache.shape[1], slots % cache.shape[1]


def _shift_keys(call: Call) -> None:
    cache, slots = call.q, call.slots.long()
    usable = (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    place = _place(cache, slots[usable])
    deltas = torch.zeros_like(slots) if call.positions is None else call.positions
    keys = call.replace(q=cache[place][None].float(), positions=deltas.expand_as(usable)[usable])
    span = slice(call.start_of("q"), call.start_of("q") + 2 * call.pairs)
    # The rotation is linear, so an fp8 cache's scale cancels.
    turned = transformed(heads_of(keys, "q"), find_angles(keys, find_position(keys)), keys, "bshd")
    cache[..., span][place] = _stored(turned[0, ..., span], cache.dtype, None)
