"""Host-side timings, run by pytest-benchmark. Nothing here asserts a speed.

Without a GPU the kernels are compiled for an H100 and their launches dropped, for Liger as for
this library, which leaves the Python time up to Triton's launcher.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

from bench import host_calls
from bench.cases import DEVICE
from bench.contenders import OURS
from bench.recording_driver import recording

PASSES = range(3)  # each call is timed at several moments, and its best one counts


@pytest.fixture(scope="module", autouse=True)
def driver() -> Iterator[None]:
    with contextlib.nullcontext() if DEVICE.type == "cuda" else recording("sm_90", False):
        yield


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group, (_, calls) in host_calls.GROUPS.items() for name in calls],
)
@pytest.mark.parametrize("repeat", PASSES)
def test_host(benchmark: Any, group: str, name: str, repeat: int) -> None:
    if name == "Liger":
        pytest.importorskip("liger_kernel")
    benchmark.extra_info.update(group=group, contender=name)
    benchmark.pedantic(host_calls.host_call(group, name), iterations=25, rounds=40, warmup_rounds=2)


@pytest.mark.parametrize("name", [OURS, "eager"])
@pytest.mark.parametrize("tokens", [1, 16, 256, 2048, 8192])
@pytest.mark.parametrize("repeat", PASSES)
def test_cpu(
    benchmark: Any, monkeypatch: pytest.MonkeyPatch, name: str, tokens: int, repeat: int
) -> None:
    monkeypatch.setenv("ROPE_TRITON_BACKEND", "reference")
    benchmark.extra_info.update(group="cpu", contender=name, tokens=tokens)
    rounds = max(3, min(1000, 8192 // tokens))
    benchmark.pedantic(host_calls.cpu_call(name, tokens), rounds=rounds, warmup_rounds=1)
