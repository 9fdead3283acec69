"""Where flash-attn's in-place calls must return new tensors instead."""

import torch
from torch import Tensor

from rope_triton._core import torch_private


def is_unsafe_in_graph(x: Tensor) -> bool:
    """A compiled call cannot catch `UnsafeWriteError`, so it has to ask first."""
    return (
        torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and torch.ops.rope_triton.forbids_writes(x).numel() > 0
    )


def may_be_rotated_already(x: Tensor) -> bool:
    """A reentrant checkpoint's first pass, with autograd off, wrote into its own inputs."""
    if torch_private.backward_pass_id() < 0 or not torch_private.base_of(x).is_leaf:
        return False
    hooks = torch_private.saved_tensor_hooks()  # the other kind of checkpoint has its own
    return hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint"


def _forbids_writes(x: Tensor) -> Tensor:
    """Dynamo shows a traced tensor's history only to an op, and reads back only a shape."""
    base = torch_private.base_of(x)
    is_forbidden = base.is_leaf or (base is not x and torch_private.is_restricted_view(x))
    return x.new_empty(int(is_forbidden))


torch.library.define("rope_triton::forbids_writes", "(Tensor x) -> Tensor")
torch.library.impl("rope_triton::forbids_writes", "CompositeImplicitAutograd", _forbids_writes)
