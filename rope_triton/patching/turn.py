"""A rotation that a model asked for, and the `apply_rope` arguments that give it."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from rope_triton.arguments import CosSin, Layout, Pairing
from rope_triton.patching.probing import Form, narrow


class Recipe(NamedTuple):
    """What an apply function was proven to do with tensors of some ranks."""

    layout: Layout
    token_dim: int
    table_layout: str  # in the layout's letters, with "1" for a dimension that broadcasts
    table_token_dim: int
    reads: Form
    pairing: Pairing
    inverse: bool
    form: Form | None = None  # of the rotary modules whose tables it reads as they are meant
    per_row: bool = False  # whether each row of the batch may have tables of its own
    wide_heads: bool = False  # whether a head may have more channels than the tables turn
    turns_last: bool = False  # ... and then, whether those that turn are its last
    skips_first: bool = False  # whether tables that are too short leave the first tokens unturned
    promotes: bool = False  # whether wider tables give a wider result


class Turn:
    __slots__ = ("angles", "first_row", "recipe", "start", "tables")

    def __init__(
        self,
        recipe: Recipe,
        tables: tuple[Tensor, ...],
        start: int = 0,
        first_row: int = 0,
        angles: tuple[Any, ...] | None = None,
    ) -> None:
        self.recipe, self.tables, self.start = recipe, tables, start
        self.first_row = first_row  # the first token's; a token outside the tables does not turn
        self.angles = angles  # a tag's, which are exact

    def after(self, tokens: int) -> "Turn":
        """For a part of the sequence that begins after so many tokens."""
        return Turn(self.recipe, self.tables, self.start, self.first_row + tokens)

    def covers(self, length: int) -> bool:
        """Whether the tables have a row for each of so many tokens, and no more."""
        return self.first_row == 0 and self.tables[0].shape[self.recipe.table_token_dim] == length

    def equals(self, other: "Turn") -> bool:
        return (
            self.recipe == other.recipe
            and self.tables[0] is other.tables[0]
            and self.tables[-1] is other.tables[-1]
            and (self.start, self.first_row) == (other.start, other.first_row)
            and (self.angles is None) == (other.angles is None)
        )

    def cos_sin(self, length: int) -> CosSin:
        """`[B or 1, length, R or R/2]`, or with a row for each head. Views, unless padded."""
        cos, sin = narrow(self.tables, self.recipe.reads)
        per_channel = self.recipe.reads == "channels"
        return CosSin(self._rows(cos, length, 1.0), self._rows(sin, length, 0.0), per_channel)

    def _rows(self, table: Tensor, length: int, unturned: float) -> Tensor:
        letters, first = self.recipe.table_layout, self.first_row
        if "1" in letters:
            table = table.squeeze(letters.index("1"))
        if "b" not in letters:
            table = table[None]
        if "h" in letters:
            table = table.transpose(1, 2)
        spare = table.shape[1] - first - length
        if first < 0 or spare < 0:
            return F.pad(table, (0, 0) * (table.ndim - 2) + (-first, -spare), value=unturned)
        return table.narrow(1, first, length) if first or spare else table
