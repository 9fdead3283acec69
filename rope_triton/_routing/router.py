"""Send each call the cheapest way that is still right."""

from typing import Any

from torch import is_grad_enabled

from rope_triton._autograd.functions import with_history
from rope_triton._autograd.in_place import rotate_in_place
from rope_triton._core import checks, modes, torch_private, write_rules
from rope_triton._core.call import NEW, Call, Tensors
from rope_triton._core.torch_private import is_watched_past_guards
from rope_triton._core.write_rules import may_escape_versions
from rope_triton._eager import calls as eager
from rope_triton._launch import plans
from rope_triton._routing import ops, sharding


def route(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    """Run a packed call. Only plain tensors that nothing watches ever match a plan."""
    if not is_watched_past_guards():
        for plan in plans.candidates(options):
            if plan.writes and is_grad_enabled() and (plan.requires_grad or may_escape_versions()):
                continue
            if (found := plan.run(tensors, options, offset)) is not None:
                if plan.requires_grad and is_grad_enabled():
                    return with_history(plan, tensors, options, offset, found)
                return found

    if torch_private.is_watched() or not modes.all_plain(tensors):
        return _route_watched(Call.unpack(tensors, options, offset))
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


def _route_watched(call: Call) -> Any:
    checks.check_types(call)
    checks.check_packed(call)
    tensors = list(call.operands().values())
    if any(modes.is_dtensor(x) for x in tensors):
        return sharding.rotate(call, route)
    if torch_private.transforms_active(tensors):
        return eager.run(*call.pack())
    return ops.rotate(call) if call.job == NEW else ops.write(call)
