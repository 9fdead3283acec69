"""Time calls on the host with pytest-benchmark: in turns, since a machine's speed drifts."""

import itertools
import math
import os
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import pytest
import pytest_benchmark

from bench.rows import WARMING
from bench.timing import Call, synchronize

TURN_SECONDS = 0.004
# Few enough that a GPU's queue takes them all, so that the host never waits.
MOST_REPEATS = 100


def best_times[Key](
    calls: Mapping[Key, Call],
    rounds: int,
    most_repeats: int = MOST_REPEATS,
    before_turn: Callable[[Key], None] = lambda _: None,
) -> dict[Key, float]:
    """Microseconds a call, from its best round. In a round, each call has a short turn."""
    if WARMING or not calls:
        return {}
    repeats: dict[Key, int] = {}
    seconds: list[float] = []
    turns = itertools.cycle(calls)

    def next_turn() -> tuple[Any, dict[str, Any]]:
        before_turn(key := next(turns))
        calls[key]()  # the others have pushed its code out of the processor's caches
        if key not in repeats:
            once = timeit.timeit(calls[key], number=1)
            repeats[key] = min(most_repeats, math.ceil(TURN_SECONDS / once))
        synchronize()
        return (calls[key], repeats[key]), {}

    class Plugin:
        @pytest.fixture
        def work(self) -> tuple[Any, ...]:
            return next_turn, rounds * len(calls), seconds

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [
        "-p",
        f"{pytest_benchmark.__name__}.plugin",
        "-p",
        "no:cacheprovider",
        "--benchmark-quiet",
    ]
    if status := pytest.main([__file__, "-q", *options], plugins=[Plugin()]):
        raise RuntimeError(f"pytest exited with {int(status)}")
    return {key: min(seconds[i :: len(calls)]) / repeats[key] * 1e6 for i, key in enumerate(calls)}


def test_in_turns(benchmark: Any, work: tuple[Any, ...]) -> None:
    """Run by `best_times`. It asserts no speed."""

    def turn(call: Call, repeats: int) -> None:
        for _ in range(repeats):
            call()

    next_turn, turns, seconds = work
    benchmark.pedantic(turn, setup=next_turn, rounds=turns)
    seconds += benchmark.stats.stats.data
