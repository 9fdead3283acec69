"""Run an apply function on random tensors to find the `apply_rope` call that equals it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton import reference
from rope_triton.arguments import Layout, Pairing
from rope_triton.patching import foreign
from rope_triton.patching.discovery import Helper, helpers_of
from rope_triton.patching.probing import Form, UnprovenError, agree, sandbox, uniform
from rope_triton.patching.signature import Signature, read_signature
from rope_triton.patching.turn import Recipe, Turn

# All sizes differ, so a function can broadcast its tables in only one way.
_BATCH, _TOKENS, _HEADS, _TABLE_HEADS = 2, 5, (4, 3), 6
_PAIRS, _SPARE_CHANNELS, _SPARE_TOKENS = 7, 6, 3
# The tables that may go with each layout. With "bhsd" tables, "bsd" has its heads side by side.
_TABLE_LAYOUTS: dict[Layout, tuple[str, ...]] = {
    "bhsd": ("bsd", "sd", "b1sd"),
    "bshd": ("bsd", "sd", "bs1d"),
    "bsd": ("bsd", "sd", "bhsd"),
    "thd": ("sd", "s1d"),
}
# The ways to read tables that have an entry for each channel, for each pair, or a complex one.
_READINGS: tuple[tuple[Form, ...], ...] = (
    ("channels", "halves", "neighbours", "staggered"),
    ("single",),
    ("complex",),
)
_TURNS: tuple[tuple[Pairing, bool], ...] = (
    ("half", False),
    ("interleaved", False),
    ("interleaved_to_half", False),
    ("half", True),
    ("interleaved", True),
)

# How many tensors turn, and their rank; how many tables there are, and theirs; and the variant.
type Case = tuple[int, int, int, int, tuple[Any, ...]]


class Proof(NamedTuple):
    function: Callable[..., Any] | None  # None for a local one, which each call defines anew
    signature: Signature
    recipes: dict[Case, tuple[Recipe, ...]]
    helpers: tuple[Helper, ...]  # it holds for as long as these stay in their places


def probe_function(function: Callable[..., Any]) -> Proof:
    """Every case in which the function is a rotation that we know. Raises `UnprovenError`."""
    return _probe(function, tuple(helpers_of(function)))


@functools.cache
def _probe(function: Callable[..., Any], helpers: tuple[Helper, ...]) -> Proof:
    signature = read_signature(function)
    foreign.require_plain(function)
    recipes: dict[Case, tuple[Recipe, ...]] = {}
    with sandbox():
        for experiment in _experiments(function, signature):
            if (recipe := experiment.find_recipe()) is not None:
                recipes[experiment.case] = (*recipes.get(experiment.case, ()), recipe)
    if not recipes:
        raise UnprovenError("on random inputs it matched none of the kernel's rotations")
    return Proof(function, signature, recipes, helpers)


class _Observation(NamedTuple):
    inputs: list[Tensor]
    tables: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class _Experiment(NamedTuple):
    function: Callable[..., Any]
    signature: Signature
    rotated: int
    variant: tuple[Any, ...]
    layout: Layout
    table_layout: str
    readings: tuple[Form, ...]

    @property
    def case(self) -> Case:
        count = 1 if "complex" in self.readings else 2
        return self.rotated, len(self.layout), count, len(self.table_layout), self.variant

    def find_recipe(self) -> Recipe | None:
        if (seen := self.observe()) is None:
            return None
        dims = self.layout.replace("t", "s").index("s"), self.table_layout.index("s")
        guesses = (
            Recipe(self.layout, dims[0], self.table_layout, dims[1], reads, *turn)
            for reads, turn in itertools.product(self.readings, _TURNS)
        )
        recipe = next((guess for guess in guesses if _explains(guess, seen)), None)
        if recipe is None or not _explains(recipe, self.observe(pairs=64)):
            return None
        narrow = self.observe(dtype=torch.bfloat16, table_dtype=torch.bfloat16)
        mixed = self.observe(dtype=torch.bfloat16)
        if narrow is None or any(x.dtype != torch.bfloat16 for x in narrow.outputs):
            return None
        wide = None if "h" in self.table_layout else self.observe(spare_channels=_SPARE_CHANNELS)
        first, last = (_explains(recipe, wide, start) for start in (0, _SPARE_CHANNELS))
        longer = self.observe(spare_tokens=_SPARE_TOKENS)
        return recipe._replace(
            form=_form_for(recipe),
            per_row="b" in self.table_layout and _explains(recipe, self.observe(rows=_BATCH)),
            wide_heads=first or last,
            turns_last=last,
            skips_first=_explains(recipe, longer, first_row=-_SPARE_TOKENS),
            promotes=mixed is None or any(x.dtype != torch.bfloat16 for x in mixed.outputs),
        )

    def observe(
        self,
        pairs: int = _PAIRS,
        spare_channels: int = 0,
        spare_tokens: int = 0,
        rows: int = 1,
        dtype: torch.dtype = torch.float32,
        table_dtype: torch.dtype = torch.float32,
    ) -> _Observation | None:
        """One call of the model's function, or None if it refuses or changes the shapes."""

        def random(letters: str, dtype: torch.dtype, **sizes: int) -> Tensor:
            x = uniform(*(sizes.get(letter, 1) for letter in letters.replace("t", "s"))) - 0.5
            return x.to(dtype).requires_grad_()

        batch, width = _BATCH, 2 * pairs + spare_channels
        if "h" in self.table_layout:
            batch, width = rows, _TABLE_HEADS * width
        inputs = [
            random(self.layout, dtype, b=batch, s=_TOKENS + spare_tokens, h=heads, d=width)
            for heads in _HEADS[: self.rotated]
        ]
        sizes = {"b": rows, "s": _TOKENS, "h": _TABLE_HEADS}
        sizes["d"] = 2 * pairs if "channels" in self.readings else pairs
        tables = tuple(random(self.table_layout, table_dtype, **sizes) for _ in range(2))
        if "complex" in self.readings:
            tables = (torch.complex(*(x.float() for x in tables)),)

        places, options = self.signature.tables, self.signature.chosen
        given = (tables,) if len(places) < len(tables) else tables
        absent = [None] * (self.signature.rotated - self.rotated)
        in_order = given if places[0] <= places[-1] else given[::-1]
        try:
            result = self.function(
                *inputs, *absent, *in_order, **dict(zip(options, self.variant, strict=True))
            )
        except Exception:  # a model may refuse these shapes in any way
            return None
        outputs = (result,) if len(inputs) == 1 else result
        shapes = [getattr(x, "shape", None) for x in outputs] if type(outputs) is tuple else None
        return (
            _Observation(inputs, tables, outputs) if shapes == [x.shape for x in inputs] else None
        )


