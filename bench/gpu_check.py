"""The whole GPU check: tests, the benchmark and compute-sanitizer.

Each part has a deadline and saves as it goes; name parts to run only those. The first is the one
to run if there is time for no more. Without a GPU it is a dry run, with no sanitizer.
"""

import argparse
import importlib.util
import sys
import time
from pathlib import Path

from bench import STARTED, machine, runner, stages
from bench.cases import ON_GPU
from bench.stages import Job

FIRST_SECONDS, SECONDS = 520, 470
FIRST_STAGES = ["headline", "tiles", "lengths", "first-call", "host", "layers"]
KERNEL_TESTS = [
    f"tests/test_{name}.py"
    for name in (
        "gpu",
        "rotation",
        "accuracy",
        "gradients",
        "cache",
        "combinations",
        "silent_faults",
    )
]
# The sanitizer slows everything, so it gets the cases with masks, gathers and shared memory.
SANITIZED = [
    *KERNEL_TESTS[1:5],
    "-k",
    "(odd_sizes or packed_seq or outside or same_bits or together or bad_indices"
    " or padding or fp8 or shift) and not reference",
]


def _tests(stage: str, *arguments: str) -> Job:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(machine.CORES, 16)), "--dist", "worksteal"]
    return Job(stage, stage, command, stages.ONE_CORE, 180)


def _sanitized(tool: str) -> Job:
    job = _tests(tool, *SANITIZED)
    options = f"--tool {tool} --target-processes all --error-exitcode 1 --kernel-name kns=rope_"
    prefix = ["compute-sanitizer", *options.split()] if ON_GPU else []
    # Without PyTorch's pool, the sanitizer sees each tensor's own bounds.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
    return job._replace(
        command=[*prefix, *job.command], environment={**job.environment, **unpooled}
    )


def parts() -> dict[str, list[Job]]:
    others = [name for name in stages.STAGES if name not in (*FIRST_STAGES, "kernels")]
    return {
        "first": [_tests("kernel-tests", *KERNEL_TESTS), *stages.jobs(FIRST_STAGES)],
        "bench": list(stages.jobs(["kernels"])),
        "other-bench": list(stages.jobs(others)),
        "memcheck": [_sanitized("memcheck")],
        "racecheck": [_sanitized("racecheck")],
        "other-tests": [_tests("other-tests", *(f"--ignore={path}" for path in KERNEL_TESTS))],
    }


def main() -> int:
    known, parser = parts(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(known))
    parser.add_argument("--output", type=Path, default=machine.RESULTS, help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - known.keys():
        parser.error(f"parts must be among {list(known)}, got {sorted(unknown)}")
    start, went_well = STARTED, True
    for name in arguments.parts or known:
        deadline = start + (FIRST_SECONDS if name == "first" else SECONDS)
        went_well &= runner.run_and_save(known[name], deadline, arguments.output)
        start = time.monotonic()
    return int(not went_well)


if __name__ == "__main__":
    sys.exit(main())
