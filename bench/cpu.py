"""The PyTorch backend on a CPU, beside transformers building its tables and applying them."""

import os
from collections.abc import Iterator

import torch

from bench import host_calls
from bench.cases import Case
from bench.in_turns import best_times
from bench.inputs import Inputs
from bench.rows import Row

TOKENS = (1, 19, 257, 2053)
ROUNDS = 15


def run() -> Iterator[Row]:
    os.environ["ROPE_TRITON_BACKEND"] = "reference"
    for job in ("forward", "train"):
        for tokens in TOKENS:
            yield measure(Case(job, "plain", "Qwen2.5-7B", "projection", tokens))


def measure(case: Case) -> Row:
    x = Inputs(case, torch.device("cpu"))
    (model, source), positions = host_calls.llama(x), x.positions[None]
    calls = {
        "us": host_calls.direct(host_calls.module, x),
        "transformers_us": lambda: source.apply_rotary_pos_emb(
            x.q, x.k, *model.rotary_emb(x.q, positions)
        ),
    }
    times = best_times({name: x.whole_call(call) for name, call in calls.items()}, ROUNDS)
    ratio = times["us"] / times["transformers_us"]
    return {"job": case.job, "tokens": case.tokens, **times, "ratio": ratio}
