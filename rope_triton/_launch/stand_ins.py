"""Stand-ins for a call's tensors, whose sizes, strides and addresses are symbols."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rope_triton._core import memory, torch_private
from rope_triton._core.call import OPERANDS, OPTION_CHECKS, OPTIONS, ROLES, Call, Tensors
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


def standing_in(script: Script, tensors: Tensors, options: tuple[Any, ...], offset: int) -> Call:
    """The call with stand-ins. The script starts by making sure of all that is not a symbol."""
    fields = OPERANDS[: len(tensors)]
    script.require(f"len(tensors) == {len(tensors)}")
    script.add(f"{', '.join(fields)}, = tensors")
    distinct: dict[str, Tensor] = {}
    same: dict[str, str] = {}  # each operand's first namesake, as with tied weights
    for field, x in zip(fields, tensors, strict=True):
        same[field] = (
            "None" if x is None else next((f for f, y in distinct.items() if y is x), field)
        )
        if same[field] == field:
            distinct[field] = x
    if known := [f"{field} is {other}" for field, other in same.items() if other != field]:
        script.require(f"({' and '.join(known)})")

    # The last dimension holds channels, except in what is read an element at a time.
    singly = {same[field] for field in fields if ROLES[field].is_read_singly}
    shapes = [_fixed(x.shape, field not in singly) for field, x in distinct.items()]
    strides = [
        _fixed(x.stride(), field not in singly and x.stride()[-1:] == (1,))
        for field, x in distinct.items()
    ]
    guard = torch_private.tensor_guard(list(distinct.values()), shapes, strides)
    script.require(f"{script.constant(guard)}({', '.join(distinct)})")
    _require_types(script, options)

    made = {
        field: _stand_in(script, field, x, *fixed)
        for (field, x), *fixed in zip(distinct.items(), shapes, strides, strict=True)
    }
    operands = tuple(made.get(same[field]) for field in fields)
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
