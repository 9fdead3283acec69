"""Hold one call of an apply function against its proof."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rope_triton._core.validators import ACTIVATIONS, FLOATS, MAX_HEAD_DIM
from rope_triton.functions import uses_kernel
from rope_triton.patching import foreign
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.pending import Joined, Pending, StandIn, finish
from rope_triton.patching.report import EXACT, NO_KERNEL, TABLES, UNPROVEN_SHAPES
from rope_triton.patching.tag import ATTRIBUTE
from rope_triton.patching.turn import Recipe, Turn

_ROTATED = (Tensor, StandIn)


def defer_rotation(
    proof: Proof | None, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, str]:
    """Stand-ins for what the function returns, or None; and the call's outcome."""
    if proof is None:
        return None, "the function is no proven rotation"
    if not is_proven(function, proof):
        return None, "something has replaced the function"
    q, k, turn = match(proof, args, kwargs)
    if q is None:
        return None, turn
    result = _turned(q, turn) if k is None else (_turned(q, turn), _turned(k, turn))
    return result, outcome_of(q, turn)


def is_proven(function: Any, proof: Proof) -> bool:
    """Whether what a layer now calls by the function's name is still what was proven."""
    return (
        function is proof.function
        or proof.function is None
        or unwrapped(function) is proof.function
        or foreign.is_ligers(function)
    )


def unwrapped(function: Any) -> Any:
    if isinstance(function, nn.Module):
        return function.forward
    # `functools.wraps` would copy this attribute to another's wrapper.
    dispatcher, original = getattr(function, "_rope_triton_wraps", (None, None))
    return original if dispatcher is function else function


def match(proof: Proof, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """q, k or None, and their `Turn`; or twice None, and why the kernel cannot take the call."""
    _, signature, recipes = proof
    _, rotated, places, _, _, variant = signature
    if kwargs or len(args) != rotated + len(places):
        args, variant = signature.bind(args, kwargs)
        if args is None:
            return None, None, "an option of the function is set"
    q, k = args[0], args[1] if rotated == 2 else None
    tables = args[places[0]] if len(places) == 1 else (args[places[0]], args[places[1]])
    if not isinstance(tables, (tuple, list)):
        tables = (tables,)
    if not (
        0 < len(tables) <= 2
        and isinstance(cos := tables[0], Tensor)
        and isinstance(sin := tables[-1], Tensor)
        and isinstance(q, _ROTATED)
        and (k is None or isinstance(k, _ROTATED))
    ):
        return None, None, "an argument is no tensor"

    shape, table_shape, dtype = q.shape, cos.shape, q.dtype
    k_shape = shape if k is None else k.shape
    if dtype not in ACTIVATIONS:
        return None, None, f"q is {dtype}"
    if k is not None and k.dtype is not dtype:
        return None, None, "q and k differ in dtype"
    if not (q.device == cos.device == sin.device):
        return None, None, "q and the tables are on different devices"
    if table_shape != sin.shape or (cos.dtype in FLOATS) != (len(tables) == 2):
        return None, None, "the tables are of another kind than was proven"

    case = 1 if k is None else 2, len(shape), len(tables), len(table_shape), variant
    for recipe in recipes.get(case, ()):
        width = table_shape[-1] * (2 if recipe.reads in ("single", "complex") else 1)
        if _fits(recipe, shape, k_shape, table_shape, width):
            if recipe.promotes and not (cos.dtype is dtype is sin.dtype or _keeps_dtype(q, tables)):
                return None, None, "the function would return a wider dtype than q's"
            start = shape[-1] - width if recipe.turns_last else 0
            first_row = table_shape[recipe.table_token_dim] - shape[recipe.token_dim]
            angles = None if first_row or is_compiling() else _exact_angles(recipe, cos, sin)
            return q, k, Turn(recipe, tuple(tables), start, first_row, angles)
    return None, None, UNPROVEN_SHAPES


def outcome_of(q: Any, turn: Turn) -> str:
    if not uses_kernel(q.device):
        return NO_KERNEL
    return TABLES if turn.angles is None else EXACT


def _fits(recipe: Recipe, shape: Any, k_shape: Any, table_shape: Any, width: int) -> bool:
    letters, at, size = recipe.table_layout, recipe.token_dim, shape[-1]
    rows = table_shape[recipe.table_token_dim]
    if "h" in letters:  # as many rows of the tables as of the batch, and all channels turn
        fits = table_shape[0] == shape[0] and (shape[0] == 1 or recipe.per_row)
        return fits and shape == k_shape and (rows, width * table_shape[1]) == shape[1:]
    return (
        len(shape) == len(k_shape)
        and (shape[0], shape[at], size) == (k_shape[0], k_shape[at], k_shape[-1])
        and (shape[at] == rows or (recipe.skips_first and shape[at] > rows > 1))
        and ("1" not in letters or table_shape[letters.index("1")] == 1)
        and (
            letters[0] != "b"
            or table_shape[0] == 1
            or (recipe.per_row and table_shape[0] == shape[0])
        )
        and (size == width or (recipe.wide_heads and size > width))
        and width > 0
        and width % 2 == 0
        and (
            size <= MAX_HEAD_DIM
            or (recipe.layout == "bsd" and recipe.pairing == "interleaved" and size == width)
        )
    )


def _exact_angles(recipe: Recipe, cos: Tensor, sin: Tensor) -> tuple[Any, ...] | None:
    """A compiled graph never asks, since no version counter shows an edit in place there."""
    tag = getattr(cos, ATTRIBUTE, None)
    if tag is None or tag.form != recipe.form or (sin is not tag.partner and sin is not cos):
        return None
    is_unchanged = tag.version is None or tag.version == cos._version + sin._version
    return tag.angles if is_unchanged and (sin is cos) == (tag.partner is None) else None  # type: ignore[no-any-return]


def _keeps_dtype(q: Any, tables: Any) -> bool:
    widest = torch.promote_types(tables[0].dtype, tables[-1].dtype)
    return torch.promote_types(q.dtype, widest) == q.dtype or is_autocast_to(q)


def is_autocast_to(x: Any) -> bool:
    """The model would return x in a wider dtype, but under autocast attention rounds it back."""
    device = x.device.type
    return (
        device != "meta"
        and torch.is_autocast_enabled(device)
        and torch.get_autocast_dtype(device) == x.dtype
    )


def _takes(x: Any, turn: Turn) -> bool:
    """Whether the work that is pending on x can go into one launch with the turn."""
    if isinstance(x, Pending):
        layout = turn.recipe.layout
        return x.turn is None and (not x.head_dim or layout[x.head_dim] == "h")
    if isinstance(x, Joined):
        return x.along == turn.recipe.token_dim and all([_takes(part, turn) for part in x.parts])
    return True


def _turned(x: Any, turn: Turn) -> StandIn:
    """A stand-in for x, rotated."""
    if not _takes(x, turn):
        x = finish(x)[0]
    if isinstance(x, Pending):
        return x.turned(turn)
    if not isinstance(x, Joined):
        return Pending(x, None, turn)
    parts, tokens = [], 0
    for part in x.parts:
        parts.append(_turned(part, turn.after(tokens)))
        tokens += part.shape[x.along]
    return Joined(parts, x.along)
