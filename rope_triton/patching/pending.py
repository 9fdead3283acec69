"""Stand-ins for a q or k whose norm or rotation has yet to run.

They live only in the local variables of a rewritten method, which uses nothing of them but the
members named below, and finishes them before any other use.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rope_triton._core import modes, torch_private
from rope_triton._core.validators import MAX_HEAD_DIM
from rope_triton.patching.launching import Work, common_layout, launch, launch_all
from rope_triton.patching.turn import Turn

METADATA = ("shape", "dtype", "device", "ndim", "size", "dim")
# These, and an index, give another stand-in where they can.
CASTS = ("to", "type_as")
_RESHAPES = ("reshape", "unflatten", "flatten", "unsqueeze", "squeeze", "contiguous")
VIEWS = ("transpose", "view", *_RESHAPES, *CASTS)


class StandIn:
    """Answers as its result would, and by default computes that for a view of it."""

    __slots__ = ()
    x: Tensor  # of the result's dtype and device

    @property
    def shape(self) -> torch.Size:
        return self.x.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.x.dtype

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def ndim(self) -> int:
        return self.x.ndim

    def dim(self) -> int:
        return self.x.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def viewed(self, method: str, *args: Any) -> Any:
        return getattr(finish(self)[0], method)(*args)

    def transpose(self, first: int, second: int) -> Any:
        return self.viewed("transpose", first, second)

    def __getitem__(self, index: Any) -> Any:
        return self.viewed("__getitem__", index)

    def view(self, *shape: Any) -> Any:
        # A norm's input may have gaps, unlike its result.
        return self.viewed("view" if isinstance(shape[0], torch.dtype) else "reshape", *shape)

    def reshape(self, *shape: Any) -> Any:
        return self.viewed("reshape", *shape)

    def unflatten(self, *args: Any) -> Any:
        return self.viewed("unflatten", *args)

    def flatten(self, *dims: int) -> Any:
        return self.viewed("flatten", *dims)

    def unsqueeze(self, dim: int) -> Any:
        return self.viewed("unsqueeze", dim)

    def squeeze(self, *dims: Any) -> Any:
        return self.viewed("squeeze", *dims)

    def contiguous(self) -> Any:
        return self.viewed("contiguous")

    def to(self, *args: Any) -> Any:
        return self if len(args) == 1 and args[0] is self.dtype else self.viewed("to", *args)

    def type_as(self, other: Tensor) -> Any:
        is_alike = other.dtype is self.dtype and other.device == self.device
        return self if is_alike else self.viewed("type_as", other)


class Pending(Work, StandIn):
    """Until it has a rotation, a view of it is that view of the norm's input."""

    __slots__ = ()

    def transpose(self, first: int, second: int) -> Any:
        x, heads = self.x, self.head_dim
        rank = x.ndim
        a, b = first % rank - rank, second % rank - rank
        if heads:
            heads = b if heads == a else a if heads == b else heads
        if self.turn is not None or a == -1 or b == -1 or heads == -4 or (heads == -3 == -rank):
            return finish(self)[0].transpose(first, second)
        return Pending(x.transpose(first, second), self.norm, None, heads)

    def viewed(self, method: str, *args: Any) -> Any:
        if self.turn is None and method in _RESHAPES:
            view = getattr(self.x, method)(*args)
            heads = self._head_dim_in(view.shape)
            if heads is not None and fits_the_kernel(view):
                return Pending(view, self.norm, None, heads)
        return getattr(finish(self)[0], method)(*args)

    def _head_dim_in(self, shape: torch.Size) -> int | None:
        """After a reshape. None if that mixes the channels of several norms."""
        own = self.x.shape
        if len(shape) < 3:
            return None
        if self.head_dim:
            is_kept = shape[self.head_dim :] == own[self.head_dim :] and len(shape) > -self.head_dim
            return self.head_dim if is_kept else None
        if shape[-1] == own[-1]:
            return 0
        return -2 if shape[-2] * shape[-1] == own[-1] else None

    def __getitem__(self, index: Any) -> Any:
        dim, span = _span(index, self.x.shape)
        if self.turn is not None or span is None or dim - self.x.ndim in (-1, self.head_dim):
            return finish(self)[0][index]
        return Part(self, dim, *span)

    def turned(self, turn: Turn) -> "Pending":
        return Pending(self.x, self.norm, turn, self.head_dim)


class Part(Pending):
    """Some tokens of another. The backward pass of a slice is dear, so `join` may undo it."""

    __slots__ = ("along", "begin", "end", "whole")

    def __init__(self, whole: Pending, along: int, begin: int, end: int) -> None:
        x = whole.x.narrow(along, begin, end - begin)
        Work.__init__(self, x, whole.norm, None, whole.head_dim)
        self.whole, self.along, self.begin, self.end = whole, along, begin, end

    def turned(self, turn: Turn) -> Pending:
        part = Part(self.whole, self.along, self.begin, self.end)
        part.turn = turn
        return part


