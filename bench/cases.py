"""What is measured: real models' shapes, the forms of the call, and the cases that join them."""

import itertools
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter cannot multiply in bf16, which rivals do.
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    mla_key_dim: int = 0  # MLA has no v, and turns each head's last channels

    @property
    def k_dim(self) -> int:
        return self.mla_key_dim or self.head_dim

    @property
    def starts(self) -> tuple[int, int]:
        if not self.mla_key_dim:
            return 0, 0
        return self.head_dim - self.rotary_dim, self.k_dim - self.rotary_dim


MAIN = "Llama-3-8B"
PLAIN_SHAPES = {
    MAIN: Shape(32, 8, 128, 128),
    "Qwen2.5-7B": Shape(28, 4, 128, 128),
    "Falcon-7B": Shape(71, 1, 64, 64),
    "SmolLM2-135M": Shape(9, 3, 64, 64),
    "Phi-2": Shape(32, 32, 80, 32),
    "Phi-3-mini": Shape(32, 32, 96, 96),
    "Qwen3-VL-vision": Shape(16, 16, 72, 72),
    "Gemma-4-global": Shape(8, 2, 512, 512),
}
SHAPES = PLAIN_SHAPES | {
    "Qwen3-32B": Shape(64, 8, 128, 128),
    "Gemma-3-12B": Shape(16, 8, 256, 256),
    "OLMo-2-7B": Shape(32, 32, 128, 128),
    "Wan-14B": Shape(40, 40, 128, 128),
    "MLA": Shape(16, 1, 192, 64, 64),
    "MLA-absorbed": Shape(16, 1, 576, 64, 576),
    "untuned": Shape(36, 12, 96, 96),
}


class Form(NamedTuple):
    """What a call does beside the rotation."""

    norm: Literal["rms", "layer"] | None = None  # a LayerNorm has a bias too
    weights: Literal["own", "tied", "rows"] | None = "own"
    over: Literal["head", "token"] = "head"
    after: bool = False
    turns: bool = True
    has_gain: bool = False
    has_out: bool = False
    learns_freqs: bool = False


FORMS = {
    "plain": Form(),
    "norm": Form("rms"),
    "tied norm": Form("rms", "tied"),
    "no weight": Form("rms", None),
    "row a head": Form("rms", "rows"),
    "LayerNorm": Form("layer"),
    "whole token": Form("rms", "rows", "token"),
    "norm after": Form("rms", after=True),
    "freqs=None": Form("rms", turns=False),
    "q_gain": Form(has_gain=True),
    "out=": Form("rms", has_out=True),
    "learnable": Form(learns_freqs=True),
}
# "fp8" is a paged cache and an fp8 q, with `write_q=write_k=False`.
CACHE_JOBS = ("paged", "flat", "contiguous", "fp8", "shift")


class Case(NamedTuple):
    job: str  # "forward" (in place), "train" (forward plus backward), or one of `CACHE_JOBS`
    form: str
    model: str
    memory: str  # "projection" (separate, token-major), "packed" (one qkv), "bhsd" or "ragged"
    tokens: int

    @property
    def backward_reads_inputs(self) -> bool:
        form = FORMS[self.form]
        return self.job == "train" and (form.norm is not None or form.learns_freqs)

    @property
    def least_bytes(self) -> int:
        """Of activations: what no implementation can avoid moving."""
        shape, form = SHAPES[self.model], FORMS[self.form]
        q, k = shape.q_heads * shape.head_dim, shape.k_heads * shape.k_dim
        v = 0 if shape.mla_key_dim else k
        q_changed = q if form.norm or form.has_gain else shape.q_heads * shape.rotary_dim
        k_changed = k if form.norm else shape.k_heads * shape.rotary_dim
        elements = {
            "forward": 2 * (q_changed + k_changed),
            # A packed projection's gradient takes in v's.
            "train": (4 + self.backward_reads_inputs) * (q + k) + 2 * v * (self.memory == "packed"),
            "fp8": 3 * (q + k + v) // 2,  # its writes are half as wide
            "shift": 2 * k_changed,
        }
        cached = 2 * q_changed + k_changed + 2 * (k + v)
        return elements.get(self.job, cached) * self.tokens * DTYPE.itemsize


def _cases(
    jobs: str,
    forms: Sequence[str],
    memories: str,
    tokens: Sequence[int],
    models: Sequence[str] = (MAIN,),
) -> list[Case]:
    choices = jobs.split(), forms, models, memories.split(), tokens
    return [Case(*x) for x in itertools.product(*choices)]


# In each list the most telling come first, since a run that is short of time drops the last.
HEADLINE = [
    *_cases("forward", ["plain"], "packed", (8192, 1, 64, 256, 2048)),
    *_cases("paged", ["norm"], "packed", (1, 64, 256, 8192), ["Qwen3-32B"]),
    *_cases("train", ["norm", "plain"], "projection", (8192, 2048)),
    *_cases("forward", ["plain"], "projection bhsd", (8192,)),
    *_cases("paged fp8", ["plain"], "packed", (64, 8192)),
    *_cases("forward", ["norm"], "packed", (64, 8192)),
    *_cases("fp8", ["plain"], "projection", (64, 8192), ["MLA-absorbed"]),
    *_cases("forward train", ["whole token"], "projection", (8192,), ["Wan-14B"]),
    *_cases("forward", ["plain"], "projection", (1, 256, 2048, 32_768)),
]
_NEW_FORMS = ["no weight", "row a head", "LayerNorm", "norm after", "q_gain", "freqs=None"]
OTHERS = [
    *_cases("forward train", _NEW_FORMS, "projection", (8192,)),
    *_cases("forward train", ["whole token"], "projection", (8192,), ["OLMo-2-7B"]),
    *_cases("forward train", ["plain"], "projection", (8192,), ["MLA"]),
    *_cases("forward", ["out="], "projection", (8192,)),
    *_cases("flat contiguous fp8", ["norm"], "packed", (8192, 16)),
    *_cases("paged", ["plain"], "projection", (8192, 16), ["MLA-absorbed"]),
    *_cases("shift", ["plain"], "packed", (8192, 16)),
    *_cases("train", ["plain"], "packed", (8192,)),
    *_cases("train", ["learnable"], "projection", (8192,)),
    *_cases("forward", ["plain"], "ragged", (65_536,)),
    *_cases("forward", ["plain"], "projection", (16, 131_072)),
    *_cases("forward train", ["norm"], "projection", (8192,), ["SmolLM2-135M", "Gemma-3-12B"]),
    *_cases("forward train", ["plain", "norm"], "projection", (3, 777, 9001), ["untuned"]),
    *_cases("forward", ["plain"], "projection", (8192, 1), list(PLAIN_SHAPES)[1:]),
]


def kinds(cases: Sequence[Case], tokens: int) -> list[Case]:
    """One case of each kind, at that length."""
    return list(dict.fromkeys(case._replace(tokens=tokens) for case in cases))
