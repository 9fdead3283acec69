"""Frequency schemes that extend a model's context.

A scaling is data: frequencies and a scale. To write your own, subclass `Scaling`.
`original_length` is the length that the model was trained on before scaling.
"""

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rope_triton._core.validators import check_int, check_number, describe

MAX_FACTOR = 1e30  # keeps every frequency finite in fp32
MAX_LENGTH = 2**63 - 1
_POSITION_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


def geometric(base: float, rotary_dim: int) -> Tensor:
    """Plain RoPE's frequencies, `base ** (-2i / rotary_dim)`, in fp64 on the CPU."""
    steps = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device="cpu")
    return torch.pow(base, -steps / rotary_dim)


class Scaling(abc.ABC):
    @abc.abstractmethod
    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        """`[R/2]` or `[G, R/2]` radians a position. `seq_len=None` asks for the short ones."""

    @property
    def scale(self) -> float:
        """Multiplies the rotated channels of q and of k."""
        return 1.0

    @property
    def stable_length(self) -> int | None:
        """The frequencies change for sequences longer than this; None if they never do."""
        return None

    def equivalent_length(self, seq_len: int) -> int:
        """One length for all those past `stable_length` that share `seq_len`'s frequencies."""
        return seq_len


@dataclass(frozen=True)
class Linear(Scaling):
    """Position interpolation: every frequency is divided by `factor`."""

    factor: float

    def __post_init__(self) -> None:
        check_positive(factor=self.factor)

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        return geometric(base, rotary_dim) / self.factor


@dataclass(frozen=True)
class NTK(Scaling):
    """A larger base, which divides the slowest frequency by `factor` and keeps the fastest."""

    factor: float

    def __post_init__(self) -> None:
        check_positive(factor=self.factor)

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        return _stretched(base, rotary_dim, self.factor)


@dataclass(frozen=True)
class DynamicNTK(Scaling):
    """NTK by an amount that grows with the sequence, once it passes `original_length`."""

    factor: float
    original_length: int

    def __post_init__(self) -> None:
        check_positive(factor=self.factor)
        check_length("original_length", self.original_length)

    @property
    def stable_length(self) -> int:
        return self.original_length

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        excess = 0 if seq_len is None else max(seq_len - self.original_length, 0)
        return _stretched(base, rotary_dim, 1 + self.factor * excess / self.original_length)


