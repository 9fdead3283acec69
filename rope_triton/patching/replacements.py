"""Replace an attribute of a global object for as long as any patched model needs that."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

type Place = tuple[Any, str]  # an object and its attribute


@dataclass
class _Replacement:
    before: Any
    after: Any
    users: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)


_replacements: dict[Place, _Replacement] = {}


def hold(place: Place, make: Callable[[Any], Any], user: object) -> None:
    """Unless it is replaced already, replace the value by `make(value)`."""
    known = _replacements.get(place)
    if known is None or getattr(*place) is not known.after:
        before = getattr(*place)
        fresh = _Replacement(before, make(before))
        fresh.users.update(known.users if known else ())
        known = _replacements[place] = fresh
        setattr(*place, known.after)
    known.users.add(user)


def release(user: object) -> None:
    for place, known in list(_replacements.items()):
        if user in known.users:
            known.users.remove(user)
            if not known.users:
                del _replacements[place]
                if getattr(*place) is known.after:  # or another library's value stays
                    setattr(*place, known.before)


def unwrapped(function: Any) -> Any:
    """The model's own function, beneath our dispatcher."""
    if isinstance(function, nn.Module):
        return function.forward
    # `functools.wraps` would copy this attribute to another's wrapper.
    dispatcher, original = getattr(function, "_rope_triton_wraps", (None, None))
    return original if dispatcher is function else function
