"""Check one contender's results, then time it. Without a GPU, only check, on a few tokens."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import rope_triton as rt
from bench import timing
from bench.cases import CACHE_JOBS, DEVICE, MAIN, Case, Forward, Inputs, all_cases
from bench.contenders import CONTENDERS, OURS, ours
from bench.rows import Row, attempt

# Rivals round their tables and each product to bf16; a wrong rotation is off by about 1.
MOST_ERROR = 0.02
GRAPH_BYTES, MOST_GRAPH_CALLS = 2**30, 32


def whole_call(forward: Forward, x: Inputs) -> Callable[[], Any]:
    if not x.case.has_backward:
        return forward

    def both_passes() -> list[Any]:
        outputs: Any = forward()
        return [*outputs, *torch.autograd.grad(outputs, x.leaves, x.grads)]

    return both_passes


def results(forward: Forward, x: Inputs) -> list[Tensor]:
    found = list(whole_call(forward, x)())
    return [*found, x.k_cache, x.v_cache] if x.case.job in CACHE_JOBS else found


def relative_error(forward: Forward, x: Inputs) -> float:
    fresh = Inputs(x.case)
    pairs = zip(results(forward, x), results(ours(fresh, rt.reference), fresh), strict=True)
    errors = [(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs]
    return torch.stack(errors).max().item()


def measure(name: str, case: Case) -> Row | None:
    if case.job in ("fp8", "shift") and name not in (OURS, "copy"):
        return None
    build = CONTENDERS[name][0]
    if (forward := build(x := Inputs(case))) is None:
        return None
    row: Row = {}
    if name != "copy":
        row["error"] = relative_error(forward, x)
        if not row["error"] <= MOST_ERROR:
            raise ArithmeticError(f"wrong result: relative error {row['error']:.2g}")

    def fresh_call() -> Callable[[], Any]:
        own = Inputs(case)
        call = build(own)
        assert call is not None
        return call if name == "copy" else whole_call(call, own)

    call = fresh_call()
    call()
    if DEVICE.type == "cuda":
        row["wall_us"] = timing.wall_time(call)
        count = max(1, min(MOST_GRAPH_CALLS, GRAPH_BYTES // case.least_bytes))
        row["kernel_us"] = timing.kernel_time([fresh_call() for _ in range(count)])
    return row


def dry_cases(name: str) -> list[Case]:
    """One of each kind, small enough for the interpreter, which misrounds fp8."""
    kinds = dict.fromkeys(case._replace(tokens=30) for case in all_cases() if case.job != "fp8")
    if name == "torch.compile":
        return list(kinds)[:1]
    return [
        case if name.startswith(OURS) else case._replace(tokens=3)
        for case in kinds
        if name == OURS or case.model == MAIN
    ]


def run(name: str) -> Iterator[Row]:
    if DEVICE.type != "cuda":  # flash-attn selects a CUDA device before each launch
        torch.cuda.device = contextlib.nullcontext  # type: ignore[assignment, misc]
    for case in all_cases() if DEVICE.type == "cuda" else dry_cases(name):
        if name == "torch.compile":
            torch.compiler.reset()
        yield from attempt({"contender": name, **case._asdict()}, measure, name, case)
