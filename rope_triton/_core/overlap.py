"""Whether strided views share memory.

Views of one packed projection interleave, so comparing address ranges is not enough. The usual
layouts take a few comparisons. For the others: two elements coincide when a sum of strides, each
times a bounded integer, hits a target, and a search finds such a sum, largest stride first.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from rope_triton._core.symbols import apply, named, peek

type Term = tuple[int, int, int]  # a stride, and the least and greatest multiple of it
SEARCH_LIMIT = 100_000  # past this many steps, the views count as overlapping


class Region(NamedTuple):
    """The memory of a tensor that is not empty."""

    start: Any
    end: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    element_size: int

    @staticmethod
    def at(start: Any, shape: Any, strides: Any, element_size: int) -> "Region":
        end = named(start + _extent(zip(shape, strides, strict=True)) * element_size)
        return Region(start, end, tuple(shape), tuple(strides), element_size)

    def extent_below(self, period: int) -> Any:
        """In bytes, of the dimensions that take shorter steps than that."""
        dims = zip(self.shape, self.strides, strict=True)
        inner = [dim for dim in dims if peek(dim[1]) * self.element_size < period]
        return named(_extent(inner) * self.element_size)


def _extent(dims: Iterable[tuple[Any, Any]]) -> Any:
    terms = [(size - 1) * stride for size, stride in dims]
    return sum(sorted(terms, key=lambda term: not isinstance(term, int)), 1)  # constants fold


def geometry(x: Any) -> tuple[Any, ...]:
    """The arguments of `Region.at`."""
    return x.data_ptr(), x.shape, x.stride(), x.element_size()


def memory_order(x: Any) -> list[int]:
    """The dimensions from the outermost in."""
    shape, strides = x.shape, x.stride()
    return sorted(range(len(shape)), key=lambda dim: (-peek(strides[dim]), peek(shape[dim]) == 1))


def is_nested(x: Any) -> Any:
    """Whether each dimension steps over all of the next. That also holds x to `memory_order`."""
    holds, extent = True, 1
    for dim in reversed(memory_order(x)):
        size, stride = x.shape[dim], x.stride()[dim]
        if peek(size) == 1 and not peek(stride >= extent):
            holds &= size == 1
        else:
            holds, extent = holds & (stride >= extent), stride * size
    return holds


def has_own_elements(x: Any) -> Any:
    return is_nested(x) or apply(_are_distinct, tuple(x.shape), tuple(x.stride()))


def are_apart(a: Region, b: Region) -> Any:
    disjoint = (a.end <= b.start) | (b.end <= a.start)
    if peek(disjoint):
        return disjoint
    for period in sorted({peek(stride) * a.element_size for stride in a.strides} - {0}):
        if peek(taking_turns := _take_turns(a, b, period)):
            return taking_turns | disjoint
    return disjoint | apply(_miss, b.start - a.start, *a[2:], *b[2:])


def _take_turns(a: Region, b: Region, period: int) -> Any:
    """Whether a and b each keep to their own part of every period, as q and k in one qkv do."""
    outer = [
        stride * x.element_size
        for x in (a, b)
        for stride in x.strides
        if peek(stride) * x.element_size >= period
    ]
    if len({peek(stride) for stride in outer}) == 1:
        common = named(outer[0])
        holds = functools.reduce(operator.and_, (x == common for x in outer), common > 0)
    else:
        common = named(apply(math.gcd, *outer))
        holds = common > 0
    gap = (b.start - a.start) % common
    return holds & (a.extent_below(period) <= gap) & (gap + b.extent_below(period) <= common)


def _are_distinct(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    steps = sorted((s, n - 1) for s, n in zip(strides, shape, strict=True) if n > 1)
    # Two different indices differ in some last dimension, and may differ in any before it.
    return not any(
        stride == 0 or _reachable([(stride, 1, last), *((s, -n, n) for s, n in steps[:i])], 0)
        for i, (stride, last) in enumerate(steps)
    )


def _miss(gap: int, *views: Any) -> bool:
    """Whether two views, each a shape, strides and an element size, share no byte."""
    terms = [(stride, 0, last) for stride, last in _byte_steps(*views[:3])]
    terms += [(stride, -last, 0) for stride, last in _byte_steps(*views[3:])]
    return not _reachable(terms, gap)


def _byte_steps(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int
) -> list[tuple[int, int]]:
    return [(1, size - 1), *((s * size, n - 1) for s, n in zip(strides, shape, strict=True))]


def _reachable(terms: list[Term], target: int) -> bool:
    merged: dict[int, tuple[int, int]] = {}
    for stride, least, most in terms:
        if stride:
            low, high = merged.get(stride, (0, 0))
            merged[stride] = (low + least, high + most)
    rest_low = sum(stride * low for stride, (low, _) in merged.items())
    rest_high = sum(stride * high for stride, (_, high) in merged.items())
    targets, work = {target}, 0
    for stride, (low, high) in sorted(merged.items(), reverse=True):
        rest_low -= stride * low
        rest_high -= stride * high
        remainders: set[int] = set()
        for left in targets:
            first = max(low, -((rest_high - left) // stride))
            multiples = range(first, min(high, (left - rest_low) // stride) + 1)
            work += len(multiples)
            if work > SEARCH_LIMIT:
                return True
            remainders.update(left - multiple * stride for multiple in multiples)
        targets = remainders
    return 0 in targets
