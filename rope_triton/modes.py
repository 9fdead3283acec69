"""Which of PyTorch's machinery is watching a call. Its private probes are gathered here."""

import functools

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rope_triton.call import Tensors

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_functorch_is_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_key = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_jit_is_tracing = torch._C._is_tracing
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
# Every in-place call asks these two, so no Python wraps them.
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
backward_pass_id = torch._C._current_graph_task_id  # -1 outside one


def any_active() -> bool:
    """Whether a launch on raw pointers might go behind the back of a transform or a tracer."""
    return (
        hidden_from_guards()
        or _functorch_is_active()
        or _jit_is_tracing()
        or _has_key(_PRE_DISPATCH)
    )


def hidden_from_guards() -> bool:
    """The part of `any_active` that `TensorGuards` can miss, selective checkpointing included."""
    return _dispatch_modes() > 0 or forward_ad._current_level >= 0


def transforms_active() -> bool:
    """`torch.func` or forward-mode AD, under which a custom op would give a zero tangent."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def all_plain(tensors: Tensors) -> bool:
    """Whether the tensors' memory holds their values: no subclass and no lazy negation."""
    return all(x is None or (type(x) in PLAIN_TYPES and not x.is_neg()) for x in tensors)


def is_batched_gradient(grad: Tensor | None) -> bool:
    """From `is_grads_batched=True`, which uses a vmap older than `torch.func`'s."""
    return (
        grad is not None and not torch.compiler.is_dynamo_compiling() and _is_legacy_batched(grad)
    )


def needs_grad(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_restricted_view(x: Tensor) -> bool:
    """A view that autograd forbids changing: one of several, or made with autograd off."""
    default = torch._C._autograd.CreationMeta.DEFAULT
    return x._base is not None and torch._C._autograd._get_creation_meta(x) != default


def producer_saved_through_hooks(x: Tensor) -> bool:
    saved = getattr(x.grad_fn, "_raw_saved_result", None)
    return getattr(saved, "unpack_hook", None) is not None


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