def _experiments(function: Callable[..., Any], signature: Signature) -> Iterator[_Experiment]:
    kinds = _READINGS if len(signature.tables) == 1 else _READINGS[:-1]
    for rotated, variant, layout, readings in itertools.product(
        range(1, signature.rotated + 1), signature.variants(), _TABLE_LAYOUTS, kinds
    ):
        for table_layout in _TABLE_LAYOUTS[layout]:
            yield _Experiment(function, signature, rotated, variant, layout, table_layout, readings)


def _explains(
    recipe: Recipe, seen: _Observation | None, start: int = 0, first_row: int = 0
) -> bool:
    """Whether the reference gives the same values, and the same gradients, the tables' too."""
    if seen is None:
        return False
    length = seen.inputs[0].shape[recipe.token_dim]
    tables = Turn(recipe, seen.tables, start, first_row).cos_sin(length)
    has_heads = "h" in recipe.table_layout

    def rotate(x: Tensor) -> Tensor:
        return reference.apply_rope(
            x.unflatten(-1, (_TABLE_HEADS, -1)) if has_heads else x, None, tables,
            layout="bshd" if has_heads else recipe.layout, pairing=recipe.pairing,
            rotary_start=start, inverse=recipe.inverse,
        )[0].reshape(x.shape)  # fmt: skip

    return agree(seen.outputs, [rotate(x) for x in seen.inputs], [*seen.inputs, *seen.tables])


def _form_for(recipe: Recipe) -> Form:
    if recipe.reads == "channels":
        return "neighbours" if recipe.pairing == "interleaved" else "halves"
    return "neighbours" if recipe.reads == "staggered" else recipe.reads
