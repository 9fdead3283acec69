"""Time each tile beside the default one, so that the tuner's buckets can be set from the table."""

import itertools
import os
from collections.abc import Iterator
from unittest import mock

from bench import kernels
from bench.cases import MAIN, ON_GPU, Case
from bench.contenders import OURS
from bench.rows import Row, attempt
from rope_triton._launch import plans, tiles, tuner
from rope_triton._launch.tiles import Tile

TILES = sorted({tile for bucket in tiles.BUCKETS for tile in bucket.tiles})
TOKENS = (8192, 512, 32, 1)  # one in each bucket
CASES = [
    *(Case("forward", "plain", MAIN, "projection", tokens) for tokens in TOKENS),
    *(Case("flat", "norm", MAIN, "packed", tokens) for tokens in TOKENS),
    Case("forward", "plain", MAIN, "bhsd", 8192),
]


def measure(case: Case, tile: Tile | None) -> Row | None:
    plans.known.clear()
    choose = tuner.choose_tile if tile is None else lambda *_: (tile, True)
    with mock.patch.object(tuner, "choose_tile", choose):
        return kernels.measure(OURS, case)


def run() -> Iterator[Row]:
    os.environ["ROPE_TRITON_AUTOTUNE"] = "0"
    cases = CASES if ON_GPU else [CASES[0]._replace(tokens=1)]
    for case, tile in itertools.product(cases, [None, *TILES]):
        name = "default" if tile is None else f"{tile.heads} x {tile.threads}"
        yield from attempt({"tile": name, **case._asdict()}, measure, case, tile)
