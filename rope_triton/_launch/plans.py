"""Check and prepare a call once; later calls run the few lines of Python that this leaves.

A plan holds for any token count, batch size, table length or stride. Its lines repeat every
comparison that the checks made, allocate the results, and launch.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rope_triton._core import checks, layouts, memory, results, torch_private
from rope_triton._core.call import DEFAULTS, NEW, OPTIONS, Call, Tensors
from rope_triton._core.symbols import Script, code_of
from rope_triton._eager import backend as eager_backend
from rope_triton._launch import backend, sums
from rope_triton._launch.binding import Binding, bind
from rope_triton._launch.stand_ins import require_alike, standing_in

MOST_OPTION_SETS = 2048
MOST_PLANS = 256  # for each of those

_backend_setting = torch_private.environment_reader(backend.VARIABLE)


@dataclass(slots=True)
class Plan:
    # Takes a packed call, and returns its results; or None, having written nothing, if it is
    # another plan's. Autograd sees only the version counters. `run.__doc__` is its source.
    run: Callable[[Tensors, tuple[Any, ...], int], Any]
    recognises: Callable[[Tensors, tuple[Any, ...]], Any]  # its first lines: all but the sizes
    requires_grad: bool  # some operand does
    writes: bool  # into the caller's tensors
    tape: Any = None  # the autograd layer's, made on its first use


known: dict[tuple[Any, ...], tuple[Plan, ...]] = {}  # by options, the newest first
_lock = threading.Lock()


def run(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Any:
    """For options that have passed `check_types`."""
    for plan in known.get(options, ()):
        if (found := plan.run(tensors, options, offset)) is not None:
            return found
    return run_new(tensors, options, offset)[1]


def run_new(tensors: Tensors, options: tuple[Any, ...], offset: int) -> tuple[Plan, Any]:
    plan = _make(tensors, options, offset)
    with _lock:
        if len(known) >= MOST_OPTION_SETS:
            known.clear()
        known[options] = (plan, *known.get(options, ()))[:MOST_PLANS]
    found = plan.run(tensors, options, offset)
    assert found is not None, plan.run.__doc__
    return plan, found


def _make(tensors: Tensors, options: tuple[Any, ...], offset: int) -> Plan:
    real = Call.unpack(tensors, options, offset)
    checks.check_types(real)
    memory.check_storages(real)

    script = Script()
    distinct = require_alike(script, tensors, options)
    recognises = script.function("tensors, options", "True")
    call = standing_in(script, distinct, tensors, options, offset)
    script.require(f"{script.constant(_backend_setting)}() == {_backend_setting()!r}")
    checks.check_packed(call)
    call, v = results.unpacked(call)
    for x in (call.q, call.k):  # early, so that another model's call soon moves on
        if x is not None and x.ndim == len(call.layout):
            int(layouts.sizes(x, call.layout)[2])
    checks.check_shapes(call)
    memory.check_writes(call, v)
    call, returned = results.with_results(call, v)

    ending = code_of(returned)
    requires_grad = any(x is not None and x.requires_grad for x in tensors)
    uses_kernel = backend.uses_kernel(call.q.device)
    if call.q_grad is not None:
        binding, partial_sums, totals = sums.fit_with_sums(bind(call), call)
        _add_launch(script, binding, call)
        add_up = f"{script.constant(totals)}(tensors, options, offset, {code_of(partial_sums)})"
        ending += f" + {add_up}"
    elif uses_kernel:
        _add_launch(script, bind(call), call)
    elif call.q.device.type != "meta":
        _add_eager_run(script, call, requires_grad)
    if written := real.written():
        script.add(
            f"{script.constant(torch.autograd.graph.increment_version)}(({', '.join(written)},))"
        )
    return Plan(
        script.function("tensors, options, offset", ending),
        recognises,
        requires_grad,
        real.job != NEW,
    )


def _add_launch(script: Script, binding: Binding, call: Call) -> None:
    if binding.tensors:
        from rope_triton._launch import launchers  # imports Triton

        launchers.add_launch(script, binding, call)


def _add_eager_run(script: Script, call: Call, requires_grad: bool) -> None:
    options = {field: x for field in OPTIONS if (x := getattr(call, field)) != DEFAULTS[field]}
    fields = [f"{field}={x.code}" for field, x in call.operands().items()]
    fields += [f"{field}={script.constant(x)}" for field, x in options.items()]
    whole = f"{script.constant(Call)}({', '.join(fields)}, offset=offset)"
    execute = torch.no_grad()(eager_backend.execute) if requires_grad else eager_backend.execute
    script.add(f"{script.constant(execute)}({whole}, may_read=True)")
