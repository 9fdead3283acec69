"""Which argument of an apply function is which."""

import inspect
import itertools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rope_triton.patching.probing import UnprovenError

# The options that choose between rotations, and the values to probe beside the default.
VARIANTS: dict[str, tuple[Any, ...]] = {
    "unsqueeze_dim": (0, 1, 2, -2),
    "sequence_dim": (1, 2),
    "use_real": (True, False),
    "use_real_unbind_dim": (-1, -2),
}
_TABLES = (re.compile(r"(\w+_)?cos"), re.compile(r"(\w+_)?sin"))
_ONE_ARGUMENT = re.compile(r"freqs(_cis?)?|rope|rotary_emb")  # complex, or (cos, sin)


class Signature(NamedTuple):
    """One or two tensors to rotate, then the tables, then options that have defaults."""

    names: tuple[str, ...]
    rotated: int  # how many tensors it rotates
    tables: tuple[int, ...]  # the places of cos and sin, or of the one argument that has both
    options: dict[str, Any]  # with their defaults
    chosen: tuple[str, ...]  # those of the options that are `VARIANTS`
    usual: tuple[Any, ...]  # and their defaults

    def variants(self) -> set[tuple[Any, ...]]:
        return {self.usual, *itertools.product(*(VARIANTS[name] for name in self.chosen))}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The tensors in order, and the variant. No tensors if any other option is set."""
        given = dict(zip(self.names, args, strict=False))
        given.update(kwargs)
        if len(given) != len(args) + len(kwargs):
            return None, None
        tensors = [given.pop(name, None) for name in self.names[: self.rotated + len(self.tables)]]
        for name, value in given.items():
            if name not in self.options or type(value) is not type(self.options[name]):
                return None, None
            if name not in self.chosen and value != self.options[name]:
                return None, None
        return tensors, tuple([given.get(name, self.options[name]) for name in self.chosen])


def read_signature(function: Callable[..., Any]) -> Signature:
    """Raises `UnprovenError`."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        raise UnprovenError("its signature cannot be read") from None
    parameters = [p for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]
    names = tuple(p.name for p in parameters)

    def places(*patterns: re.Pattern[str]) -> tuple[int, ...]:
        matches = [i for x in patterns for i, name in enumerate(names) if x.fullmatch(name)]
        return tuple(matches) if len(matches) == len(patterns) else ()

    tables = places(*_TABLES) or places(_ONE_ARGUMENT)
    rotated = min(tables, default=0)
    options = {p.name: p.default for p in parameters[rotated + len(tables) :]}
    if (
        rotated not in (1, 2)
        or max(tables) >= rotated + len(tables)
        or any(x is inspect.Parameter.empty for x in options.values())
    ):
        raise UnprovenError(f"it takes ({', '.join(names)}), not one or two tensors and tables")
    chosen = tuple(name for name in options if name in VARIANTS)
    return Signature(names, rotated, tables, options, chosen, tuple(options[x] for x in chosen))
