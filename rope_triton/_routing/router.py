"""Send each call the cheapest way that is still right."""

from typing import Any

from torch import is_grad_enabled

from rope_triton._autograd.functions import with_history
from rope_triton._autograd.in_place import rotate_in_place
from rope_triton._core import checks, library, modes, torch_private, write_rules
from rope_triton._core.call import NEW, Call, Tensors
from rope_triton._core.torch_private import is_watched_past_guards
from rope_triton._core.write_rules import may_escape_versions
from rope_triton._eager import calls as eager
from rope_triton._launch import plans
from rope_triton._launch.plans import known
from rope_triton._routing import ops, sharding


def route(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    """Run a packed call. Only plain tensors that nothing watches ever match a plan."""
    if not is_watched_past_guards():
        try:
            candidates = known.get(options, ())
        except TypeError:  # making a plan will say which option is no good
            candidates = ()
        for plan in candidates:
            records = plan.requires_grad and is_grad_enabled()
            if plan.writes and (records or may_escape_versions()):
                if records and plan.recognises(tensors, options):
                    return rotate_in_place(tensors, options, offset, route, plan)
            elif (found := plan.run(tensors, options, offset)) is not None:
                return with_history(plan, tensors, options, offset, found) if records else found

    if torch_private.is_watched() or not modes.all_plain(tensors):
        return _route_watched(tensors, options, offset)
    if options[0] == NEW:
        plan, found = plans.run_new(tensors, options, offset)
        needs_history = plan.requires_grad and is_grad_enabled()
        return with_history(plan, tensors, options, offset, found) if needs_history else found
    if modes.needs_grad(tensors):
        return rotate_in_place(tensors, options, offset, route)
    call = Call.unpack(tensors, options, offset)
    checks.check_types(call)
    write_rules.check_write(call)
    return plans.run(tensors, options, offset)


def _route_watched(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    encoding = library.encode(tensors, options)
    if any(modes.is_dtensor(x) for x in tensors):
        return sharding.rotate(Call.unpack(tensors, options, offset), route)
    if torch_private.transforms_active(tensors):
        return eager.run(tensors, options, offset)
    if options[0] == NEW:
        return ops.rotate(tensors, encoding, offset)
    return ops.write(tensors, options, encoding, offset)