class Joined(StandIn):
    """Streams of tokens, each with its own norm, that `torch.cat` is to join."""

    __slots__ = ("along", "parts", "x")

    def __init__(self, parts: Sequence[Any], along: int) -> None:
        self.parts, self.along = parts, along
        self.x = parts[0].x if isinstance(parts[0], Pending) else parts[0]

    @property
    def shape(self) -> torch.Size:
        sizes = list(self.x.shape)
        sizes[self.along] = sum([part.shape[self.along] for part in self.parts])
        return torch.Size(sizes)


def fits_the_kernel(x: Tensor) -> bool:
    return x.ndim == 3 or (x.ndim == 4 and x.shape[-1] <= MAX_HEAD_DIM)


def _span(index: Any, shape: torch.Size) -> tuple[int, tuple[int, int] | None]:
    """The one dimension that an index narrows, and to what."""
    slices = index if type(index) is tuple else (index,)
    if len(slices) > len(shape) or not all(type(x) is slice and x.step is None for x in slices):
        return 0, None
    dims = [i for i, x in enumerate(slices) if x.start is not None or x.stop is not None]
    if len(dims) != 1:
        return 0, None
    length, chosen = shape[dims[0]], slices[dims[0]]
    ends = (
        0 if chosen.start is None else chosen.start,
        length if chosen.stop is None else chosen.stop,
    )
    if not all(isinstance(end, (int, torch.SymInt)) for end in ends):
        return 0, None
    begin, end = (x + length if x < 0 else x for x in ends)
    return dims[0], (begin, end) if 0 <= begin < end <= length else None


def join(parts: Sequence[Any], dim: int = 0) -> Any:
    """`torch.cat`."""
    first = parts[0]
    along = dim % first.ndim
    alike = all(_can_join(first, part, along) for part in parts)
    if not (alike and any(isinstance(part, Pending) for part in parts)):
        return torch.cat(list(finish(*parts)), dim)
    if len(parts) == 2 and _are_the_whole(parts[0], parts[1], along):
        turning = parts[0] if parts[1].turn is None else parts[1]
        turn = turning.turn
        if (
            turn is not None
            and turn.recipe.token_dim == along
            and turn.covers(turning.shape[along])
        ):
            return turning.whole.turned(turn.after(-turning.begin))
    return Joined(parts, along)


def _can_join(first: Any, part: Any, along: int) -> bool:
    shape, own = first.shape, part.shape
    return (
        (isinstance(part, Pending) or type(part) is Tensor)
        and along < len(own) - 1 == len(shape) - 1
        and (part.dtype, part.device) == (first.dtype, first.device)
        and all(own[dim] == shape[dim] for dim in range(len(own)) if dim != along)
    )


def _are_the_whole(first: Any, second: Any, along: int) -> bool:
    """Whether two parts make up one stand-in, and at most one of them turns."""
    return (
        isinstance(first, Part)
        and isinstance(second, Part)
        and first.whole is second.whole
        and (first.along, second.along, first.begin, first.end) == (along, along, 0, second.begin)
        and second.end == first.whole.shape[along]
        and (first.turn is None or second.turn is None)
    )


def finish(*values: Any) -> Sequence[Any]:
    """The values, with a tensor for each stand-in among them or in a tuple among them."""
    if len(values) == 2 and type(values[0]) is Pending is type(values[1]):  # as most layers have
        layout = common_layout(*values)
        if layout is not None:
            return launch(layout, *values, None, None)

    works: list[Work] = []
    outs: list[Tensor | None] = []
    wholes = []
    for value in values:
        parts = value.parts if isinstance(value, Joined) else [value]
        whole, places = _places(value) if isinstance(value, Joined) else (None, [None])
        wholes.append(whole)
        for part, place in zip(parts, places, strict=True):
            if isinstance(part, Pending):
                works.append(part)
                outs.append(place)
            elif place is not None:
                place.copy_(part)

    done = launch_all(works, outs)
    results: list[Any] = []
    for value, whole in zip(values, wholes, strict=True):
        if isinstance(value, Joined):
            parts = [done.pop(0) if isinstance(part, Pending) else part for part in value.parts]
            results.append(torch.cat(parts, value.along) if whole is None else whole)
        elif isinstance(value, Pending):
            results.append(done.pop(0))
        else:
            results.append(tuple(finish(*value)) if type(value) is tuple else value)
    return results


def _places(joined: Joined) -> tuple[Tensor | None, Sequence[Tensor | None]]:
    """Without gradients, the kernel writes each part straight into the whole."""
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch_private.transforms_active([joined.x])
        or not modes.all_plain([joined.x])
    ):
        return None, [None] * len(joined.parts)
    whole = joined.x.new_empty(joined.shape)
    return whole, whole.split([part.shape[joined.along] for part in joined.parts], joined.along)
