"""Timers for the GPU, in microseconds."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bench.cases import ON_GPU

type Call = Callable[[], Any]
RESOLUTION = 0.05  # of a difference between two graphs


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def wall_time(call: Call, seconds: float = 0.01) -> float:
    """What a caller waits for each of many calls in a row: the host or the GPU, if slower."""

    def timed(count: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, min(200, int(seconds / timed(2))))
    return statistics.median(timed(count) for _ in range(5)) * 1e6


def on_capturable_stream() -> contextlib.AbstractContextManager[Any]:
    """For making and timing the calls. Autograd returns to the stream that a leaf was first used
    on, and a capture cannot wait for the default stream.
    """
    return torch.cuda.stream(_stream()) if ON_GPU else contextlib.nullcontext()


def kernel_time(calls: Sequence[Call]) -> float:
    """GPU time of one call, with no host in the way. Each should have tensors of its own."""
    return _replay_time(_captured(calls)) / len(calls)


def added_time(with_step: Sequence[Call], without: Sequence[Call]) -> float:
    """How much more GPU time each call of the first list takes."""
    graphs = _captured(with_step), _captured(without)
    in_turns = [[_replay_time(graph) for graph in graphs] for _ in range(3)]
    difference = statistics.median(longer - shorter for longer, shorter in in_turns)
    return max(difference / len(with_step), RESOLUTION)


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _captured(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=_stream()):
        for call in calls:
            call()
    return graph


def _replay_time(graph: torch.cuda.CUDAGraph) -> float:
    """The L2 cache is flushed before each replay."""
    from triton.testing import do_bench

    return float(do_bench(graph.replay, warmup=5, rep=25, return_mode="median")) * 1e3
