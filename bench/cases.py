"""What is measured: real models' shapes, and the tensors for each case."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import rope_triton as rt

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter cannot multiply in bf16, which rivals do.
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16
BLOCK_SIZE = 16
CACHE_JOBS = ("serve", "fp8", "shift")  # "fp8" is "serve" with an fp8 cache


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int


MAIN = "Llama-3-8B"
SHAPES = {
    MAIN: Shape(32, 8, 128, 128),
    "Qwen2.5-7B": Shape(28, 4, 128, 128),
    "Falcon-7B": Shape(71, 1, 64, 64),
    "SmolLM2-135M": Shape(9, 3, 64, 64),
    "Phi-2": Shape(32, 32, 80, 32),
    "Phi-3-mini": Shape(32, 32, 96, 96),
    "Qwen3-VL-vision": Shape(16, 16, 72, 72),
    "Gemma-4-global": Shape(8, 2, 512, 512),
}


class Case(NamedTuple):
    """`job` is "forward", in `CACHE_JOBS`, or, with backward, "train", "norm", "learnable".

    `memory` is "projection" (separate, token-major), "packed" (one qkv), "bhsd" or "ragged".
    """

    job: str
    model: str
    memory: str
    tokens: int

    @property
    def has_backward(self) -> bool:
        return self.job not in ("forward", *CACHE_JOBS)

    @property
    def has_norm(self) -> bool:
        return self.job in ("norm", "serve", "fp8")

    @property
    def least_bytes(self) -> int:
        """Of activations: what no implementation can avoid moving."""
        q_heads, k_heads, head_dim, rotary_dim = SHAPES[self.model]
        both, k_alone = (q_heads + k_heads) * head_dim, k_heads * head_dim
        elements = {
            "forward": 2 * (q_heads + k_heads) * rotary_dim,
            "serve": 2 * both + 3 * k_alone,  # also read v, and write k and v to the cache
            "fp8": 2 * both + 2 * k_alone,  # those writes are half as wide
            "shift": 2 * k_heads * rotary_dim,
            "train": 4 * both + 2 * k_alone * (self.memory == "packed"),  # dv moves into dqkv
            "norm": 5 * both,
            "learnable": 5 * both,
        }
        return elements[self.job] * self.tokens * DTYPE.itemsize


def all_cases() -> list[Case]:
    """The most telling first, since a run that is short of time drops the last."""

    def cases(
        jobs: str, memories: str, tokens: Sequence[int], models: Sequence[str] = (MAIN,)
    ) -> list[Case]:
        return [Case(*x) for x in itertools.product(jobs.split(), models, memories.split(), tokens)]

    return [
        *cases("forward", "projection", (8192, 1, 256, 2048)),
        *cases("serve", "packed", (1, 16, 256, 8192)),
        *cases("forward", "packed bhsd", (8192, 1, 2048)),
        *cases("train norm", "projection", (8192, 2048, 256)),
        *cases("forward", "projection", (16, 32_768, 131_072)),
        *cases("forward", "ragged", (65_536,)),
        *cases("train", "packed", (8192,)),
        *cases("learnable", "projection", (8192,)),
        *cases("fp8 shift", "packed", (8192, 16)),
        *cases("forward", "projection", (8192, 1), [name for name in SHAPES if name != MAIN]),
    ]


class Inputs:
    """The same values each time. q, k and v are `[1, H, T, D]` views of the case's memory."""

    def __init__(self, case: Case, device: torch.device = DEVICE) -> None:
        self.case, self.shape = case, SHAPES[case.model]
        q_heads, k_heads, head_dim, rotary_dim = self.shape
        generator, tokens = torch.Generator(device).manual_seed(0), case.tokens

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=DTYPE, device=device, generator=generator)

        def heads(count: int) -> Tensor:
            if case.memory == "bhsd":
                return noise(1, count, tokens, head_dim)
            return noise(1, tokens, count, head_dim).transpose(1, 2)

        counts = [q_heads, k_heads, k_heads]
        self.packed = heads(sum(counts)) if case.memory == "packed" else None
        self.q: Tensor
        self.k: Tensor
        self.v: Tensor
        self.q, self.k, self.v = (
            map(heads, counts) if self.packed is None else self.packed.split(counts, 1)
        )
        self.rope = rt.Rope(head_dim, rotary_dim=rotary_dim).to(device)
        self.freqs = self.rope.frequencies().clone()
        self.q_weight, self.k_weight = (1 + noise(head_dim) / 16 for _ in "qk")
        self.positions, self.cu_seqlens, self.longest = (
            torch.arange(tokens, device=device),
            None,
            tokens,
        )
        if case.memory == "ragged":
            cuts = torch.randint(tokens, (tokens // 27,), device=device, generator=generator)
            bounds = torch.cat(
                (cuts.new_tensor([0]), cuts.sort().values, cuts.new_tensor([tokens]))
            )
            self.positions -= bounds[:-1].repeat_interleave(bounds.diff())
            self.cu_seqlens, self.longest = bounds.int(), int(bounds.diff().max())
        if case.job in CACHE_JOBS:
            blocks = tokens // BLOCK_SIZE + 1
            stored = torch.float8_e5m2 if case.job == "fp8" else DTYPE
            self.cache_scale = self.freqs.new_full((1,), 0.5) if case.job == "fp8" else None
            self.k_cache, self.v_cache = (
                noise(blocks, BLOCK_SIZE, k_heads, head_dim).to(stored) for _ in "kv"
            )
            self.slots = torch.randperm(blocks * BLOCK_SIZE, device=device, generator=generator)[
                :tokens
            ]
        if case.has_backward:
            self.leaves = [self.q, self.k] if self.packed is None else [self.packed]
            self.leaves += [self.q_weight, self.k_weight] if case.has_norm else []
            self.leaves += [self.freqs] if case.job == "learnable" else []
            for leaf in self.leaves:
                leaf.requires_grad_()
            self.grads = [heads(count) for count in counts[: 2 if self.packed is None else 3]]

    def tables(
        self, positions: Tensor | None = None, dtype: torch.dtype = DTYPE
    ) -> tuple[Tensor, Tensor]:
        """`[T, R/2]`, by default a row for each position."""
        if positions is None:
            positions = torch.arange(self.case.tokens, device=self.freqs.device)
        angles = positions[:, None].double() * self.freqs.double()
        return angles.cos().to(dtype), angles.sin().to(dtype)

    def token_tables(self) -> tuple[Tensor, Tensor]:
        """`[1, T, R]`, as transformers makes them once for all layers."""
        cos, sin = self.tables(self.positions)
        return cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)

    def split(self) -> Sequence[Tensor]:
        """q, k and v; taken from the packed leaf again where autograd must see that."""
        if self.packed is not None and self.packed.requires_grad:
            return self.packed.split([self.shape.q_heads, *[self.shape.k_heads] * 2], 1)  # type: ignore[no-any-return]
        return self.q, self.k, self.v


def token_major(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def head_major(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


# A forward pass that returns q and k as `[1, H, T, D]`, and v too from a packed leaf.
Forward: TypeAlias = Callable[[], Sequence[Tensor | None]]