@dataclass(frozen=True)
class YaRN(Scaling):
    """Keeps the fast frequencies, divides the slow ones by `factor`, and ramps between.

    Fast pairs make at least `beta_fast` turns over `original_length`, slow ones at most
    `beta_slow`. `truncate` widens the ramp to whole pairs.
    """

    factor: float
    original_length: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        check_positive(factor=self.factor, beta_fast=self.beta_fast, beta_slow=self.beta_slow)
        check_length("original_length", self.original_length)
        if self.beta_fast < self.beta_slow:
            raise ValueError(
                f"beta_fast must be at least beta_slow={self.beta_slow}, got {self.beta_fast}"
            )
        if not isinstance(self.truncate, bool):
            raise TypeError(f"truncate must be True or False, got {describe(self.truncate)}")
        # transformers reads an mscale of 0 as absent.
        given = {"mscale": self.mscale, "mscale_all_dim": self.mscale_all_dim}
        check_positive(**{name: value for name, value in given.items() if value})
        if self.attention_factor is not None:
            check_positive(attention_factor=self.attention_factor)

    def _magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    @property
    def scale(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._magnitude(self.mscale) / self._magnitude(self.mscale_all_dim)
        return self._magnitude(1)

    @property
    def softmax_factor(self) -> float:
        """What MLA models multiply their softmax scale by. The rotation does not apply it."""
        return self._magnitude(self.mscale_all_dim or 0) ** 2

    def ramp(self, base: float, rotary_dim: int) -> tuple[float, float]:
        """The pairs at which the ramp starts and ends."""
        low, high = (
            rotary_dim * math.log(self.original_length / (math.tau * turns)) / (2 * math.log(base))
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, rotary_dim - 1)

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        low, high = self.ramp(base, rotary_dim)
        pair = torch.arange(rotary_dim // 2, dtype=torch.float64, device="cpu")
        return _blend(geometric(base, rotary_dim), self.factor, (pair - low) / (high - low or 1e-3))


@dataclass(frozen=True)
class Llama3(Scaling):
    """Like YaRN, with the ramp running from `high_freq_factor` turns to `low_freq_factor`."""

    factor: float
    original_length: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        low, high = self.low_freq_factor, self.high_freq_factor
        check_positive(factor=self.factor, low_freq_factor=low, high_freq_factor=high)
        check_length("original_length", self.original_length)
        if high < low:
            raise ValueError(f"high_freq_factor must be at least low_freq_factor={low}, got {high}")

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        plain = geometric(base, rotary_dim)
        shortfall = self.high_freq_factor - plain * self.original_length / math.tau
        width = self.high_freq_factor - self.low_freq_factor
        return _blend(plain, self.factor, shortfall / width if width else shortfall.sign())


@dataclass(frozen=True)
class LongRoPE(Scaling):
    """A divisor for each frequency: one set up to `original_length`, and another past it.

    `factor`, the longest length over `original_length`, sets the scale.
    """

    short_factor: Sequence[float]
    long_factor: Sequence[float]
    original_length: int
    factor: float = 1.0
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        for name in ("short_factor", "long_factor"):
            divisors = getattr(self, name)
            if not isinstance(divisors, (list, tuple)):
                raise TypeError(f"{name} must be a list of numbers, got {describe(divisors)}")
            check_positive(**{f"{name}[{i}]": value for i, value in enumerate(divisors)})
            object.__setattr__(self, name, tuple(divisors))
        if not 0 < len(self.short_factor) == len(self.long_factor):
            raise ValueError(
                "short_factor and long_factor must each have one entry a frequency, "
                f"got {len(self.short_factor)} and {len(self.long_factor)}"
            )
        check_length("original_length", self.original_length, 2)
        check_positive(factor=self.factor)
        if self.attention_factor is not None:
            check_positive(attention_factor=self.attention_factor)

    @property
    def scale(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        return math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.original_length))

    @property
    def stable_length(self) -> int:
        return self.original_length

    def equivalent_length(self, seq_len: int) -> int:
        return self.original_length + 1

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        is_long = seq_len is not None and seq_len > self.original_length
        divisors = self.long_factor if is_long else self.short_factor
        if 2 * len(divisors) != rotary_dim:
            raise ValueError(
                f"short_factor and long_factor must have rotary_dim / 2 = {rotary_dim // 2} "
                f"entries, got {len(divisors)}"
            )
        return geometric(base, rotary_dim) / torch.tensor(
            divisors, dtype=torch.float64, device="cpu"
        )


@dataclass(frozen=True)
class Proportional(Scaling):
    """Only the fastest `fraction` of the pairs turn (Gemma 4). Pairs still span the whole head."""

    fraction: float
    factor: float = 1.0

    def __post_init__(self) -> None:
        check_positive(fraction=self.fraction, factor=self.factor)
        if self.fraction > 1:
            raise ValueError(f"fraction must be at most 1, got {self.fraction}")

    def frequencies(self, base: float, rotary_dim: int, seq_len: int | None = None) -> Tensor:
        freqs = geometric(base, rotary_dim) / self.factor
        freqs[int(self.fraction * rotary_dim // 2) :] = 0
        return freqs


@dataclass(frozen=True)
class Temperature:
    """Sharpens attention far into a sequence, by a gain on q. It is no part of the rotation.

    The gain at position p is `1 + beta * log(1 + (p + offset) // length)`. With
    `unrotated_only`, as in Llama 4, it belongs to the layers that have no RoPE.
    """

    beta: float
    length: int
    offset: int = 0
    unrotated_only: bool = False

    def __post_init__(self) -> None:
        check_positive(beta=self.beta)
        check_length("length", self.length)
        check_length("offset", self.offset, 0)
        if not isinstance(self.unrotated_only, bool):
            raise TypeError(
                f"unrotated_only must be True or False, got {describe(self.unrotated_only)}"
            )

    def gain(self, positions: Tensor) -> Tensor:
        """fp32, shaped as `positions`. Negative positions, which mark padding, get 1."""
        if not isinstance(positions, Tensor) or positions.dtype not in _POSITION_DTYPES:
            raise TypeError(
                f"positions must be an int32, int64, fp32 or fp64 tensor, got {describe(positions)}"
            )
        # Integers keep each step at its exact position, which fp32 loses past 2^24.
        steps = (positions.floor().long() + self.offset) // self.length
        return 1 + self.beta * steps.clamp(min=0).float().log1p()


def _stretched(base: float, rotary_dim: int, factor: float) -> Tensor:
    """The same as a base of `base * factor ** (R / (R - 2))`."""
    exponents = torch.linspace(0, -1, rotary_dim // 2, dtype=torch.float64, device="cpu")
    return geometric(base, rotary_dim) * (exponents.new_ones(()) * factor) ** exponents


def _blend(plain: Tensor, factor: float, slowed: Tensor) -> Tensor:
    return torch.lerp(plain, plain / factor, slowed.clamp(0, 1))


def check_positive(**values: float) -> None:
    for name, value in values.items():
        check_number(name, value)
        if value <= 0:
            raise ValueError(f"{name} must be positive, got {describe(value)}")
        if not 1 / MAX_FACTOR <= value <= MAX_FACTOR:
            raise ValueError(
                f"{name} must be positive and finite, from {1 / MAX_FACTOR:g} to {MAX_FACTOR:g}, "
                f"got {describe(value)}"
            )


def check_length(name: str, value: int, least: int = 1) -> None:
    check_int(name, value, least)
    if value > MAX_LENGTH:
        raise ValueError(f"{name} must fit in 64 bits, got {describe(value)}")
