"""Tune for a model ahead of time, so that no request has to wait for it."""

import argparse
import itertools
import time

import torch

from rope_triton import config
from rope_triton._core import validators
from rope_triton._launch import backend, tile_store, tiles
from rope_triton.arguments import QKNorm
from rope_triton.cli import source

# A size well inside each bucket that is tuned.
TYPICAL_ELEMENTS = [
    int(min(bucket.most_elements / 2, tiles.SCRATCH_ELEMENTS))
    for bucket in tiles.BUCKETS
    if len(bucket.tiles) > 1
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_config_arguments(parser, required=True)
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share the heads")


def run(arguments: argparse.Namespace) -> int:
    rope, ranks = source.rope_from(arguments), arguments.tensor_parallel
    validators.check_int("--tensor-parallel", ranks, 1)
    counts = [tiles.ceil_div(count, ranks) for count in config.head_counts(arguments.config)]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _require_tuner(device)

    dtype, token_elements = getattr(torch, arguments.dtype), sum(counts) * rope.head_dim
    weight = torch.ones(rope.head_dim, dtype=dtype, device=device)
    steps = list(itertools.product(TYPICAL_ELEMENTS, (True, False), (False, True)))
    print(f"{counts[0]} + {counts[1]} heads of {rope.head_dim}, {arguments.dtype}")
    for number, (elements, inplace, normed) in enumerate(steps, 1):
        tokens, start = tiles.ceil_div(elements, token_elements), time.perf_counter()
        kind = f"{'in place' if inplace else 'new tensors'}{', QK-norm' * normed}"
        print(f"[{number}/{len(steps)}] {tokens} tokens, {kind}", end="", flush=True)
        q, k = (weight.new_zeros(tokens, count, rope.head_dim) for count in counts)
        rope(q, k, layout="thd", inplace=inplace, norm=QKNorm(weight, weight) if normed else None)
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
