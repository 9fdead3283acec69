"""A Triton driver that compiles for a named GPU and records launches in place of running them."""

import collections
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from rope_triton._launch import plans, runtime, tuner

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Launch(NamedTuple):
    grid: tuple[int, ...]
    stream: int
    function: object
    args: tuple[Any, ...]


class RecordingDriver:
    def __init__(self, target: GPUTarget, keep_launches: bool) -> None:
        self.target, self.keep_launches = target, keep_launches
        self.stream = self.timed = 0
        self.launches: list[Launch] = []
        self.times: Iterator[float] = iter(())  # what the benchmarker reports; then it reports ties
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (0, object(), 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 64 * 1024},
        )

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return self.stream

    def get_benchmarker(self) -> Callable[..., list[float]]:
        def benchmark(call: Callable[[], None], quantiles: list[float], **_: Any) -> list[float]:
            call()
            self.timed += 1
            return [next(self.times, 1.0)] * len(quantiles)

        return benchmark

    def launcher_cls(self, source: Any, _metadata: Any) -> Callable[..., None]:
        def launch(*args: Any) -> None:
            assert len(args) == 9 + len(source.signature)
            self.launches.append(Launch(args[:3], args[3], args[4], args[9:]))

        return launch if self.keep_launches else lambda *_: None

    @property
    def kernels(self) -> list[Any]:
        """This library's, in the order that they were compiled."""
        return [kernel for key, kernel in runtime.compiled_kernels.items() if key[0] is self]


def forget_everything() -> None:
    """As a new process would have."""
    plans.known.clear()
    tuner.chosen.clear()


@contextlib.contextmanager
def recording(target: str, keep_launches: bool = True) -> Iterator[RecordingDriver]:
    previous, recorder = driver._active, RecordingDriver(TARGETS[target], keep_launches)
    driver.set_active(recorder)
    forget_everything()
    try:
        yield recorder
    finally:
        for kernel in recorder.kernels:
            kernel.module = None  # or a real driver would be asked to unload it
        driver.set_active(previous)
        forget_everything()


def real_or_recording() -> contextlib.AbstractContextManager[Any]:
    """For timing the host. Without a GPU, the launches stop short of Triton's C launcher."""
    return contextlib.nullcontext() if torch.cuda.is_available() else recording("sm_90", False)


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, binary.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)


def stack_bytes(kernel: Any) -> int:
    """Spills and stack together, from the binary."""
    if "amdgcn" in kernel.asm:
        return int(re.findall(r"private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[0])
    return int(re.findall(r"STACK:(\d+)", _dump(kernel, "-res-usage"))[0])


def opcodes(kernel: Any) -> collections.Counter[str]:
    """The machine instructions of an NVIDIA binary, less the padding at its end."""
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", _dump(kernel, "-sass"))
    return collections.Counter(name for name in found if name != "NOP")
