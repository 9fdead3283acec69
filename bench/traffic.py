"""Count the launches of each case and the bytes that they touch, in Triton's interpreter."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from bench.cases import HEADLINE, OTHERS, Case, kinds
from bench.contenders import ours
from bench.inputs import Inputs
from bench.rows import Row, attempt

SECTOR = 32  # bytes: the unit in which a GPU moves memory
TOKENS = 64  # enough that weights and positions count for little


@contextlib.contextmanager
def launched_bytes() -> Iterator[list[int]]:
    """For each launch, the distinct sectors that it read plus those that it wrote, in bytes."""
    moved: list[int] = []
    sectors: set[tuple[str, int]] = set()
    run = interpreter.GridExecutor.__call__

    def launch(*args: Any, **kwargs: Any) -> None:
        sectors.clear()
        run(*args, **kwargs)
        moved.append(SECTOR * len(sectors))

    def noting(method: str, mask_at: int) -> Any:
        original = getattr(interpreter.InterpreterBuilder, method)

        def access(self: Any, *args: Any, **kwargs: Any) -> Any:
            addresses, mask = np.broadcast_arrays(args[0].data, args[mask_at].data.astype(bool))
            sectors.update((method, x) for x in np.unique(addresses[mask] // SECTOR).tolist())
            return original(self, *args, **kwargs)

        return mock.patch.object(interpreter.InterpreterBuilder, method, access)

    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", launch),
        noting("create_masked_load", 1),
        noting("create_masked_store", 2),
    ):
        yield moved


def count(case: Case) -> Row:
    x = Inputs(case, torch.device("cpu"))
    with launched_bytes() as moved:
        x.whole_call(ours(x))()
    row = {"launches": len(moved), "bytes_over_least": sum(moved) / case.least_bytes}
    return row | ({"passes": sum(moved) / (x.q.nbytes + x.k.nbytes)} if case.job == "train" else {})


def run() -> Iterator[Row]:
    for case in kinds(HEADLINE + OTHERS, TOKENS):
        yield from attempt(case._asdict(), count, case)
