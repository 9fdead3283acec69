"""Hold one call of an apply function against its proof."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rope_triton._core.validators import ACTIVATIONS, FLOATS, MAX_HEAD_DIM
from rope_triton.patching import foreign
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.launching import reaches_kernel
from rope_triton.patching.pending import Joined, Pending, StandIn, finish
from rope_triton.patching.replacements import unwrapped
from rope_triton.patching.report import EXACT, NO_KERNEL, TABLES, UNPROVEN_SHAPES
from rope_triton.patching.tag import ATTRIBUTE, Tag
from rope_triton.patching.turn import Recipe, Turn

_ROTATED = (Tensor, StandIn)


def defer_rotation(
    proof: Proof | None, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, str]:
    """Stand-ins for what the function returns, or None; and the call's outcome."""
    if proof is None:
        return None, "the function is no proven rotation"
    if function is not proof.function and not is_proven(function, proof):
        return None, "something has replaced the function"
    q, k, turn, outcome = match(proof, args, kwargs)
    if turn is None:
        return None, outcome
    return _turned(q, turn) if k is None else (_turned(q, turn), _turned(k, turn)), outcome


def is_proven(function: Any, proof: Proof) -> bool:
    """Whether what a layer now calls by the function's name is still what was proven."""
    return (
        function is proof.function
        or proof.function is None
        or unwrapped(function) is proof.function
        or foreign.is_ligers(function)
    )


def match(
    proof: Proof, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, Turn | None, str]:
    """q; k or None; their turn, unless the kernel cannot take the call; and its outcome."""
    for module, name, helper in proof.helpers:
        if (found := getattr(module, name, None)) is not helper and unwrapped(found) is not helper:
            return None, None, None, "something has replaced a function that it calls"
    _, rotated, places, _, _, variant = proof.signature
    if kwargs or len(args) != rotated + len(places):
        args, variant = proof.signature.bind(args, kwargs)
        if args is None:
            return None, None, None, "an option of the function is set"
    q, k, cos, sin = args[0], args[1] if rotated == 2 else None, args[places[0]], args[places[-1]]
    x, y = q.x if type(q) is Pending else q, k.x if type(k) is Pending else q if k is None else k
    if not (isinstance(x, _ROTATED) and isinstance(y, _ROTATED)):
        return None, None, None, "an argument is no tensor"
    call = variant, k is None, x.shape, y.shape, x.dtype, y.dtype, x.device, y.device

    # In a compiled graph, no version counter shows an edit in place.
    tag = None if is_compiling() else getattr(cos, ATTRIBUTE, None)
    if tag is None or not tag.holds_for(cos, sin):
        tables = (
            (cos, sin) if len(places) == 2 else cos if isinstance(cos, (tuple, list)) else [cos]
        )
        return q, k, *_find_turn(proof, call, tuple(tables), None)
    if (known := tag.turns.get(key := (id(proof.recipes), call))) is None:
        known = _find_turn(proof, call, tag.tables, tag)
        if known[0] is not None and (x.dtype is cos.dtype or not known[0].recipe.promotes):
            tag.turns[key] = known
    return q, k, known[0], known[1]


def _find_turn(
    proof: Proof, call: tuple[Any, ...], tables: tuple[Any, ...], tag: Tag | None
) -> tuple[Turn | None, str]:
    variant, is_alone, shape, k_shape, dtype, k_dtype, device, k_device = call
    if not (0 < len(tables) <= 2 and all(isinstance(table, Tensor) for table in tables)):
        return None, "an argument is no tensor"
    cos, sin, table_shape = tables[0], tables[-1], tables[0].shape
    if dtype not in ACTIVATIONS:
        return None, f"q is {dtype}"
    if k_dtype is not dtype:
        return None, "q and k differ in dtype"
    if not (device == k_device == cos.device == sin.device):
        return None, "q and the tables are on different devices"
    is_real = cos.dtype in FLOATS and sin.dtype in FLOATS
    if table_shape != sin.shape or not (is_real if len(tables) == 2 else cos.is_complex()):
        return None, "the tables are of another kind than was proven"

    case = 1 if is_alone else 2, len(shape), len(tables), len(table_shape), variant
    for recipe in proof.recipes.get(case, ()):
        width = table_shape[-1] * (2 if recipe.reads in ("single", "complex") else 1)
        if not _fits(recipe, shape, k_shape, table_shape, width):
            continue
        is_wider = not all(x.dtype is dtype or x.dtype.itemsize < dtype.itemsize for x in tables)
        if recipe.promotes and is_wider and not is_autocast_to(dtype, device):
            return None, "the function would return a wider dtype than q's"
        start = shape[-1] - width if recipe.turns_last else 0
        first_row = table_shape[recipe.table_token_dim] - shape[recipe.token_dim]
        angles = tag.angles if tag and tag.form == recipe.form and not first_row else None
        outcome = TABLES if angles is None else EXACT
        turn = Turn(recipe, tables, start, first_row, angles)
        return turn, outcome if reaches_kernel(device) else NO_KERNEL
    return None, UNPROVEN_SHAPES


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


def is_autocast_to(dtype: torch.dtype, device: torch.device) -> bool:
    """The model would return a wider dtype, but under autocast attention rounds it back."""
    kind = device.type
    return (
        kind != "meta"
        and torch.is_autocast_enabled(kind)
        and torch.get_autocast_dtype(kind) == dtype
    )


def _takes(x: Any, turn: Turn) -> bool:
    """Whether the work that is pending on x can go into one launch with the turn."""
    if isinstance(x, Pending):
        layout = turn.recipe.layout
        return x.turn is None and (not x.head_dim or layout[x.head_dim] == "h")
    if isinstance(x, Joined):
        return x.along == turn.recipe.token_dim and all(_takes(part, turn) for part in x.parts)
    return True


def _turned(x: Any, turn: Turn) -> StandIn:
    """A stand-in for x, rotated."""
    if type(x) is Pending and x.turn is None and not x.head_dim:  # as most layers have
        return Pending(x.x, x.norm, turn)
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
