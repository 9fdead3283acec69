"""How long a first call takes with empty caches: compiling and, on a GPU, tuning."""

import os
import tempfile
import time
from collections.abc import Iterator

from bench.cases import MAIN, Case
from bench.contenders import CONTENDERS, OURS
from bench.inputs import Inputs
from bench.recording_driver import real_or_recording
from bench.rows import Row, attempt
from bench.timing import synchronize

ROTATION = Case("forward", "plain", MAIN, "projection", 1)
CALLS = [
    (OURS, ROTATION._replace(model="Falcon-7B")),  # this one also pays for Triton's start
    (OURS, ROTATION),
    ("Liger", ROTATION),
    *((OURS, Case("paged", "norm", MAIN, "packed", n)) for n in (1, 32, 512, 8192)),
    (OURS, Case("train", "norm", MAIN, "projection", 8192)),
]


def measure(name: str, case: Case) -> Row:
    forward = CONTENDERS[name](x := Inputs(case, filled=False))
    assert forward is not None
    synchronize()
    start = time.perf_counter()
    x.whole_call(forward)()
    synchronize()
    return {"first_call_s": time.perf_counter() - start}


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, real_or_recording():
        os.environ.update(TRITON_CACHE_DIR=folder, ROPE_TRITON_CACHE_DIR=folder)
        for name, case in CALLS:
            yield from attempt({"contender": name, **case._asdict()}, measure, name, case)
