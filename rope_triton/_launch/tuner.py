"""Choose a tile by timing the call itself, on scratch memory."""

import concurrent.futures
import functools
import os
import threading
from typing import Any

import torch

from rope_triton._core import layouts, modes, overlap
from rope_triton._core.cache_checks import cache_dims
from rope_triton._core.call import ROLES, SHIFT, Call
from rope_triton._core.symbols import peek
from rope_triton._launch import runtime, tile_store, tiles
from rope_triton._launch.binding import Binding, bind
from rope_triton._launch.placeholders import Pointer, Scalar, map_leaves
from rope_triton._launch.tiles import Bucket, Tile

# The default stays unless another tile beats it by more than timing noise.
WORTHWHILE = 0.98

chosen: dict[str, Tile] = {}
_lock = threading.Lock()


def choose_tile(bucket: Bucket, tokens: int, binding: Binding, call: Call) -> tuple[Tile, bool]:
    """The tile for this call, and whether that is final: tuning waits out a graph capture."""
    if runtime.INTERPRETED:
        return tiles.INTERPRETER_TILE, True
    default, device = bucket.tiles[0], call.q.device
    if len(bucket.tiles) == 1 or call.job == SHIFT or not is_enabled():
        return default, True

    key = (
        f"{runtime.device_name(device)} {runtime.code_version()} {bucket.name} {_problem(binding)}"
    )
    with _lock:
        tile = chosen.get(key) or tile_store.read(key, bucket.tiles)
        if tile is None:
            if modes.is_capturing(device):
                return default, False
            tokens = max(1, min(tokens, tiles.SCRATCH_ELEMENTS // tiles.token_elements(binding)))
            try:
                scratch = bind(_scratch_call(call, tokens))
                tile = _fastest(
                    bucket, scratch._replace(dependent_launch=binding.dependent_launch), device
                )
                tile_store.write(key, tile)
            except torch.OutOfMemoryError:
                tile = default
        chosen[key] = tile
    return tile, True


def is_enabled() -> bool:
    setting = os.environ.get("ROPE_TRITON_AUTOTUNE") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"ROPE_TRITON_AUTOTUNE must be 0 or 1, got {setting!r}")
    return setting == "1"


def _problem(binding: Binding) -> str:
    """What sets a call's traffic and arithmetic. The forms of its indices and factors do not."""

    def shown(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            return f"{leaf.tensor.dtype}/{leaf.alignment}"
        return leaf.kind if isinstance(leaf, Scalar) else leaf

    tensors = tuple(
        x._replace(weight=bool(x.weight), bias=bool(x.bias), gain=bool(x.gain), copy_scale=None)  # type: ignore[arg-type]
        for x in binding.tensors
    )
    _, row_stride, head_stride, _ = (
        peek(getattr(x, "value", x)) for x in tensors[0].source.strides
    )
    return str(
        map_leaves(
            shown,
            (tensors, binding.rotation, binding.order, binding.norm, head_stride > row_stride),
        )
    )


def _fastest(bucket: Bucket, binding: Binding, device: torch.device) -> Tile:
    candidates = [tiles.fit(tile, binding) for tile in bucket.tiles]
    with concurrent.futures.ThreadPoolExecutor(len(candidates)) as pool:
        list(pool.map(runtime.compiler(), candidates))
    arguments = binding.batch.tokens.value, runtime.values_of(binding)
    times = [
        runtime.milliseconds(functools.partial(runtime.make_launcher(fitted, device), *arguments))
        for fitted in candidates
    ]
    times[0] *= WORTHWHILE
    return bucket.tiles[times.index(min(times))]


def _scratch_call(call: Call, tokens: int) -> Call:
    """The call on one sequence of that length, with a cache and tables just large enough."""
    device = call.q.device
    generator = torch.Generator(device)  # leaves the caller's random stream alone
    made = {}
    for field, x in call.operands().items():
        shape = _scratch_shape(call, field, [peek(n) for n in x.shape], tokens)
        order = overlap.memory_order(x)
        has_gaps = x.ndim and order[-1] == x.ndim - 1 and peek(x.stride()[-1]) > 1
        strides = [n * (2 if has_gaps else 1) for n in layouts.dense_strides(shape, order)]
        made[field] = scratch = torch.empty_strided(shape, strides, dtype=x.dtype, device=device)
        if field in ("positions", "slots"):
            scratch.copy_(torch.arange(tokens, device=device))
        elif x.dtype.is_floating_point:  # zeros would draw less power
            scratch.copy_(torch.rand(shape[-1:], device=device, generator=generator) + 0.5)
        else:
            scratch.copy_(torch.arange(shape[0], device=device) * tokens)
    return call.replace(**made, offset=0)


def _scratch_shape(call: Call, field: str, shape: list[int], tokens: int) -> list[int]:
    kind, sizes = ROLES[field].kind, {"b": 1, "s": tokens, "t": tokens}
    if kind == "heads" or (kind == "cache" and call.has_contiguous_cache):
        return [sizes.get(letter, n) for letter, n in zip(call.layout, shape, strict=True)]
    if kind == "cache":
        return [tiles.ceil_div(tokens, max(cache_dims(call, shape, 1)[1], 1)), *shape[1:]]
    if kind == "tokens":
        axes = shape[:1] if field == "positions" and call.axes else []
        return [*axes, *[1] * (len(shape) - len(axes) - 1), tokens]
    if kind == "angles" and call.sin is not None:
        return [1, tokens, *shape[2:]] if call.has_token_tables else [tokens, shape[1]]
    return [2 if field == "cu_seqlens" else 1] if kind == "sequences" else shape
