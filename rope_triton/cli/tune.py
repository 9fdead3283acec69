"""Tune for a model ahead of time, so that no request has to wait for it."""

import argparse
import itertools
import time
from typing import Any

import torch

from rope_triton import config
from rope_triton._core import validators
from rope_triton._launch import backend, tile_store, tiles
from rope_triton.arguments import KVCache, QKNorm
from rope_triton.cli import source

# A size well inside each bucket that is tuned.
TYPICAL_ELEMENTS = [
    min(bucket.most_elements // 2, tiles.SCRATCH_ELEMENTS)
    for bucket in tiles.BUCKETS
    if len(bucket.tiles) > 1
]
CALLS = ("in place", "new tensors", "cache write")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_config_arguments(parser, required=True)
    dtypes = [str(x).removeprefix("torch.") for x in (*validators.ACTIVATIONS, *validators.FP8)]
    parser.add_argument("--dtype", choices=dtypes[:3], default="bfloat16")
    parser.add_argument("--cache-dtype", choices=dtypes, help="the default is --dtype")
    parser.add_argument(
        "--tensor-parallel", type=int, default=1, help="ranks that divide the heads"
    )


def run(arguments: argparse.Namespace) -> int:
    rope, ranks = source.rope_from(arguments), arguments.tensor_parallel
    validators.check_int("--tensor-parallel", ranks, 1)
    counts = [tiles.ceil_div(count, ranks) for count in config.head_counts(arguments.config)]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _require_tuner(device)

    weight = torch.ones(rope.head_dim, dtype=getattr(torch, arguments.dtype), device=device)
    cache_dtype = getattr(torch, arguments.cache_dtype or arguments.dtype)
    steps = list(itertools.product(TYPICAL_ELEMENTS, CALLS, (None, QKNorm(weight, weight))))
    print(f"{counts[0]} + {counts[1]} heads of {rope.head_dim}, {arguments.dtype}")
    for number, (elements, call, norm) in enumerate(steps, 1):
        tokens, start = tiles.ceil_div(elements, sum(counts) * rope.head_dim), time.perf_counter()
        kind = call if norm is None else f"{call}, QK-norm"
        print(f"[{number}/{len(steps)}] {tokens} tokens, {kind}", end="", flush=True)
        q, k, v = (weight.new_zeros(tokens, n, rope.head_dim) for n in (*counts, counts[1]))
        slots = torch.arange(tokens, device=device)
        positions = slots if rope.axes is None else slots.expand(max(rope.axes) + 1, -1)
        options: dict[str, Any] = {"norm": norm, "seq_len": tokens}
        if call == "cache write":
            cache = KVCache(k.to(cache_dtype, copy=True), v.to(cache_dtype, copy=True))
            rope.apply_and_cache_(q, k, v, cache, slots, positions, **options)
        else:
            rope(q, k, positions, layout="thd", inplace=call == "in place", **options)
        print(f": {time.perf_counter() - start:.1f} s")
    if not any(tile_store.folder().glob("*.json")):
        raise OSError(f"cannot save to {tile_store.folder()}; set ROPE_TRITON_CACHE_DIR")
    print("saved in", tile_store.folder())
    return 0


def _require_tuner(device: torch.device) -> None:
    if backend.uses_kernel(device):
        from rope_triton._launch import runtime, tuner

        if not tuner.is_enabled():
            raise ValueError("tuning is turned off by ROPE_TRITON_AUTOTUNE=0")
        if not runtime.INTERPRETED:
            return
    raise ValueError("there is nothing to tune: no GPU runs the kernel here")
