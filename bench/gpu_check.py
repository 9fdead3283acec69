"""The whole GPU check: tests, compute-sanitizer and the benchmark.

Each stage takes under 8 minutes and saves as it goes; name stages to run only those.
Without a GPU it is a dry run: the same commands in the interpreter, with no sanitizer.
"""

import argparse
import json
import os
import shutil
import sys
import time
from pathlib import Path

from bench import machine

SECONDS = 470
PYTEST = [sys.executable, "-m", "pytest", "-q"]
PARALLEL = ["-n", str(min(os.cpu_count() or 1, 12))]
KERNEL_TESTS = [
    f"tests/test_{name}.py" for name in ("rotation", "accuracy", "gradients", "cache", "gpu")
]
# The sanitizer slows everything, so it gets the cases with masks, gathers and shared memory.
SANITIZED = [
    *KERNEL_TESTS[:-1],
    "-k",
    "(odd_sizes or packed_seq or outside or same_bits or together or bad_indices"
    " or padding or fp8 or shift) and not reference",
]


def commands(output: Path) -> dict[str, list[str]]:
    def sanitized(tool: str) -> list[str]:
        prefix = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--target-processes",
            "all",
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=rope_",
        ]
        return [*(prefix if machine.gpu_name() else []), *PYTEST, *PARALLEL, *SANITIZED]

    def bench(*names: str) -> list[str]:
        options = ["--seconds", "440", "--output", str(output), "--only", *names]
        return [sys.executable, "-m", "bench", *options]

    return {
        "kernel-tests": [*PYTEST, *PARALLEL, *KERNEL_TESTS],
        "bench": bench("kernels"),
        "other-bench": bench("host", "models", "tiles", "counts", "traffic"),
        "memcheck": sanitized("memcheck"),
        "racecheck": sanitized("racecheck"),
        "other-tests": [*PYTEST, *PARALLEL, *(f"--ignore={path}" for path in KERNEL_TESTS)],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=", ".join(commands(Path())))
    parser.add_argument("--output", type=Path, default=machine.RESULTS, help="a folder")
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    stages = commands(output)
    if unknown := set(arguments.stages) - stages.keys():
        parser.error(f"stages must be among {list(stages)}, got {sorted(unknown)}")
    output.mkdir(parents=True, exist_ok=True)
    path = output / f"{machine.file_stem()}-check.json"
    outcomes = json.loads(path.read_bytes())["stages"] if path.exists() else {}

    failed = False
    for name in arguments.stages or stages:
        print(name, end=": ", flush=True)
        command, start, log = stages[name], time.monotonic(), output / f"{name}.log"
        # Without PyTorch's pool, the sanitizer sees each tensor's own bounds.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
        if shutil.which(command[0]) is None:
            problem: str | None = f"{command[0]} is not on the PATH"
        else:
            problem = machine.run_limited(command, environment, SECONDS, log)
        outcomes[name] = problem or ("passed" if machine.gpu_name() else "dry run passed")
        failed |= problem is not None
        print(f"{outcomes[name]} in {time.monotonic() - start:.0f} s; see {log}")
        path.write_text(json.dumps({**machine.describe(), "stages": outcomes}, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
