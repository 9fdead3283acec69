"""What the kernels compiled for an H100 show without running."""

import collections
import itertools
import math
import os
import re
import tempfile
from collections.abc import Iterator
from unittest import mock

import torch

import rope_triton as rt
from bench.cases import DTYPE, HEADLINE, MAIN, OTHERS, PLAIN_SHAPES, SHAPES, Case, kinds
from bench.contenders import ours
from bench.inputs import Inputs
from bench.recording_driver import forget_everything, opcodes, recording, stack_bytes
from bench.rows import Row, attempt

TOKENS = 8192
FP64 = re.compile(r"D[AFMS]|.*F64")


def _store_widths(code: collections.Counter[str]) -> collections.Counter[int]:
    """How many bytes a thread's stores of each width write, with each counted once."""
    found: collections.Counter[int] = collections.Counter()
    for name, count in code.items():
        if name.startswith("STG"):
            bits = re.search(r"\.[US]?(8|16|64|128)\b", name)
            width = int(bits[1]) // 8 if bits else 4
            found[width] += width * count
    return found


def machine_code(case: Case, has_positions: bool = True) -> Row:
    x = Inputs(case, torch.device("cpu"), filled=False)
    if not has_positions:
        x.positions = None  # type: ignore[assignment]
    with recording("sm_90") as gpu:
        x.whole_call(ours(x))()
        kernels = gpu.kernels
    codes = [opcodes(kernel) for kernel in kernels]
    row = {
        "stack_bytes": max(map(stack_bytes, kernels)),
        "fp64": sum(n for code in codes for name, n in code.items() if FP64.match(name)),
        "store_bytes": min(_store_widths(codes[0])),
        "aligned_bytes": math.gcd(16, x.shape.rotary_dim // 2 * DTYPE.itemsize),
    }
    if case.job == "train":  # the partial sums of parameter gradients may go out narrower
        row["gradient_store_bytes"] = _store_widths(codes[-1]).most_common(1)[0][0]
    if _is_plain_prefill(case):
        # This kernel has no loop or branch, so each thread runs each instruction once.
        threads = gpu.launches[0].grid[0] * kernels[0].metadata.num_warps * 32
        pairs = case.tokens * sum(x.counts[:2]) * x.shape.rotary_dim // 2
        row["instructions_a_pair"] = codes[0].total() * threads / pairs
    return row


def _is_plain_prefill(case: Case) -> bool:
    return case == ("forward", "plain", case.model, "projection", TOKENS) and (
        case.model in PLAIN_SHAPES
    )


def compiles() -> Row:
    shape, tunings = SHAPES[MAIN], []
    rope = rt.Rope(shape.head_dim)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ROPE_TRITON_AUTOTUNE="1", ROPE_TRITON_CACHE_DIR=folder),
        recording("sm_90") as gpu,
    ):
        for _ in range(2):
            for batch, length in itertools.product(range(1, 9), range(1, 301)):
                q, k = (torch.empty(batch, length, n, shape[2], dtype=DTYPE) for n in shape[:2])
                rope(q, k, layout="bshd", inplace=True)
            tunings.append(gpu.timed)
            forget_everything()
        spills = max(map(stack_bytes, gpu.kernels))
        return {
            "compiles": len(gpu.kernels),
            "retimed": tunings[1] - tunings[0],
            "stack_bytes": spills,
        }


def run() -> Iterator[Row]:
    os.environ["ROPE_TRITON_AUTOTUNE"] = "0"
    yield from attempt({"model": MAIN}, compiles)
    for case in kinds(HEADLINE + OTHERS, TOKENS):
        yield from attempt(case._asdict(), machine_code, case)
        if _is_plain_prefill(case):
            label = case._replace(form="plain, no positions")._asdict()
            yield from attempt(label, machine_code, case, False)
