"""What `patch` did, and what has become of the model's calls since."""

import uuid
import warnings
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_compiling

from rope_triton._core.torch_private import constant_result

ROTATIONS, NORMS = "rotations", "norms"
# The outcomes that are no reason for missing the kernel.
EXACT, TABLES, FUSED = "with the positions", "with the model's tables", "fused"
_TAKEN = (EXACT, TABLES, FUSED)
NO_KERNEL = "the PyTorch backend runs on this device"
UNPROVEN_SHAPES = "the shapes are outside what was proven"
COMPILER_WINS = "the compiler fuses the model's own code as well"
_MOST_CALLS = 4  # of one kind, in one layer

_reports: "weakref.WeakValueDictionary[str, PatchReport]" = weakref.WeakValueDictionary()


@dataclass(repr=False)
class PatchReport:
    """Print it, before the model has run or after.

    Attributes:
        patched: For each rotary module, apply function and norm, a few words on how.
        left_alone: For each of the others, why.
        calls: How often the model has called them, by kind and outcome.
        traced: Likewise for the calls in compiled graphs, which count once for each compilation.
        layers: How many attention layers are patched.
    """

    patched: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter, compare=False)
    traced: Counter[tuple[str, str]] = field(default_factory=Counter, compare=False)
    layers: int = 0

    def __post_init__(self) -> None:
        self._key, self._is_checked = uuid.uuid4().hex, False
        _reports[self._key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.clear()
        vars(self).update(state, _key=self._key)

    def clear(self) -> None:
        PatchReport.__init__(self)

    @property
    def kernel_calls(self) -> int:
        """How many calls of an apply function or of a norm took the kernel."""
        return sum(n for (_, outcome), n in (self.calls + self.traced).items() if outcome in _TAKEN)

    @property
    def other_calls(self) -> dict[str, int]:
        """How many did not, for each reason."""
        reasons: Counter[str] = Counter()
        for (_, outcome), count in (self.calls + self.traced).items():
            if outcome not in _TAKEN:
                reasons[outcome] += count
        return dict(reasons)

    def count(self, kind: str, outcome: str) -> None:
        """For the patched layers to call."""
        if is_compiling():
            _count_traced(self._key, kind, outcome)
            return
        self.calls[kind, outcome] += 1
        # A caller may bypass the model's hook, as PEFT's `generate` does.
        if not self._is_checked and self.calls[kind, outcome] > _MOST_CALLS * self.layers:
            self._check()

    def warn_if_idle(self, *_: Any) -> None:
        """A forward hook of the model."""
        if is_compiling():
            _check_traced(self._key)
        else:
            self._check()

    def _check(self) -> None:
        was_checked, self._is_checked = self._is_checked, True
        if not (was_checked or self.kernel_calls):
            reasons = "; ".join(self.other_calls) or "none of its patched layers has run"
            message = f"rope_triton: this patched model has not reached the kernel: {reasons}"
            warnings.warn(message, stacklevel=2)

    def __repr__(self) -> str:
        sections = {
            "Patched": [f"{name}: {how}" for name, how in self.patched.items()],
            "Left alone": [f"{name}: {why}" for name, why in self.left_alone.items()],
            "Calls so far": _lines(self.calls),
            "Calls in compiled graphs": _lines(self.traced),
        }
        return "\n".join(
            "\n  ".join((f"{title}:", *lines)) for title, lines in sections.items() if lines
        )


def _lines(calls: Counter[tuple[str, str]]) -> list[str]:
    return [
        f"{kind}: {count} took the kernel, {outcome}"
        if outcome in _TAKEN
        else f"{kind}: {count} did not take the kernel, because {outcome}"
        for (kind, outcome), count in sorted(calls.items())
    ]


# The compiler runs these as it traces. Were it to trace a count, each call would compile anew.


@constant_result
def _count_traced(key: str, kind: str, outcome: str) -> None:
    _reports[key].traced[kind, outcome] += 1


@constant_result
def _check_traced(key: str) -> None:
    _reports[key]._check()
