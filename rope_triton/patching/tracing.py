"""A patched layer under `torch.compile`, where Inductor fuses the model's own code too.

Whether the kernel makes fewer passes shows only once q and k are finished. So both ways are
traced until then, and the compiler drops the one whose result goes unused.
"""

from collections.abc import Sequence
from typing import Any

import torch

from rope_triton._core.torch_private import inductor_fuses_cat
from rope_triton.functions import uses_kernel
from rope_triton.patching import foreign
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.launching import Work
from rope_triton.patching.norming import defer_norm
from rope_triton.patching.pending import Joined, StandIn, finish, join
from rope_triton.patching.replacements import unwrapped
from rope_triton.patching.report import COMPILER_WINS, NORMS, ROTATIONS, PatchReport
from rope_triton.patching.rotating import defer_rotation


def kernel_wins(work: Any) -> bool:
    """A norm and a rotation take Inductor two kernels. One alone it fuses with what follows."""
    if not isinstance(work, (Work, Joined)) or not uses_kernel(work.x.device):
        return False
    first = work.parts[0] if isinstance(work, Joined) else work
    if not isinstance(first, Work) or first.turn is None:
        return False
    if first.turn.recipe.reads == "complex" or not inductor_fuses_cat(first.x.device):
        return True  # it cannot fuse the rotation at all
    return first.norm is not None


class BothWays(StandIn):
    """A stand-in, and the result of the model's own code, unless that is Liger's or the like."""

    __slots__ = ("calls", "ours", "own", "x")

    def __init__(self, ours: Any, own: Any, calls: tuple[int, ...]) -> None:
        self.ours, self.own, self.calls = ours, own, calls
        self.x = ours.x if isinstance(ours, StandIn) else ours

    @property
    def shape(self) -> torch.Size:
        return self.ours.shape  # type: ignore[no-any-return]

    def viewed(self, method: str, *args: Any) -> Any:
        own = None if self.own is None else getattr(self.own, method)(*args)
        return BothWays(getattr(self.ours, method)(*args), own, self.calls)


class TracedPrep:
    """Has the methods of `Prep`, for one run of a layer."""

    def __init__(self, proofs: dict[str, Proof], report: PatchReport) -> None:
        self.proofs, self.report = proofs, report
        self.uncounted: list[tuple[str, str] | None] = []

    def rotate(self, key: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        ours, outcome = defer_rotation(self.proofs.get(key), function, _ours(args), kwargs)
        if ours is None:
            self.report.count(ROTATIONS, outcome)
            return unwrapped(function)(*self.finish(*args), **kwargs)
        calls, own = self._note(ROTATIONS, outcome, args), None
        # A local function is the model's own, and torch 2.11 cannot trace its `__module__`.
        is_own = self.proofs[key].function is None or not foreign.is_ligers(function)
        if is_own and _has_own(args):
            own = unwrapped(function)(*_own(args), **kwargs)
        if isinstance(ours, tuple):
            q, k = (None, None) if own is None else own
            return BothWays(ours[0], q, calls), BothWays(ours[1], k, calls)
        return BothWays(ours, own, calls)

    def norm(self, module: Any, x: Any) -> Any:
        ours, outcome = defer_norm(module, _ours([x])[0])
        if ours is None:
            if outcome:
                self.report.count(NORMS, outcome)
            return module(self.finish(x)[0])
        is_plain = _has_own([x]) and not foreign.runs_a_kernel(module)
        own = type(module).forward(module, *_own([x])) if is_plain else None
        return BothWays(ours, own, self._note(NORMS, outcome, [x]))

    def join(self, parts: Sequence[Any], dim: int = 0) -> Any:
        if not any(isinstance(part, BothWays) for part in parts):
            return torch.cat(list(parts), dim)
        own = torch.cat(_own(parts), dim) if _has_own(parts) else None
        return BothWays(join(_ours(parts), dim), own, _calls(parts))

    def finish(self, *values: Any) -> Sequence[Any]:
        chosen = []
        for value in values:
            if isinstance(value, BothWays):
                wins = value.own is None or kernel_wins(value.ours)
                self._count(value.calls, wins)
                value = value.ours if wins else value.own
            chosen.append(tuple(self.finish(*value)) if type(value) is tuple else value)
        return finish(*chosen)

    def _note(self, kind: str, outcome: str, inputs: Sequence[Any]) -> tuple[int, ...]:
        self.uncounted.append((kind, outcome))
        return (*_calls(inputs), len(self.uncounted) - 1)

    def _count(self, calls: tuple[int, ...], wins: bool) -> None:
        for index in calls:
            if (call := self.uncounted[index]) is not None:
                self.uncounted[index] = None
                self.report.count(call[0], call[1] if wins else COMPILER_WINS)


def _ours(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([x.ours if isinstance(x, BothWays) else x for x in values])


def _own(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([x.own if isinstance(x, BothWays) else x for x in values])


def _has_own(values: Sequence[Any]) -> bool:
    return all(x.own is not None for x in values if isinstance(x, BothWays))


def _calls(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple([index for x in values if isinstance(x, BothWays) for index in x.calls])
