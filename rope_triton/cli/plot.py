"""Plot a rotation's wavelengths and long-range decay, beside the same base unscaled."""

import argparse
import importlib.util
import math

import torch
from torch import Tensor

from rope_triton import scaling
from rope_triton.cli import source
from rope_triton.module import Rope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source.add_config_arguments(parser, required=False)
    parser.add_argument("--length", type=int, default=131_072, help="the longest distance shown")
    parser.add_argument("--output", "-o", default="rope.png", help=".png, .svg or .pdf")


def run(arguments: argparse.Namespace) -> int:
    scaling.check_length("--length", arguments.length, 2)
    rope = source.rope_from(arguments)
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plotting needs matplotlib: pip install matplotlib")
    from matplotlib.figure import Figure

    curves = {"unscaled": Rope(rope.rotary_dim, base=rope.base).frequencies()}
    if rope.scaling is not None:
        curves[type(rope.scaling).__name__] = rope.frequencies(arguments.length)
    figure = Figure(figsize=(11, 4), layout="constrained")
    waves, decay = figure.subplots(1, 2)
    distances = torch.logspace(0, math.log10(arguments.length), 400, dtype=torch.float64)
    for label, freqs in curves.items():
        waves.semilogy(math.tau / freqs, ".-", label=label)
        decay.semilogx(distances, self_similarity(freqs, distances), label=label)
    waves.axhline(arguments.length, color="grey", linestyle=":", label=f"{arguments.length} tokens")
    waves.set(title="Wavelengths", xlabel="pair", ylabel="tokens a turn")
    waves.legend()
    decay.axhline(0, color="grey", linewidth=0.5)
    decay.set(
        title="Long-range decay", xlabel="distance in tokens", ylabel="score of a matching key"
    )
    name = "" if arguments.config is None else f"{arguments.config}: "
    figure.suptitle(f"{name}base {rope.base:g}, {rope.rotary_dim} channels", parse_math=False)
    figure.savefig(arguments.output)
    print("wrote", arguments.output)
    return 0


def self_similarity(freqs: Tensor, distances: Tensor) -> Tensor:
    """The expected cosine between a random vector and itself, that far away."""
    return torch.outer(distances, freqs.double()).cos().mean(1)
