"""When autograd allows a call to write into the caller's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import is_grad_enabled

from rope_triton._core import hooked, memory, modes, torch_private
from rope_triton._core.call import NEW, ROLES, WRITE, Call, Tensors
from rope_triton._core.torch_private import backward_pass_id, saved_tensor_hooks


class UnsafeWriteError(RuntimeError):
    """A write could give a wrong gradient. The same call into new tensors is always right."""


def refuse(reason: str, advice: str = "apply_rope") -> NoReturn:
    raise UnsafeWriteError(
        f"q and k cannot be rotated in place: {reason}. Nothing was written. "
        f"Use {advice} (or inplace=False), which moves the same bytes."
    )


def may_escape_versions() -> bool:
    """Whether `check_versions` has anything to look for."""
    return bool(hooked.notes) or (
        is_grad_enabled() and (saved_tensor_hooks() is not None or backward_pass_id() >= 0)
    )


def check_versions(written: Sequence[Any], with_autograd: bool) -> None:
    """Refuse where a write could escape autograd's version checks."""
    if with_autograd and saved_tensor_hooks() is not None:
        refuse("activation checkpointing or saved-tensor hooks turn autograd's checks off")
    if with_autograd and backward_pass_id() >= 0 and not all(x.requires_grad for x in written):
        refuse("a checkpoint is recomputing, and may have rotated the same frozen tensor before")
    if hooked.notes and any(map(hooked.is_saved, written)):
        refuse("an earlier operation saved one through hooks, which turn autograd's checks off")


def check_mutable(name: str, x: Any) -> Any:
    """Refuse what PyTorch's in-place ops refuse, but before the write. Returns x's base."""
    base = torch_private.base_of(x)
    if x.requires_grad and (base.is_leaf or base.dtype != x.dtype):
        refuse(f"{name} is a leaf that needs a gradient, or a view of one or of another dtype")
    if base is not x and torch_private.is_restricted_view(x):
        refuse(
            f"{name} is a view from split, chunk or unbind, or one made with autograd off",
            "apply_rope or apply_rope_qkv",
        )
    if torch_private.producer_saved_through_hooks(base):
        refuse(f"the operation that made {name} saved it through hooks")
    return base


def is_differentiable(call: Call) -> bool:
    """Of the calls that write, only `apply_rope_` has a backward pass."""
    return call.job == WRITE and call.q_out is None and call.k_cache is None


def check_write(call: Call, is_traced: bool = False) -> None:
    """Every refusal of a call that writes."""
    operands = call.operands()
    tensors = list(operands.values())
    if torch_private.transforms_active(tensors):
        refuse("a torch.func transform or forward-mode AD is active")
    learned = [field for field, x in operands.items() if x.requires_grad and is_grad_enabled()]
    if learned and not is_differentiable(call):
        kind = (
            "a call with out= has"
            if call.slots is None and call.k_cache is None
            else "the cache calls have"
        )
        raise RuntimeError(
            f"{call.name_of(learned[0])} needs a gradient, but {kind} no backward pass. "
            "Call under torch.no_grad(), or train with apply_rope."
        )
    if is_traced or torch.compiler.is_dynamo_compiling():  # a graph's inputs are checked as it runs
        return
    check_versions([operands[field] for field in call.written()], is_grad_enabled())
    for field in call.written():
        if field in learned or set(learned) - {"q", "k"}:
            check_mutable(field, operands[field])


def needs_activations(call: Call) -> bool:
    """Otherwise a call is linear in q and k alone, and its backward pass needs neither."""
    return call.normed or any(
        x.requires_grad
        for field, x in call.operands().items()
        if ROLES[field].learnable and field not in ("q", "k")
    )


def overwrite(call: Call, rotate: Callable[[Call], Tensors]) -> Tensors:
    """In place by way of copies. As with `mul_`, a backward pass may need the old values."""
    q, k = call.q, call.k
    if modes.all_plain(list(call.operands().values())) and not torch.compiler.is_compiling():
        memory.check_writes(call)
    if needs_activations(call):
        call = call.replace(q=q.clone(), k=None if k is None else k.clone())
    new_q, new_k = rotate(call.replace(job=NEW))
    k_was_frozen = k is not None and not k.requires_grad
    q.copy_(new_q)
    if k is not None:
        # Once q's copy gives their shared base a gradient, the old view passes for a leaf.
        (k.view_as(k) if k_was_frozen else k).copy_(new_k)
    return q, k
