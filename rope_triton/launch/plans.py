"""Check and prepare a call once for each signature; later calls only look their plan up.

Reading a tensor's shape, strides, dtype and device from Python costs more than a launch. So the
plans used last are found by `recall`, through one call to the C++ guards of `torch.compile`.
"""

import operator
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from rope_triton import checks, modes, torch_backend, writes
from rope_triton.call import READ_SINGLY, Operands, Options, Settings, Tensors
from rope_triton.launch import backend, outputs, tiles
from rope_triton.launch.placeholders import Launcher

MOST_PLANS = 8192
MOST_RECENT = 4  # for each set of options

# `os.environ.get` would cost a tenth of a decode call; the dict behind it costs nothing.
_environment = os.environ._data  # type: ignore[attr-defined]
_BACKEND_KEY = os.environ.encodekey(backend.VARIABLE)
_increment_version = torch._C._increment_version


@dataclass(slots=True)
class Plan:
    launch: Launcher
    least_offset: int
    most_offset: int
    neighbours: list[writes.Neighbours]
    written: Callable[[Tensors], Any] | None
    aligned: list[int]  # of the operands that are present; empty unless they all start on 16 bytes

    def run(self, tensors: Tensors, settings: Settings, offset: int) -> None:
        addresses = []
        for x in tensors:  # in Python 3.11, a comprehension costs a call
            if x is not None:
                addresses.append(x.data_ptr())
        for i in self.aligned:
            if addresses[i] & 15:  # the one thing that the guards do not compare
                return _look_up(tensors, settings)[0].run(tensors, settings, offset)
        if not self.least_offset <= offset <= self.most_offset:
            checks.check_offset(Operands(*tensors), Options(*settings), offset)
        for pair in self.neighbours:
            gap = addresses[pair.second] - addresses[pair.first]
            if pair.least_gap < gap < pair.most_gap and gap != pair.safe_gap:
                writes.check_apart(Operands(*tensors), pair, gap)
        self.launch(tensors, addresses, offset)
        if self.written:
            _increment_version(self.written(tensors))
        return None


@dataclass(slots=True)
class Recent:
    # Compares types, dtypes, devices, shapes, strides, `requires_grad`, and the dispatch keys of
    # both the tensors and the thread, which cover tracing and `torch.func`.
    matches: Callable[..., bool]
    given: Callable[[Tensors], Tensors]
    requires_grad: bool
    plan: Plan
    outputs: outputs.Outputs | None  # None: the caller passes all the tensors


_plans: dict[tuple[Any, ...], Plan] = {}
_recent: dict[tuple[Any, ...], tuple[Recent, ...]] = {}


def recall(tensors: Tensors, settings: Settings, allocates: bool = False) -> Recent | None:
    """A recent call like this one. Its tensors are plain, and no tracer or transform is active."""
    count = 0
    for x in tensors:
        if x is not None:
            count += 1
    try:
        key = (settings, _environment.get(_BACKEND_KEY), len(tensors), count, allocates)
        candidates = _recent.get(key, ())
    except TypeError:
        return None
    for recent in candidates:
        if recent.matches(*recent.given(tensors)):
            return None if modes.hidden_from_guards() else recent
    return None


def execute(tensors: Tensors, settings: Settings, offset: int) -> None:
    """Write the call's outputs, unseen by autograd but for the version counters."""
    if recent := recall(tensors, settings):
        plan = recent.plan
    else:
        plan, may_recall = _look_up(tensors, settings)
        if may_recall:
            _make_recent(plan, tensors, settings, None)
    plan.run(tensors, settings, offset)


def execute_new(
    inputs: Tensors, settings: Settings, offset: int, recent: Recent | None = None
) -> tuple[Tensor, Tensor | None]:
    """`execute` into new tensors. `recent` spares the search, if the caller has made it."""
    if recent := recent or recall(inputs, settings, True):
        plan, new = recent.plan, recent.outputs.allocate()  # type: ignore[union-attr]
    else:
        q, k = inputs[:2]
        new = torch.empty_like(q), None if k is None else torch.empty_like(k)
        plan, may_recall = _look_up(inputs + new, settings)
        if may_recall and modes.all_plain(new):
            _make_recent(plan, inputs, settings, outputs.like(*new))
    plan.run(inputs + new, settings, offset)
    return new


def _look_up(tensors: Tensors, settings: Settings) -> tuple[Plan, bool]:
    """The call's plan, and whether it is one to recall: seen before, and with aligned tensors."""
    signature = [settings, _environment.get(_BACKEND_KEY)]
    try:
        for x in tensors:
            if x is None:
                signature.append(None)
            else:
                signature += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
        plan = _plans.get(key := tuple(signature))
    except (AttributeError, TypeError, RuntimeError):
        checks.check_types(Operands(*tensors), Options(*settings))
        raise
    if plan is None:
        return _make_plan(key, Operands(*tensors), Options(*settings)), False
    return plan, bool(plan.aligned)


def _make_recent(
    plan: Plan, tensors: Tensors, settings: Settings, new: outputs.Outputs | None
) -> None:
    if modes.any_active() or not modes.all_plain(tensors):
        return
    given = operator.itemgetter(*(i for i, x in enumerate(tensors) if x is not None))
    present = given(tensors)
    matches = TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if matches(*present):  # it does not where one tensor is passed twice
        key = (settings, _environment.get(_BACKEND_KEY), len(tensors), len(present), bool(new))
        newest = Recent(matches, given, any(x.requires_grad for x in present), plan, new)
        _recent[key] = (newest, *_recent.get(key, ()))[:MOST_RECENT]


def forget() -> None:
    _plans.clear()
    _recent.clear()


def _make_plan(key: tuple[Any, ...], ops: Operands, options: Options) -> Plan:
    checks.check_call(ops, options)
    neighbours = writes.find_neighbours(ops)
    launch, final = _choose_launcher(ops, options)
    fields = [field for field, x in zip(ops._fields, ops, strict=True) if x is not None]
    vectors = [i for i, field in enumerate(fields) if field not in READ_SINGLY]
    is_aligned = not any(getattr(ops, fields[i]).data_ptr() & 15 for i in vectors)
    written = [Operands._fields.index(field) for field in ops.written]
    plan = Plan(
        launch,
        *checks.offset_bounds(ops, options),
        neighbours,
        # `itemgetter` gives a tuple only for two or more.
        operator.itemgetter(*(written if len(written) > 1 else [slice(1)])) if written else None,
        vectors if is_aligned else [],
    )
    if final:
        if len(_plans) >= MOST_PLANS:
            forget()
        _plans[key] = plan
    return plan


def _choose_launcher(ops: Operands, options: Options) -> tuple[Launcher, bool]:
    elements = tiles.token_count(ops, options.layout) * tiles.token_elements(ops, options.layout)
    if elements == 0 or ops.q.is_meta:
        return lambda *_: None, True
    if not backend.uses_kernel(ops.q.device):
        return lambda tensors, _, offset: torch_backend.execute(
            Operands(*tensors), options, offset
        ), True

    from rope_triton.launch import runtime, tuner  # imports Triton

    with runtime.on_device(ops.q.device):
        for field, x in zip(ops._fields, ops, strict=True):
            if x is not None and x.dtype in checks.FP8 and not runtime.supports_fp8(x.dtype):
                raise TypeError(
                    f"{checks.public_name(ops, field)} is {x.dtype}, "
                    f"which {runtime.device_name(x.device)} cannot convert to"
                )
        tile, final = tuner.choose_tile(ops, options)
        return tuner.launcher_for(tile, ops, options), final
