"""Every operand and option of a call, defined once.

Op schemas, type checks, what a plan guards, what is saved, sharded and tuned: all follow from here.

The hot path passes a `Packed` call: plain tuples of the first so many operands and options, which
cost a fraction of a named record. So the fields that most calls leave out come last.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from rope_triton._core import layouts
from rope_triton._core.validators import (
    check_axes,
    check_choice,
    check_divisor,
    check_eps,
    check_flag,
    check_fp32,
    check_starts,
)
from rope_triton.arguments import Pairing

type Tensors = tuple[Any, ...]
type Packed = tuple[Tensors, tuple[Any, ...], int]  # operands, options and the offset

# The jobs.
NEW = "new"  # into new tensors
WRITE = "write"  # into `q_out` and `k_out`, or else in place; and into a cache
SHIFT = "shift"  # q is a cache, whose keys turn where they lie
GRADIENTS = "gradients"

# What an operand's dimensions follow.
Kind = Literal["heads", "cache", "angles", "tokens", "sequences", "weights", "scales", "sums"]


class Role(NamedTuple):
    kind: Kind
    name: str | None  # what callers know it as, if not as its field
    learnable: bool  # it may need a gradient

    @property
    def is_read_singly(self) -> bool:
        """The kernels read the others in vectors along their last dimension."""
        return self.kind in ("tokens", "sequences", "scales")


def operand(kind: Kind, name: str | None = None, learnable: bool = False) -> Any:
    return dataclasses.field(default=None, metadata={"role": Role(kind, name, learnable)})


def option(default: Any, check: Callable[[str, Any], None] | None = None, name: str = "") -> Any:
    """An option whose default is None may always be None. Only callers' options need a check."""
    return dataclasses.field(default=default, metadata={"check": check, "name": name})


def _one_of(*choices: str) -> Callable[[str, Any], None]:
    return lambda name, value: check_choice(name, value, choices)


@dataclass
class Operands:
    """Each is None or a tensor; while a plan is made, a stand-in for one."""

    q: Any = operand("heads", learnable=True)  # or a packed qkv
    k: Any = operand("heads", learnable=True)
    freqs: Any = operand("angles", learnable=True)  # the cosine table, where `sin` is set
    sin: Any = operand("angles", "CosSin.sin", learnable=True)
    positions: Any = operand("tokens", learnable=True)
    offsets: Any = operand("sequences", "offset")
    cu_seqlens: Any = operand("sequences")

    q_gain: Any = operand("tokens", learnable=True)
    q_weight: Any = operand("weights", "norm.q_weight", learnable=True)
    k_weight: Any = operand("weights", "norm.k_weight", learnable=True)
    q_bias: Any = operand("weights", "norm.q_bias", learnable=True)
    k_bias: Any = operand("weights", "norm.k_bias", learnable=True)
    q_out: Any = operand("heads", "out[0]")
    k_out: Any = operand("heads", "out[1]")
    v_out: Any = operand("heads", "out[2]")

    v: Any = operand("heads")
    slots: Any = operand("tokens")
    k_cache: Any = operand("cache", "cache.k")
    v_cache: Any = operand("cache", "cache.v")
    k_scale: Any = operand("scales", "cache.k_scale")
    v_scale: Any = operand("scales", "cache.v_scale")
    q_fp8: Any = operand("heads")
    q_scale: Any = operand("scales")
    q_nope: Any = operand("heads", "q_nope[0]")
    q_nope_fp8: Any = operand("heads", "q_nope[1]")

    q_grad: Any = operand("heads")
    k_grad: Any = operand("heads")
    v_grad: Any = operand("heads")


@dataclass
class Options:
    job: str = option(NEW)
    layout: str = option("bshd", _one_of(*layouts.DIMENSIONS))
    pairing: str = option("half", _one_of(*get_args(Pairing)))
    rotary_start: int | tuple[int, int] = option(0, check_starts)
    scale: float = option(1.0, check_fp32)
    axes: tuple[int, ...] | None = option(None, check_axes)
    inverse: bool = option(False, check_flag)
    pdl: bool = option(False, check_flag)
    kv_heads: int = option(0)  # not 0: q is a packed qkv
    per_channel: bool = option(False, check_flag, "CosSin.per_channel")
    pads: bool = option(False)  # the tables are a `PaddedCosSin`

    q_gain_number: float | None = option(None, check_fp32, "q_gain")
    normed: bool = option(False)
    eps: float | None = option(None, check_eps, "norm.eps")
    weight_offset: float = option(0.0, check_fp32, "norm.weight_offset")
    center: bool = option(False, check_flag, "norm.center")
    over: str = option("head", _one_of("head", "token"), "norm.over")
    after: bool = option(False, check_flag, "norm.after")

    write_q: bool = option(True, check_flag)
    write_k: bool = option(True, check_flag)
    k_scale_number: float | None = option(None, check_divisor, "cache.k_scale")
    v_scale_number: float | None = option(None, check_divisor, "cache.v_scale")
    q_scale_number: float | None = option(None, check_divisor, "q_scale")

    copies_v: bool = option(False)  # an op may not return a view of a packed qkv
    wanted: tuple[str, ...] = option(())  # the operands that need gradients
    orders: tuple[tuple[int, ...], ...] = option(())  # of the gradients' dimensions in memory
    transposed: bool = option(False)  # differs from `inverse` only with per-channel tables
    byte_formats: tuple[int | None, ...] = option(())  # the fp8 in each written uint8 tensor


