"""Which tensors a backward pass will read through saved-tensor hooks.

Autograd checks no version of those, and once the hooks have ended, torch keeps no trace of them
that a call could find. So importing this module makes `saved_tensors_hooks` take notes, in the
whole process. What the hooks pack and unpack is unchanged.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from rope_triton._core.modes import PLAIN_TYPES
from rope_triton._core.torch_private import has_memory

# By id. Each saved tensor holds its pack hook, so an entry lasts until its graph is freed.
notes: dict[int, weakref.WeakSet[torch.UntypedStorage]] = {}


def is_saved(x: Any) -> bool:
    return _has_storage(x) and any(x.untyped_storage() in seen for seen in list(notes.values()))


def _has_storage(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.layout == torch.strided and has_memory(x)


def _noting(pack: Any) -> Any:
    seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @functools.wraps(pack)
    def noting_pack(x: Tensor) -> Any:
        if not torch.compiler.is_compiling() and _has_storage(x):
            seen.add(x.untyped_storage())
        return pack(x)

    notes[id(seen)] = seen
    weakref.finalize(noting_pack, notes.pop, id(seen))
    return noting_pack


_enter = saved_tensors_hooks.__enter__


@functools.wraps(_enter)
def _enter_noting(self: Any) -> Any:
    pack = self.pack_hook
    # Checkpointing keeps no tensor, and the compiler inlines hooks that are graphs.
    if (
        torch.compiler.is_compiling()
        or type(self).__module__ == "torch.utils.checkpoint"
        or isinstance(pack, torch.fx.GraphModule)
    ):
        return _enter(self)
    self.pack_hook = _noting(pack)
    try:
        return _enter(self)
    finally:
        self.pack_hook = pack


saved_tensors_hooks.__enter__ = _enter_noting  # type: ignore[method-assign]
