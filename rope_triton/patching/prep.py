"""What a patched attention layer does between its projections and attention."""

import contextlib
import weakref
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from rope_triton._core.modes import PLAIN_TYPES
from rope_triton._core.torch_private import has_hooks
from rope_triton._core.validators import ACTIVATIONS, MAX_HEAD_DIM, MAX_NORMED_TOKEN
from rope_triton.functions import uses_kernel
from rope_triton.patching import dispatcher, foreign, norm_probe, replacements
from rope_triton.patching.discovery import Method
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.launching import Norm
from rope_triton.patching.pending import Pending, StandIn, finish, fits_the_kernel, join
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.report import FUSED, NO_KERNEL, NORMS, ROTATIONS, PatchReport
from rope_triton.patching.rewriting import Rewritten, rewrite
from rope_triton.patching.rotating import is_autocast_to, match, outcome_of, turned

_rewritten: "weakref.WeakKeyDictionary[FunctionType, Rewritten]" = weakref.WeakKeyDictionary()


def rewritten(method: Method) -> Rewritten:
    """Raises `UnprovenError`."""
    function = method.function
    if function not in _rewritten:  # once, since its code will not be its source's any more
        _rewritten[function] = rewrite(function, owner_at=int(method.name == "__call__"))
    return _rewritten[function]


class Prep:
    """An attribute of the layer. It holds no reference to it, so copies of the model work as is."""

    def __init__(self, methods: Sequence[Method], report: PatchReport) -> None:
        self.methods, self.report = methods, report
        self.proofs: dict[str, Proof] = {}
        # A pickle may be loaded under another version of the library, whose code then stays its own.
        for method in methods:
            with contextlib.suppress(UnprovenError, KeyError):
                self._adopt(method)

    def _adopt(self, method: Method) -> None:
        found = rewritten(method)
        replacements.hold((method.function, "__code__"), lambda _: found.code, self)
        for key, site in found.sites.items():
            with contextlib.suppress(UnprovenError):
                self.proofs[key] = dispatcher.prove(site)

    def __reduce__(self) -> tuple[Any, ...]:
        return Prep, (self.methods, self.report)

    finish = staticmethod(finish)
    join = staticmethod(join)

    def rotate(self, key: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        proof = self.proofs.get(key)
        if proof is None:
            turn = "the function is no proven rotation"
        elif not dispatcher.is_proven(function, proof):
            turn = "something has replaced the function"
        else:
            q, k, turn = match(proof, args, kwargs)
            if q is not None:
                self.report.count(ROTATIONS, outcome_of(q, turn))  # type: ignore[arg-type]
                return turned(q, turn) if k is None else (turned(q, turn), turned(k, turn))  # type: ignore[arg-type]
        self.report.count(ROTATIONS, turn)
        return dispatcher.unwrapped(function)(*finish(*args), **kwargs)

    def norm(self, module: Any, x: Any) -> Any:
        after = isinstance(x, Pending) and x.norm is None
        if isinstance(x, StandIn) and not after:
            x = finish(x)[0]
        norm = _match_norm(module, x.x if after else x, after)
        if isinstance(norm, str):
            if hasattr(module, norm_probe.ATTRIBUTE) or not isinstance(module, nn.Identity):
                self.report.count(NORMS, norm)
            return module(finish(x)[0])
        self.report.count(NORMS, FUSED if uses_kernel(x.device) else NO_KERNEL)
        head_dim = -2 if norm.weight is not None and norm.weight.ndim == 2 else 0
        if not after:
            return Pending(x, norm, None, head_dim)
        if head_dim and x.turn.recipe.layout[head_dim] != "h":
            return Pending(finish(x)[0], norm, None, head_dim)
        return Pending(x.x, norm, x.turn, head_dim)


def why_not_fused(module: Any) -> str | None:
    """What keeps the kernel from taking any call of a norm."""
    proof = getattr(module, norm_probe.ATTRIBUTE, None)
    if proof is None or type(module).forward is not proof.forward:
        return "the module is no proven norm"
    if has_hooks(module):
        return "the norm has hooks"
    if not foreign.keeps_its_forward(module):
        return "something has wrapped the norm's forward, as offloading does"
    return None


def _match_norm(module: Any, x: Any, after: bool) -> Norm | str:
    """The norm of this call, or why the kernel cannot take it."""
    if (reason := why_not_fused(module)) is not None:
        return reason
    _, eps_name, offset, center, width, promotes = module._rope_triton_norm
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if type(x) not in PLAIN_TYPES or x.dtype not in ACTIVATIONS:
        return f"the norm's input is {x.dtype if type(x) in PLAIN_TYPES else 'no plain tensor'}"
    shape = x.shape
    if not fits_the_kernel(x) or shape[-1] != (width or shape[-1]) or not 0 < shape[-1] <= MAX_NORMED_TOKEN:
        return "the shapes are outside what was proven"
    for parameter in (weight, bias):
        if parameter is None:
            continue
        if type(parameter) not in PLAIN_TYPES or parameter.device != x.device:
            return "the norm's weight is no plain tensor on its input's device"
        if parameter.shape != shape[-parameter.ndim :] or (
            parameter.ndim == 2 and shape[-1] > MAX_HEAD_DIM
        ):
            return "the shapes are outside what was proven"
        if parameter.dtype is not x.dtype and not (
            parameter.dtype is torch.float32 and (not promotes or is_autocast_to(x))
        ):
            return "the norm would return another dtype than its input's"
    return Norm(weight, bias, shape[-1], (getattr(module, eps_name), offset, center, after))
