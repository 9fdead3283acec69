"""Hold one call of a norm module against its proof."""

from typing import Any

import torch
from torch import nn

from rope_triton._core.modes import PLAIN_TYPES
from rope_triton._core.torch_private import has_hooks
from rope_triton._core.validators import ACTIVATIONS, MAX_HEAD_DIM, MAX_NORMED_TOKEN
from rope_triton.patching import foreign
from rope_triton.patching.launching import reaches_kernel
from rope_triton.patching.norm_probe import ATTRIBUTE, held
from rope_triton.patching.pending import Pending, StandIn, finish, fits_the_kernel
from rope_triton.patching.report import FUSED, NO_KERNEL, UNPROVEN_SHAPES
from rope_triton.patching.rotating import is_autocast_to


def defer_norm(module: Any, x: Any) -> tuple[Pending | None, str]:
    """A stand-in for what the module returns, or None; and the call's outcome, if it counts."""
    if (reason := why_not_fused(module)) is not None:
        return None, "" if isinstance(module, nn.Identity) else reason
    is_deferred = isinstance(x, StandIn)
    like = x.x if is_deferred else x
    if type(like) not in PLAIN_TYPES:
        return None, "the norm's input is no plain tensor"
    _, eps, offset, center, width, promotes, holds = getattr(module, ATTRIBUTE)
    shape, dtype, device = x.shape, like.dtype, like.device
    weight, bias = held(module, "weight"), held(module, "bias")
    if (weight is not None, bias is not None) != holds:
        return None, "the norm has gained or lost a weight or a bias"
    if dtype not in ACTIVATIONS:
        return None, f"q is {dtype}"
    if not (fits_the_kernel(like) and 0 < shape[-1] == (width or shape[-1]) <= MAX_NORMED_TOKEN):
        return None, UNPROVEN_SHAPES

    head_dim = 0
    for parameter in (weight, bias):
        if parameter is None:
            continue
        if type(parameter) not in PLAIN_TYPES or parameter.device != device:
            return None, "the norm's weight is no plain tensor on its input's device"
        if parameter.dtype is not dtype and not (
            parameter.dtype is torch.float32 and (not promotes or is_autocast_to(dtype, device))
        ):
            return None, "the norm would return another dtype than its input's"
        if parameter.shape != (width,):
            if parameter.shape != shape[-2:] or shape[-1] > MAX_HEAD_DIM:
                return None, UNPROVEN_SHAPES
            head_dim = -2

    turn = None
    if is_deferred:
        is_rotation = isinstance(x, Pending) and x.norm is None
        if is_rotation and (not head_dim or x.turn.recipe.layout[head_dim] == "h"):
            x, turn = like, x.turn
        else:
            x = finish(x)[0]
    kind = getattr(module, eps) if type(eps) is str else eps, offset, center, turn is not None
    result = Pending(x, (weight, bias, shape[-1], kind), turn, head_dim)
    return result, FUSED if reaches_kernel(device) else NO_KERNEL


def why_not_fused(module: Any) -> str | None:
    """What keeps the kernel from taking any call of a norm."""
    proof = getattr(module, ATTRIBUTE, None)
    if proof is None or type(module).forward is not proof.forward:
        return "the module is no proven norm"
    if has_hooks(module):
        return "the norm has hooks"
    if not foreign.keeps_its_forward(module):
        return "something has wrapped the norm's forward, as offloading does"
    if "parametrizations" in module._modules:
        return "the norm's weight is parametrized"
    return None
