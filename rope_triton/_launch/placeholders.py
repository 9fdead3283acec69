"""Kernel arguments before a launch: each says what to compile for and where its value comes from.

Any other leaf of an argument is a compile-time constant.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

# Takes the token count, and a value for each of `variables`.
type Launcher = Callable[[int, tuple[Any, ...]], None]


@dataclass(frozen=True, slots=True, eq=False)
class Pointer:
    tensor: Any
    alignment: int  # bytes


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    value: Any
    kind: str = "i64"
    divisor: int = 1


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for i, branch in enumerate(tree):
        if isinstance(branch, tuple):
            yield from leaves(branch, (*path, i))
        else:
            yield (*path, i), branch


def variables(tree: Any) -> list[Pointer | Scalar]:
    """The compiled kernel's parameters, in order."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, (Pointer, Scalar))]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    branches = [map_leaves(change, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)
