"""The position axis of each frequency, for families whose positions have several."""

from collections.abc import Callable, Sequence

from rope_triton import axes
from rope_triton._core.validators import MAX_AXES
from rope_triton.config.families import Family
from rope_triton.config.view import View, as_list, whole

# Vision encoders give each of this many axes an equal run of frequencies of its own.
AXIAL = {"image": 2, "video": 3}


def axial_counts(family: Family, rotary_dim: int) -> list[int] | None:
    count = AXIAL.get(family.axes or "")
    return None if count is None else [rotary_dim // 2 // count] * count


def read_axes(view: View, rotary_dim: int) -> tuple[int, ...] | None:
    family = view.family
    if family.axes is None:
        return None
    if counts := axial_counts(family, rotary_dim):
        return axes.sections(counts)
    return ORDERS[family.axes](view, rotary_dim // 2)


def _section(view: View) -> list[int]:
    given = as_list(*view.find("mrope_section"), most=MAX_AXES)
    counts = [whole("each of mrope_section", count, 0) for count in given]
    if len(counts) < 3:
        raise ValueError(f"mrope_section must have 3 entries, got {counts}. Pass axes=.")
    return counts


def _check_total(counts: Sequence[int], pairs: int) -> None:
    if sum(counts) != pairs:
        raise ValueError(
            f"mrope_section must add up to rotary_dim / 2 = {pairs}, got {counts}. "
            "Pass axes=, or axes=None for text alone."
        )


def _sections(view: View, pairs: int) -> tuple[int, ...]:
    counts = _section(view)
    _check_total(counts, pairs)
    return tuple(axis % 3 for axis in axes.sections(counts))


def _interleaved(view: View, pairs: int) -> tuple[int, ...]:
    """Time takes whatever height and width leave, so its own count is never read."""
    _, height, width, *_ = _section(view)
    height, width = min(height, (pairs + 1) // 3), min(width, pairs // 3)
    return axes.interleaved([pairs - height - width, height, width])


def _space_then_time(view: View, pairs: int) -> tuple[int, ...]:
    counts = _section(view)
    _check_total(counts, pairs)
    if len(counts) != 3 or counts[0] != counts[1]:
        raise ValueError(f"mrope_section must be [n, n, m], got {counts}. Pass axes=.")
    return (1, 2) * counts[0] + (0,) * counts[2]


def _alternating(view: View, pairs: int) -> tuple[int, ...]:
    return tuple(pair % 2 for pair in range(pairs))


ORDERS: dict[str, Callable[[View, int], tuple[int, ...]]] = {
    "sections": _sections,
    "interleaved": _interleaved,
    "space_then_time": _space_then_time,
    "alternating": _alternating,
}
