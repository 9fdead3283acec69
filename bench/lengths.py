"""The host's time for a call whose token count changes at every step, as a server's does."""

import itertools
import os
import random
from collections.abc import Iterable, Iterator

from bench.cases import Case
from bench.contenders import CONTENDERS, OURS
from bench.in_turns import best_times
from bench.inputs import Inputs
from bench.recording_driver import real_or_recording
from bench.rows import Row, attempt
from bench.timing import Call

ROUNDS, REPEATS, SEEN = 15, 30, 64
FIRST_LENGTH = 400  # all lengths fall into one of the tuner's buckets
JOBS = {
    OURS: ("forward", "flat", "train"),
    "Liger": ("forward", "train"),
    "SGLang": ("forward", "flat"),
    "FlashInfer": ("forward",),
}


def measure(name: str, job: str) -> Row | None:
    def call_of(tokens: int) -> Call | None:
        x = Inputs(Case(job, "plain", "SmolLM2-135M", "projection", tokens), filled=False)
        return (forward := CONTENDERS[name](x)) and x.whole_call(forward)

    def stepping(calls: Iterable[Call | None]) -> Call:
        remaining = iter(calls)
        return lambda: next(remaining)()  # type: ignore[misc]

    lengths = list(range(FIRST_LENGTH, FIRST_LENGTH + SEEN + ROUNDS * (REPEATS + 2)))
    random.Random(0).shuffle(lengths)
    if call_of(FIRST_LENGTH) is None:
        return None
    seen, new = ([call_of(n) for n in part] for part in (lengths[:SEEN], lengths[SEEN:]))
    for call in seen:
        call()  # type: ignore[misc]
    steps = {
        "repeated_us": stepping(itertools.repeat(seen[0])),
        "seen_us": stepping(itertools.cycle(seen)),
        "new_us": stepping(new),
    }
    return best_times(steps, ROUNDS, REPEATS)


def run() -> Iterator[Row]:
    os.environ["ROPE_TRITON_AUTOTUNE"] = "0"
    with real_or_recording():
        for name, jobs in JOBS.items():
            for job in jobs:
                yield from attempt({"contender": name, "job": job}, measure, name, job)
