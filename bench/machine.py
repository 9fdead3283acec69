"""What a run ran on, and how to run a part of it in a process of its own."""

import contextlib
import importlib.metadata
import os
import platform
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "liger-kernel",
    "flash-attn",
    "flashinfer-python",
    "vllm",
)


def gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def file_stem() -> str:
    return re.sub(r"[^a-z0-9]+", "-", (gpu_name() or "no gpu").lower())


def describe() -> dict[str, Any]:
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{models[0] if models else platform.machine()}, {os.cpu_count()} cores"
    return {"gpu": gpu_name(), "cpu": cpu, "versions": versions}


def run_limited(
    command: Sequence[str], environment: Mapping[str, str], seconds: float, log: Path
) -> str | None:
    """Run a command with its output in `log`. Returns what went wrong, if anything did."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, **environment},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(max(seconds, 1))
        except subprocess.TimeoutExpired:
            return f"stopped after its {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # compile workers too
            process.wait()
    return f"exited with {status}" if status else None
