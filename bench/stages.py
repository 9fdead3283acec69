"""Each stage as jobs, which are processes."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bench.cases import ON_GPU
from bench.contenders import OURS, PACKAGES, is_available
from bench.machine import CORES

INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
COMPILED_ON_CPU = INTERPRETED | {
    "TRITON_INTERPRET": "0",
    "ROPE_TRITON_BACKEND": "triton",
    # Keep freed memory, as PyTorch does on a GPU.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}
ONE_CORE = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class Job(NamedTuple):
    stage: str
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    seconds: float  # about how long it takes, which sets its part of the time
    runs_alone: bool = True
    is_warming: bool = False  # it only fills the compile caches
    is_rival: bool = False


class Work(NamedTuple):
    stage: str
    arguments: str  # a module of `bench`, and the arguments of its `run`
    environment: Mapping[str, str]
    # Seconds of one core that can be divided. Before timed work, they go to compiling.
    parallel: float
    timed: float = 0
    is_rival: bool = False


def _kernels(stage: str, size: int) -> Iterator[Work]:
    on_gpu = {OURS: (100, 50), "torch": (160, 50), "liger_kernel": (30, 20)}
    for package in filter(is_available, PACKAGES):
        parallel, timed = on_gpu.get(package, (15, 15))
        how = ({}, parallel * size, timed * size) if ON_GPU else (INTERPRETED, 8, 0)
        yield Work(stage, f"kernels {stage} {package}", *how, is_rival=package != OURS)


def _work() -> list[Work]:
    compiled = {} if ON_GPU else COMPILED_ON_CPU
    return [
        *_kernels("headline", 1),
        Work("tiles", "tiles", *(({}, 60, 35) if ON_GPU else (INTERPRETED, 5, 0))),
        Work("lengths", "lengths", compiled, 10 * ON_GPU, 15),
        Work("first-call", "first_call", compiled, 0, 20),
        Work("host", "host eager", compiled, 55, 20),
        Work("layers", "layers", compiled, 40 * ON_GPU, 20),
        *_kernels("kernels", 2),
        Work("host-compiled", "host compiled", compiled, 25, 12),
        Work("models", "models", *(({}, 40, 60) if ON_GPU else (INTERPRETED, 30, 0))),
        Work("cpu", "cpu", {"TRITON_INTERPRET": "0"}, 0, 20),
        Work("counts", "counts", COMPILED_ON_CPU, 130),
        Work("traffic", "traffic", INTERPRETED, 120),
        Work("layer-counts", "layers", INTERPRETED, 120),
    ]


WORK = _work()
STAGES = list(dict.fromkeys(work.stage for work in WORK))


def jobs(stages: Sequence[str]) -> Iterator[Job]:
    for work in (work for work in WORK if work.stage in stages):
        command = [sys.executable, "-m", "bench.stage", *work.arguments.split()]
        name = " ".join([work.stage, *work.arguments.split()[2:]])
        environment = ONE_CORE | dict(work.environment)
        whole = Job(work.stage, name, command, environment, work.timed, is_rival=work.is_rival)
        # Each process spends seconds on its imports, so few cores get few of them.
        parts = min(CORES, math.ceil(work.parallel * CORES / 240))
        for i in range(parts):
            warms = work.timed > 0
            yield whole._replace(
                name=f"{name}, {'compiling ' * warms}part {i + 1} of {parts}",
                environment=environment
                | {"BENCH_PART": f"{i}/{parts}", "BENCH_WARMING": str(int(warms))},
                seconds=work.parallel / parts + 5,
                runs_alone=False,
                is_warming=warms,
            )
        if work.timed:
            yield whole
