"""A view that covers its base, as steps that can be taken of the base's gradient too."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from rope_triton._core.windows import Window


class Reshaping(NamedTuple):
    """A view of a whole base, as steps whose gradients are free; `as_strided`'s is a copy."""

    before: list[int] | None  # None: the step would change nothing
    shape: list[int] | None
    after: list[int] | None

    def take(self, x: Tensor) -> Tensor:
        if self.before:
            x = x.permute(*self.before)
        if self.shape:
            x = x.reshape(*self.shape)
        return x.permute(*self.after) if self.after else x

    def undo(self, x: Tensor, base: Window) -> Tensor:
        """From the view's shape back to the base's."""
        if self.after:
            x = x.permute(*map(self.after.index, range(len(self.after))))
        if not self.before:
            return x.reshape(*base.shape)
        x = x.reshape([base.shape[dim] for dim in self.before])
        return x.permute(*map(self.before.index, range(len(self.before))))


def reshaping(view: Window, base: Window) -> Reshaping | None:
    """How to take the view from any tensor of the base's shape, if it covers the base."""
    view_order, base_order = view.dense_order(), base.dense_order()
    if view.start or math.prod(view.shape) != math.prod(base.shape):
        return None
    if view_order is None or base_order is None:
        return None
    shape = [view.shape[dim] for dim in view_order]
    after = [view_order.index(dim) for dim in range(len(view_order))]
    return Reshaping(
        None if base_order == sorted(base_order) else base_order,
        None if shape == [base.shape[dim] for dim in base_order] else shape,
        None if after == sorted(after) else after,
    )


@functools.lru_cache(maxsize=16)
def packed_reshaping(q: Window, k: Window, base: Window, head_dim: int) -> Reshaping | None:
    """The same for the run of heads that starts with q, goes on with k, and covers the base."""
    q_heads, one_head = q.shape[head_dim], math.prod(q.heads(head_dim, 0, 1).shape)
    if not one_head or not q.heads(head_dim, q_heads, k.shape[head_dim]).same_elements(k):
        return None
    return reshaping(q.heads(head_dim, 0, math.prod(base.shape) // one_head), base)
