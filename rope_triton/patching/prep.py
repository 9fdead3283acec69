"""What a patched attention layer does between its projections and attention."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

from torch.compiler import is_compiling

from rope_triton.patching import dispatcher, replacements
from rope_triton.patching.discovery import Method
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.norming import defer_norm
from rope_triton.patching.pending import finish, join
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.replacements import unwrapped
from rope_triton.patching.report import NORMS, ROTATIONS, PatchReport
from rope_triton.patching.rewriting import Rewritten, rewrite
from rope_triton.patching.rotating import defer_rotation
from rope_triton.patching.tracing import TracedPrep

_rewritten: "weakref.WeakKeyDictionary[Any, Rewritten]" = weakref.WeakKeyDictionary()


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
        # A pickle may be loaded under another transformers, whose code then stays its own.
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

    def begin(self) -> Any:
        """What takes the calls of one run of the layer."""
        return TracedPrep(self.proofs, self.report) if is_compiling() else self

    finish = staticmethod(finish)
    join = staticmethod(join)

    def rotate(self, key: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, outcome = defer_rotation(self.proofs.get(key), function, args, kwargs)
        self.report.count(ROTATIONS, outcome)
        return unwrapped(function)(*finish(*args), **kwargs) if result is None else result

    def norm(self, module: Any, x: Any) -> Any:
        result, outcome = defer_norm(module, x)
        if outcome:
            self.report.count(NORMS, outcome)
        return module(finish(x)[0]) if result is None else result
