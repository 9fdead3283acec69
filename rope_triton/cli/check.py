"""Print versions, device and backend, and test the kernel against the reference."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import sys
from types import ModuleType

import torch

import rope_triton as rt
from rope_triton._launch import backend, tile_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(arguments: argparse.Namespace) -> int:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    print(
        f"rope_triton {rt.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    print(", ".join(f"{name} {_version(name)}" for name in ("torch", "triton", "transformers")))
    print("device:", torch.cuda.get_device_name() if device.type == "cuda" else device.type)
    print("backend:", "Triton" if backend.uses_kernel(device) else "PyTorch reference")
    print("tuned tiles:", tile_store.folder())
    for name in sorted(os.environ):
        if name.startswith("ROPE_TRITON_") or name == "TRITON_INTERPRET":
            print(f"{name}={os.environ[name]}")

    can_interpret = backend.has_triton() and importlib.util.find_spec("numpy") is not None
    untouched = "triton" not in sys.modules and backend.VARIABLE not in os.environ
    if device.type == "cpu" and can_interpret and untouched:
        os.environ.setdefault("TRITON_INTERPRET", "1")
    print("self-test of", _what_runs(device))
    results = [_known_value(device), *(_agrees(device, normed) for normed in (False, True))]
    return 0 if all(results) else 1


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _what_runs(device: torch.device) -> str:
    if not backend.uses_kernel(device):
        return "the PyTorch backend (no Triton kernel runs here):"
    from rope_triton._launch import runtime

    if runtime.INTERPRETED:
        return "the kernel in Triton's interpreter, on the CPU:"
    return f"the compiled kernel on {runtime.device_name(device)}:"


def _report(name: str, error: float, limit: float) -> bool:
    print(f"  {'ok' if error <= limit else 'FAILED':6} {name}: error {error:.1e}")
    return error <= limit


def _known_value(device: torch.device) -> bool:
    position = 2**31 - 1
    got, _ = rt.Rope(2)(torch.tensor([[[1.0, 0.0]]], device=device), layout="thd", offset=position)
    angle = torch.tensor(position, dtype=torch.float64)
    error = (got.cpu().flatten() - torch.stack((angle.cos(), angle.sin()))).abs().max()
    return _report(f"cos and sin at position {position}", error.item(), 1e-6)


def _agrees(device: torch.device, normed: bool) -> bool:
    torch.manual_seed(0)
    q, k = (torch.randn(2, 9, heads, 64, device=device, requires_grad=True) for heads in (6, 2))
    freqs, weight = rt.Rope(64).to(device).frequencies(), torch.randn(64, device=device)
    norm = rt.QKNorm(weight.requires_grad_(), weight) if normed else None

    def both_passes(module: ModuleType) -> list[torch.Tensor]:
        outputs = module.apply_rope(q, k, freqs, layout="bshd", offset=100_000, norm=norm)
        return [*outputs, *torch.autograd.grad(outputs, (q, k, weight)[: 2 + normed], (q, k))]

    pairs = zip(both_passes(rt), both_passes(rt.reference), strict=True)
    error = torch.stack([(got - want).abs().max() / want.abs().max() for got, want in pairs]).max()
    name = f"forward and backward{' with QK-norm' * normed}, against the reference"
    return _report(name, error.item(), 1e-5)