ROLES: dict[str, Role] = {f.name: f.metadata["role"] for f in dataclasses.fields(Operands)}
OPERANDS = tuple(ROLES)
DEFAULTS: dict[str, Any] = {f.name: f.default for f in dataclasses.fields(Options)}
OPTIONS = tuple(DEFAULTS)
OPTION_CHECKS = tuple(
    (f.name, f.metadata["name"] or f.name, f.metadata["check"])
    for f in dataclasses.fields(Options)
    if f.metadata["check"]
)


@dataclass
class Call(Options, Operands):
    offset: Any = 0

    @staticmethod
    def unpack(tensors: Tensors, options: tuple[Any, ...], offset: int) -> "Call":
        return Call(*tensors, *(None,) * (len(OPERANDS) - len(tensors)), *options, offset=offset)  # type: ignore[misc]

    def pack(self) -> Packed:
        tensors = [getattr(self, field) for field in OPERANDS]
        while tensors and tensors[-1] is None:
            tensors.pop()
        return tuple(tensors), tuple(getattr(self, field) for field in OPTIONS), self.offset

    def replace(self, **changes: Any) -> "Call":
        fields = {field: getattr(self, field) for field in (*OPERANDS, *OPTIONS, "offset")}
        return Call(**{**fields, **changes})

    def operands(self) -> dict[str, Any]:
        """Those that are present."""
        return {field: x for field in OPERANDS if (x := getattr(self, field)) is not None}

    def name_of(self, field: str) -> str:
        """What the caller knows an operand as."""
        if self.sin is not None and field == "freqs":
            return "CosSin.cos"
        if self.job == SHIFT and field in ("q", "positions"):
            return "cache.k" if field == "q" else "delta"
        return ROLES[field].name or field

    def written(self) -> list[str]:
        """The operands that this call changes, before any result is allocated."""
        fields = ["q_out", "k_out", "v_out", "k_cache", "v_cache", "q_fp8", "q_nope_fp8"]
        fields = [field for field in "qk" if self.is_in_place(field)] + fields
        return [field for field in fields if getattr(self, field) is not None]

    def is_in_place(self, field: str) -> bool:
        return (
            self.job in (WRITE, SHIFT)
            and field in ("q", "k")
            and getattr(self, f"{field}_out") is None
            and getattr(self, f"write_{field}")
        )

    def start_of(self, field: str) -> int:
        start = self.rotary_start
        return start[field == "k"] if isinstance(start, tuple) else start

    def alone(self, field: str) -> "Call":
        """The call for one of q and k, which takes q's place."""
        changes: dict[str, Any] = {"rotary_start": self.start_of(field)}
        for name in ("{}", "{}_weight", "{}_bias", "{}_out", "{}_grad"):
            changes |= {name.format("q"): getattr(self, name.format(field)), name.format("k"): None}
        if field == "k":
            changes |= {"q_gain": None, "q_gain_number": None}
        return self.replace(**changes)

    @property
    def sizes(self) -> list[Any]:
        """q's batch, length, heads and head size. A shift has one row, with a token a slot."""
        sizes = layouts.sizes(self.q, self.layout)
        return [1, self.slots.shape[0], *sizes[2:]] if self.job == SHIFT else sizes

    @property
    def pairs(self) -> int:
        return 0 if self.freqs is None else self.freqs.shape[-1] // (2 if self.per_channel else 1)  # type: ignore[no-any-return]

    @property
    def freq_rows(self) -> int:
        """How many groups of heads have angles of their own."""
        has_rows = self.freqs is not None and self.freqs.ndim == (2 if self.sin is None else 4)
        return int(self.freqs.shape[-2]) if has_rows else 1

    @property
    def has_token_tables(self) -> bool:
        return self.sin is not None and self.sin.ndim > 2

    @property
    def has_contiguous_cache(self) -> bool:
        return self.k_cache is not None and self.slots is None

    @property
    def adjacent(self) -> tuple[bool, bool]:
        """Whether pairs are neighbours when read, and when written."""
        reads, writes = self.pairing != "half", self.pairing == "interleaved"
        return (writes, reads) if self.inverse else (reads, writes)

    @property
    def epsilon(self) -> float:
        """`nn.RMSNorm` takes None for the epsilon of the dtype that it computes in."""
        return 2.0**-23 if self.eps is None else self.eps
