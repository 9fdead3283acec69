"""Stand-ins for a call's tensors, whose sizes, strides and addresses are symbols."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._core import memory, torch_private
from rope_triton._core.call import GRADIENTS, OPERANDS, OPTION_CHECKS, OPTIONS, ROLES, Call, Tensors
from rope_triton._core.symbols import Script, Symbol, code_of, named, settled

# A freed storage leaves a tensor's offset for its address, and real memory mostly lies above this.
LOW_ADDRESS = 2**40
ALLOCATION_ALIGNMENT = 16


@dataclass(frozen=True, eq=False)
class StandIn:
    """As much of a tensor as the checks, the results and the binding ask for."""

    script: Script
    code: str  # gives the tensor itself
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    address: Any

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(settled, self.sizes))

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def stride(self) -> tuple[Any, ...]:
        return self.strides

    def data_ptr(self) -> Any:
        return self.address

    def element_size(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> Any:
        return math.prod(self.shape)

    def split_with_sizes(self, sizes: Sequence[int], dim: int) -> list["StandIn"]:
        """The views themselves are made only where some line needs one."""
        starts = [sum(sizes[:i]) for i in range(len(sizes))]
        return [
            dataclasses.replace(
                self,
                code=f"{self.code}.narrow({dim}, {start}, {size})",
                sizes=(*self.sizes[:dim], size, *self.sizes[dim + 1 :]),
                address=named(self.address + self.strides[dim] * (start * self.element_size())),
            )
            for start, size in zip(starts, sizes, strict=True)
        ]

    def new_empty_strided(
        self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype | None = None
    ) -> "StandIn":
        script, dtype = self.script, dtype or self.dtype
        shape, strides = tuple(map(named, shape)), tuple(map(named, strides))
        allocate = script.constant(torch_private.allocator(self.device))
        name = script.assign(
            f"{allocate}({code_of(shape)}, {code_of(strides)}, {script.constant(dtype)})"
        )
        address = Symbol(script, f"{name}.data_ptr()", 0, ALLOCATION_ALIGNMENT)
        return StandIn(script, name, dtype, self.device, shape, strides, address)


class Guarded(NamedTuple):
    x: Tensor
    shape: list[int | None]  # None where it may change
    strides: list[int | None]


def require_alike(script: Script, tensors: Tensors, options: tuple[Any, ...]) -> dict[str, Guarded]:
    """Make sure of all that will not be a symbol. Returns each tensor once, by its first field."""
    fields = OPERANDS[: len(tensors)]
    script.require(f"len(tensors) == {len(tensors)}")
    script.add(f"{', '.join(fields)}, = tensors")
    distinct: dict[str, Guarded] = {}
    repeats = []
    for field, x in zip(fields, tensors, strict=True):
        first = "None" if x is None else next((f for f, y in distinct.items() if y.x is x), field)
        if first != field:  # absent, or passed twice, as tied weights are
            repeats.append(f"{field} is {first}")
            continue
        # The last dimension holds channels, except in what is read an element at a time.
        roles = (ROLES[f] for f, y in zip(fields, tensors, strict=True) if y is x)
        has_channels = not any(role.is_read_singly for role in roles)
        is_dense = has_channels and x.stride()[-1:] == (1,)
        distinct[field] = Guarded(x, _fixed(x.shape, has_channels), _fixed(x.stride(), is_dense))
    script.require(f"({' and '.join(repeats) or True})")
    guard = torch_private.tensor_guard(*map(list, zip(*distinct.values(), strict=True)))
    script.require(f"{script.constant(guard)}({', '.join(distinct)})")
    if options[0] != GRADIENTS:  # whose options the forward call has seen to
        _require_types(script, options)
    return distinct


def standing_in(
    script: Script,
    distinct: dict[str, Guarded],
    tensors: Tensors,
    options: tuple[Any, ...],
    offset: int,
) -> Call:
    made = {
        id(guarded.x): _stand_in(script, field, *guarded) for field, guarded in distinct.items()
    }
    operands = tuple(made.get(id(x)) for x in tensors)
    return Call.unpack(operands, options, Symbol(script, "offset", offset))  # type: ignore[arg-type]


def _fixed(values: Sequence[int], keeps_last: bool) -> list[int | None]:
    return [n if keeps_last and dim == len(values) - 1 else None for dim, n in enumerate(values)]


def _stand_in(
    script: Script, field: str, x: Tensor, shape: list[int | None], strides: list[int | None]
) -> StandIn:
    def read(
        attribute: str, letter: str, values: Sequence[int], fixed: list[Any]
    ) -> tuple[Any, ...]:
        names = [f"{field}_{letter}{dim}" for dim in range(x.ndim)]
        if None in fixed:
            script.add(f"{', '.join(names)}, = {field}.{attribute}")
        found = zip(names, values, fixed, strict=True)
        return tuple(Symbol(script, name, n) if known is None else n for name, n, known in found)

    sizes, steps = read("shape", "n", x.shape, shape), read("stride()", "s", x.stride(), strides)
    script.add(f"{field}_at = {field}.data_ptr()")
    script.require(
        f"({field}_at > {LOW_ADDRESS} or {script.constant(memory.is_in_storage)}({field}))"
    )
    address = Symbol(script, f"{field}_at", x.data_ptr())
    return StandIn(script, field, x.dtype, x.device, sizes, steps, address)


def _require_types(script: Script, options: tuple[Any, ...]) -> None:
    """Plans are found by their options, and 1 == 1.0 == True, though only one may be allowed."""
    checked, conditions = {field for field, _, _ in OPTION_CHECKS}, []
    for index, (field, value) in enumerate(zip(OPTIONS, options, strict=False)):
        option = f"options[{index}]"
        if field not in checked or value is None or isinstance(value, str):
            continue
        if isinstance(value, bool):
            conditions.append(f"{option} is {value}")
        elif isinstance(value, tuple):
            conditions.append(
                f"({option} is {script.constant(value)} or {{*map(type, {option})}} == {{int}})"
            )
        else:
            conditions.append(f"type({option}) is {script.constant(type(value))}")
    script.require(f"({' and '.join(conditions)})")
