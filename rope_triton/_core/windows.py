"""Where a view lies in its base, so that the same view can be taken of another tensor."""

from typing import NamedTuple, cast

from torch import Tensor


class Window(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # elements from the base's start

    @staticmethod
    def of(view: Tensor, base: Tensor) -> "Window":
        # Inductor gets a view's own symbolic offset wrong, but takes a difference as traced.
        start = cast(int, view.storage_offset() - base.storage_offset())
        return Window(view.shape, view.stride(), start)

    def take(self, x: Tensor, x_start: int = 0) -> Tensor:
        """This view of x, which has the base's strides and `x_start` for its storage offset."""
        return x.as_strided(self.shape, self.strides, x_start + self.start)

    def heads(self, dim: int, first: int, count: int) -> "Window":
        shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])
        return Window(shape, self.strides, self.start + first * self.strides[dim])

    def same_elements(self, other: "Window") -> bool:
        strides = zip(self.shape, self.strides, other.strides, strict=True)
        return self[::2] == other[::2] and all(size == 1 or a == b for size, a, b in strides)

    def dense_order(self) -> list[int] | None:
        """The dimensions from outermost to innermost, if the elements leave no gap."""
        moving = [dim for dim, size in enumerate(self.shape) if size != 1]
        by_stride = iter(sorted(moving, key=lambda dim: -self.strides[dim]))
        order = [next(by_stride) if size != 1 else dim for dim, size in enumerate(self.shape)]
        extent = 1
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.strides[dim] != extent:
                return None
            extent *= self.shape[dim]
        return order
