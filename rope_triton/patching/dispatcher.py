"""Wrap a global apply function, so that calls with tagged tables go to the kernel."""

import functools
import importlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rope_triton._core.validators import ACTIVATIONS, MAX_HEAD_DIM
from rope_triton.functions import apply_rope
from rope_triton.patching.discovery import Site
from rope_triton.patching.function_probe import Proof, probe_function
from rope_triton.patching.signature import LAYOUT_OPTION
from rope_triton.patching.tag import ATTRIBUTE, table_angles


@dataclass
class _Wrapping:
    function: Callable[..., Any]  # the model's own
    before: object  # what its place held
    after: object
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


_wrappings: dict[tuple[object, str], _Wrapping] = {}


def prove(site: Site) -> Proof:
    """Raises `UnprovenError`."""
    place, function = _locate(site)
    wrapping = _current(place)
    return probe_function(function if wrapping is None else wrapping.function)


def acquire(site: Site, user: object) -> None:
    """Keep the function wrapped until `user` releases it. Raises `UnprovenError`."""
    place, function = _locate(site)
    wrapping = _current(place)
    if wrapping is None:
        before, dispatcher = getattr(*place), _make_dispatcher(function, prove(site))
        after = _calling(before, dispatcher) if place[1] == "__class__" else dispatcher
        wrapping = _wrappings[place] = _Wrapping(function, before, after)
        setattr(*place, after)
    wrapping.users.add(user)


def release(site: Site, user: object) -> None:
    place, _ = _locate(site)
    wrapping = _current(place)
    if wrapping is not None:
        wrapping.users.discard(user)
        if not wrapping.users:
            setattr(*place, wrapping.before)
            del _wrappings[place]


def _locate(site: Site) -> tuple[tuple[object, str], Callable[..., Any]]:
    """The object and attribute to replace, and the function behind them."""
    owner = importlib.import_module(site.module)
    function = getattr(owner, site.name)
    # The `kernels` package turns the function into a module, which it knows by identity.
    if isinstance(function, nn.Module):
        return (function, "__class__"), function.forward
    return (owner, site.name), function


def _calling(cls: type, dispatcher: Callable[..., Any]) -> type:
    """A class for that one module. Wrapping its `forward` would add `Module.__call__`'s time."""
    members = {
        "__module__": cls.__module__,
        "__call__": lambda _, *args, **kwargs: dispatcher(*args, **kwargs),
        "__new__": lambda _: cls(),  # `kernels` makes each layer's own copy from this one's type
    }
    return type(cls.__name__, (cls,), members)


def _current(place: tuple[object, str]) -> _Wrapping | None:
    """None too where another library has since put its own function in our place."""
    wrapping = _wrappings.get(place)
    return wrapping if wrapping and getattr(*place) is wrapping.after else None


def _make_dispatcher(original: Callable[..., Any], proof: Proof) -> Callable[..., Any]:
    signature, recipes = proof
    count, has_k = signature.tensor_count, signature.rotated == 2
    cos_at, sin_at = signature.tables[0], signature.tables[-1]
    usual_variant = signature.options.get(LAYOUT_OPTION)

    # One function, since it runs in every layer and each Python call shows in the host time.
    @functools.wraps(original)
    def dispatcher(*args: Any, **kwargs: Any) -> Any:
        tensors, variant = args, usual_variant
        if kwargs or len(args) != count:
            tensors, variant = signature.bind(args, kwargs)
        tag = None if tensors is None else getattr(tensors[cos_at], ATTRIBUTE, None)
        if tag is None:
            return original(*args, **kwargs)

        form, width, partner, version, freqs, positions, scale, axes = tag
        q, cos, sin = tensors[0], tensors[cos_at], tensors[sin_at]
        k, compiling = tensors[1] if has_k else q, is_compiling()
        if (
            (sin is not partner and sin_at != cos_at)
            or not (compiling or version is None or version == cos._version + sin._version)
            or not (isinstance(q, Tensor) and isinstance(k, Tensor))
        ):
            return original(*args, **kwargs)

        shape, k_shape, table_shape, dtype = q.shape, k.shape, cos.shape, q.dtype
        recipe = recipes.get((form, len(table_shape), len(shape), variant))
        if recipe is None or len(k_shape) != len(shape):
            return original(*args, **kwargs)

        layout, token_dim, pairing, per_row, wide_heads, turns_last, promotes = recipe
        head_dim = shape[-1]
        if (
            shape[token_dim] == k_shape[token_dim] == table_shape[-2]
            and shape[0] == k_shape[0]
            and (
                len(table_shape) == 2
                or table_shape[0] == 1
                or (per_row and table_shape[0] == shape[0])
            )
            and k_shape[-1] == head_dim <= MAX_HEAD_DIM
            and (head_dim == width or (wide_heads and head_dim > width))
            and dtype is k.dtype
            and dtype in ACTIVATIONS
            and (not promotes or cos.dtype is dtype or _may_keep_dtype(q, cos))
            and q.device == cos.device
        ):
            if compiling:  # no version counter shows an edit in place here, so read the tables
                freqs, positions, scale, axes = table_angles((cos, sin), form)
            rotated = apply_rope(
                q, k if has_k else None, freqs, positions, layout=layout, pairing=pairing,
                rotary_start=head_dim - width if turns_last else 0, scale=scale, axes=axes,
            )  # fmt: skip
            return rotated if has_k else rotated[0]
        return original(*args, **kwargs)

    return dispatcher


def _may_keep_dtype(q: Tensor, cos: Tensor) -> bool:
    """The model would return q in the wider dtype, but under autocast attention rounds it back."""
    if torch.promote_types(q.dtype, cos.dtype) == q.dtype:
        return True
    device = q.device.type
    return (
        device != "meta"
        and torch.is_autocast_enabled(device)
        and torch.get_autocast_dtype(device) == q.dtype
    )
