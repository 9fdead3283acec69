"""Helpers for positions with several axes: M-RoPE, images and video."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rope_triton._core.packing import as_ints
from rope_triton._core.validators import MAX_AXES, MAX_HEAD_DIM, check_int
from rope_triton.scaling import Scaling, geometric


def sections(counts: Sequence[int]) -> tuple[int, ...]:
    """Each axis takes a run of frequencies, as with Qwen2-VL's `mrope_section`.

    >>> sections([1, 2, 2])
    (0, 1, 1, 2, 2)
    """
    return tuple(axis for axis, count in enumerate(_counts(counts)) for _ in range(count))


def interleaved(counts: Sequence[int]) -> tuple[int, ...]:
    """The axes take turns, and the first takes over from any that has run out (Qwen3-VL).

    >>> interleaved([4, 2, 1])
    (0, 1, 2, 0, 1, 0, 0)
    """
    counts = _counts(counts)
    turns = (divmod(pair, len(counts)) for pair in range(sum(counts)))
    return tuple(axis if turn < counts[axis] else 0 for turn, axis in turns)


@dataclass(frozen=True)
class Axial(Scaling):
    """Each axis runs through the whole range of frequencies. Use with `axes=sections(counts)`.

    >>> Axial([2, 2]).frequencies(100.0, 8).tolist()
    [1.0, 0.1, 1.0, 0.1]
    """

    counts: Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "counts", _counts(self.counts))

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        if 2 * sum(self.counts) != rotary_dim:
            raise ValueError(
                f"counts must add up to rotary_dim / 2 = {rotary_dim // 2}, got {self.counts}"
            )
        return torch.cat([geometric(base, 2 * count) for count in self.counts])


def grid(*sizes: int, device: torch.device | str | None = None) -> Tensor:
    """`[axes, tokens]` coordinates of a grid's cells, with the last axis running fastest.

    >>> grid(2, 3).tolist()
    [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
    """
    if not 1 <= len(sizes) <= MAX_AXES:
        raise ValueError(f"sizes must name 1 to {MAX_AXES} axes, got {sizes}")
    for size in sizes:
        check_int("each of sizes", size, 0)
    ranges = [torch.arange(size, device=device) for size in sizes]
    return torch.stack(torch.meshgrid(ranges, indexing="ij")).flatten(1)


def _counts(counts: Sequence[int]) -> tuple[int, ...]:
    counts = as_ints(counts, "counts")
    if (
        not 1 <= len(counts) <= MAX_AXES
        or min(counts) < 0
        or not 0 < 2 * sum(counts) <= MAX_HEAD_DIM
    ):
        raise ValueError(
            f"counts must give 1 to {MAX_AXES} axes their number of frequencies, "
            f"1 to {MAX_HEAD_DIM // 2} in all, got {counts}"
        )
    return counts
