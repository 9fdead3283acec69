"""What a run ran on."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "bench" / "results"
CORES = len(os.sched_getaffinity(0))
PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "liger-kernel",
    "flash-attn",
    "flashinfer-python",
    "sglang",
    "vllm",
    "diffusers",
    "apache-tvm-ffi",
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
    cpu = f"{models[0] if models else platform.machine()}, {CORES} cores"
    return {"gpu": gpu_name(), "cpu": cpu, "versions": versions}
