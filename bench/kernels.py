"""Check each contender's results, then time it. Without a GPU, only check, on a few tokens."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import rope_triton as rt
from bench import timing
from bench.cases import CACHE_JOBS, HEADLINE, ON_GPU, OTHERS, Case, kinds
from bench.contenders import CONTENDERS, OURS, PACKAGES, ours
from bench.inputs import Forward, Inputs, token_major
from bench.rows import WARMING, Row, attempt

# Rivals round their tables and each product to bf16; a wrong rotation is off by about 1.
MOST_ERROR = 0.02
MOST_FP8_ERROR = 0.06  # there, such a rounding moves some entries by a whole step
GRAPH_BYTES, MOST_GRAPH_CALLS = 2**30, 32
HIDDEN_SIZE, LAYERS, MOST_DECODED_TOKENS = 4096, 8, 256
DRY_TOKENS = 3
# On a CPU these take seconds for each case.
MOST_DRY_CASES = {OURS: 3, f"{OURS} (pdl)": 1, "torch.compile": 1}


def _results(forward: Forward, x: Inputs) -> list[Tensor]:
    found = list(x.whole_call(forward)())
    return [found[0], *x.pools] if x.case.job in CACHE_JOBS else found


def _checked_error(forward: Forward, x: Inputs) -> float:
    fresh = Inputs(x.case)
    pairs = zip(_results(forward, x), _results(ours(fresh, rt.reference), fresh), strict=True)
    errors = [torch.dist(got.float(), want.float()) / want.float().norm() for got, want in pairs]
    error = torch.stack(errors).max().item()
    if not error <= (MOST_FP8_ERROR if x.case.job == "fp8" else MOST_ERROR):
        raise ArithmeticError(f"wrong result: relative error {error:.2g}")
    return error


def _between_matmuls(forward: Forward, x: Inputs) -> float:
    """What the step adds between the qkv projection and a matmul that reads q."""
    qkv, q = token_major(x.packed).flatten(1), token_major(x.q).flatten(1)
    hidden = qkv.new_empty(len(qkv), HIDDEN_SIZE).normal_()
    first, second = (qkv.new_empty(y.shape[1], HIDDEN_SIZE).normal_(0, 1 / 64) for y in (qkv, q))

    def layers(step: Forward) -> list[timing.Call]:
        def layer() -> Tensor:
            torch.mm(hidden, first.T, out=qkv)
            return token_major(step()[0]).flatten(1) @ second

        return [layer] * LAYERS

    return timing.added_time(layers(forward), layers(lambda: (x.q,)))


def _times(call: timing.Call, name: str, case: Case) -> Row:
    def on_fresh_tensors() -> timing.Call:
        return _whole_call(name, Inputs(case))

    row = {"wall_us": timing.wall_time(call)}
    count = max(1, min(MOST_GRAPH_CALLS, GRAPH_BYTES // case.least_bytes))
    row["kernel_us"] = timing.kernel_time([on_fresh_tensors() for _ in range(count)])
    is_decode = case.job in ("forward", "paged") and case.tokens <= MOST_DECODED_TOKENS
    if is_decode and case.memory == "packed" and name != "copy":
        x = Inputs(case)
        row["added_us"] = _between_matmuls(_whole_call(name, x), x)
    return row


def _whole_call(name: str, x: Inputs) -> timing.Call:
    forward = CONTENDERS[name](x)
    assert forward is not None
    return forward if name == "copy" else x.whole_call(forward)


def measure(name: str, case: Case) -> Row | None:
    with timing.on_capturable_stream():
        if (forward := CONTENDERS[name](x := Inputs(case))) is None:
            return None
        row = {} if name == "copy" else {"error": _checked_error(forward, x)}
        (call := _whole_call(name, x))()
        return row | (_times(call, name, case) if ON_GPU and not WARMING else {})


def run(stage: str, package: str) -> Iterator[Row]:
    cases = HEADLINE if stage == "headline" else OTHERS
    if not ON_GPU:
        cases = kinds(cases, DRY_TOKENS)
        # flash-attn selects a CUDA device before each launch.
        torch.cuda.device = contextlib.nullcontext  # type: ignore[assignment, misc]
    for (i, case), name in itertools.product(enumerate(cases), PACKAGES[package]):
        if ON_GPU or i < MOST_DRY_CASES.get(name, len(cases)):
            if name == "torch.compile":
                torch.compiler.reset()
            yield from attempt({"contender": name, **case._asdict()}, measure, name, case)
