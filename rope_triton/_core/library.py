"""A call as the arguments of a `torch.library` op: its tensors, and a string for all the rest.

So no schema changes with a new option, and the dispatcher has three arguments to convert.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rope_triton._core.call import DEFAULTS, OPERANDS, OPTIONS, Call, Packed
from rope_triton._core.modes import as_constants
from rope_triton._core.torch_private import constant_result

CALL_SCHEMA = "Tensor[] inputs, str call, SymInt offset"


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    qualified = f"rope_triton::{name}"
    torch.library.define(
        qualified, schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.rope_triton, name).default


def encode(call: Call, first: Sequence[str] = ()) -> tuple[list[Any], str, Any]:
    """The arguments of `CALL_SCHEMA`, with the operands `first` at the front."""
    operands = call.operands()
    fields = (*first, *(field for field in operands if field not in first))
    options = as_constants(tuple(getattr(call, field) for field in OPTIONS))
    return [operands[field] for field in fields], _to_text(fields, options), call.offset


@constant_result
def _to_text(fields: tuple[str, ...], options: tuple[Any, ...]) -> str:
    # A subclass of float or str, such as NumPy's, has a repr of its own.
    plain = (next((kind(x) for kind in (float, str) if isinstance(x, kind)), x) for x in options)
    chosen = {name: x for name, x in zip(OPTIONS, plain, strict=True) if x != DEFAULTS[name]}
    return repr((fields, chosen))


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
