"""Wrap a global apply function, so that any caller's tagged tables reach the kernel."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from rope_triton.patching import foreign, replacements, source
from rope_triton.patching.discovery import Site
from rope_triton.patching.function_probe import Proof, probe_function
from rope_triton.patching.launching import Work, launch
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.replacements import unwrapped
from rope_triton.patching.report import COMPILER_WINS, ROTATIONS
from rope_triton.patching.rotating import is_proven, match
from rope_triton.patching.tag import ATTRIBUTE
from rope_triton.patching.tracing import kernel_wins


def prove(site: Site) -> Proof:
    """Raises `UnprovenError`."""
    if "." in site.name:
        return probe_function(_from_source(site))._replace(function=None)
    try:
        function = getattr(importlib.import_module(site.module), site.name)
    except (ImportError, AttributeError):  # a method may import it only where it is installed
        raise UnprovenError("it cannot be imported") from None
    if isinstance(function, nn.Module):  # the `kernels` package makes one of the function
        proof = probe_function(MethodType(type(function).forward, function))
        return proof._replace(function=function)
    function = unwrapped(function)
    return probe_function(_from_source(site) if foreign.is_ligers(function) else function)


@functools.cache
def _from_source(site: Site) -> Callable[..., Any]:
    """A function that is defined inside a method, or one that Liger has replaced."""
    scope = vars(sys.modules[site.module])
    return source.find(scope.get("__file__", ""), site.name).function(scope)


def wrap(site: Site, proof: Proof, user: object) -> None:
    """Keep the function wrapped until `user` is released."""
    owner = sys.modules[site.module]
    function = getattr(owner, site.name)
    if not is_proven(function, proof):
        return
    if isinstance(function, nn.Module):  # which `kernels` knows by identity
        place = function, "__class__"
        replacements.hold(place, lambda cls: _calling(cls, _wrapper(function.forward, proof)), user)
    else:
        replacements.hold((owner, site.name), lambda own: _wrapper(unwrapped(own), proof), user)


def _calling(cls: type, dispatcher: Callable[..., Any]) -> type:
    """A class for that one module. Wrapping its `forward` would add `Module.__call__`'s time."""
    members = {
        "__module__": cls.__module__,
        "__call__": lambda _, *args, **kwargs: dispatcher(*args, **kwargs),
        "__new__": lambda _: cls(),  # `kernels` makes each layer's own copy from this one's type
    }
    return type(cls.__name__, (cls,), members)


def _wrapper(original: Callable[..., Any], proof: Proof) -> Callable[..., Any]:
    at = proof.signature.tables[0]
    name = proof.signature.names[at]

    @functools.wraps(original)
    def dispatcher(*args: Any, **kwargs: Any) -> Any:
        tag = getattr(args[at] if len(args) > at else kwargs.get(name), ATTRIBUTE, None)
        if tag is None:
            return original(*args, **kwargs)
        q, k, turn, outcome = match(proof, args, kwargs)
        if turn is not None and is_compiling() and not kernel_wins(Work(q, None, turn)):
            turn, outcome = None, COMPILER_WINS
        tag.report.count(ROTATIONS, outcome)
        if turn is None:
            return original(*args, **kwargs)
        keys = None if k is None else Work(k, None, turn)
        rotated = launch(turn.recipe.layout, Work(q, None, turn), keys, None, None)
        return rotated[0] if k is None else rotated

    dispatcher._rope_triton_wraps = dispatcher, original  # type: ignore[attr-defined]
    return dispatcher
