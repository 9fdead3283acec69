"""A call as the arguments of a `torch.library` op: its tensors, and a string for all the rest.

So no schema changes with a new option, and the dispatcher has three arguments to convert.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._core import checks
from rope_triton._core.call import DEFAULTS, NEW, OPERANDS, OPTIONS, Call, Packed, Tensors
from rope_triton._core.modes import as_constants
from rope_triton._core.torch_private import constant_result
from rope_triton._core.validators import is_strided

CALL_SCHEMA = "Tensor[] inputs, str call, SymInt offset"


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    qualified = f"rope_triton::{name}"
    torch.library.define(
        qualified, schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.rope_triton, name).default


class Encoding(NamedTuple):
    text: str
    written: tuple[int, ...]  # places in the packed call
    read: tuple[int, ...]


def encode(tensors: Tensors, options: tuple[Any, ...]) -> Encoding:
    """With `check_types`. Dynamo takes long over each line, so it sees few of them."""
    present = tuple(x is not None for x in tensors)
    found = None
    if all(x is None or is_strided(x) for x in tensors) and not any(
        isinstance(x, Tensor) for x in options
    ):
        found = _encode(present, as_constants(options))
    if found is None:
        checks.check_types(Call.unpack(tensors, options, 0))
    return Encoding(*found)  # type: ignore[misc]


@constant_result
def _encode(present: tuple[bool, ...], options: tuple[Any, ...]) -> tuple[Any, ...] | None:
    call = Call.unpack(tuple(is_present or None for is_present in present), options, 0)
    try:
        checks.check_options(call)
    except (TypeError, ValueError):
        return None
    call.copies_v = call.job == NEW and call.kv_heads > 0
    written = call.written()
    others = [field for field in call.operands() if field not in written]
    chosen = {name: _plain(x) for name in OPTIONS if (x := getattr(call, name)) != DEFAULTS[name]}
    places = (tuple(map(OPERANDS.index, fields)) for fields in (written, others))
    return repr(((*written, *others), chosen)), *places


def _plain(x: Any) -> Any:
    """A subclass of float or str, such as NumPy's, has a repr of its own."""
    return float(x) if isinstance(x, float) else str.__str__(x) if isinstance(x, str) else x


@functools.lru_cache(maxsize=1024)
def read(text: str) -> tuple[tuple[str, ...], Callable[[list[Any]], Any], tuple[Any, ...]]:
    """The operands' fields; what puts them, and a last None, in packed order; the options."""
    fields, chosen = ast.literal_eval(text)
    count = max(2, 1 + max(map(OPERANDS.index, fields)))
    order = [fields.index(field) if field in fields else -1 for field in OPERANDS[:count]]
    return fields, operator.itemgetter(*order), tuple({**DEFAULTS, **chosen}.values())


def decode(inputs: Sequence[Any], text: str, offset: int) -> Packed:
    _, arrange, options = read(text)
    return arrange([*inputs, None]), options, offset
