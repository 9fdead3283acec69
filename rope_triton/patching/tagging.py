"""Hook one rotary module, so that its tables carry a `Tag`."""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rope_triton._core.torch_private import is_first_forward_hook
from rope_triton.patching import dispatcher, foreign, frequencies
from rope_triton.patching.discovery import Site
from rope_triton.patching.function_probe import Proof
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.report import PatchReport
from rope_triton.patching.table_probe import Tables, live_frequencies
from rope_triton.patching.tag import ATTRIBUTE, Tag


class Tagger:
    """A forward hook. It holds no reference to its module, so copies of the model work as is."""

    def __init__(
        self, tables: dict[str | None, Tables], sites: list[Site], report: PatchReport | None = None
    ) -> None:
        self.tables, self.sites, self.report = tables, sites, report or PatchReport()
        self.proofs: dict[Site, Proof] = {}
        for site in sites:
            # A pickle may be loaded under another transformers, whose function then stays its own.
            with contextlib.suppress(UnprovenError):
                self.proofs[site] = dispatcher.prove(site)
                dispatcher.wrap(site, self.proofs[site], self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tagger, (self.tables, self.sites, self.report)

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> Any:
        positions = args[1] if len(args) > 1 else kwargs.get("position_ids")
        layer_type = args[2] if len(args) > 2 else kwargs.get("layer_type")
        known = self.tables.get(layer_type)
        if known is None or not (
            isinstance(positions, Tensor) and foreign.keeps_its_forward(module)
        ):
            return output
        # A compiled graph reads the tables, whatever has made them.
        if not (is_compiling() or (_is_proven(module) and is_first_forward_hook(module, self))):
            return output
        tables: tuple[Tensor, ...] = (output,) if known.form == "complex" else output
        tables = tables[::-1] if known.sin_first else tables
        if tables[0].ndim not in known.ranks:
            return output

        tag = Tag(self.report, known.form)
        if not is_compiling():
            self._wrap_ligers()
            found = _exact_angles(
                known, tables[0], positions, *live_frequencies(module, layer_type)
            )
            if found is not None:
                tables = _with_version_counters(tables)
                tag = Tag(self.report, known.form, tables, found)
        tagged = tables[0].view_as(tables[0])  # the module may keep its own, and return it again
        setattr(tagged, ATTRIBUTE, tag)
        if known.form == "complex":
            return tagged
        return (tables[1], tagged) if known.sin_first else (tagged, tables[1])

    def _wrap_ligers(self) -> None:
        """Liger puts its function in the place of ours, as `Trainer` has it do."""
        for site, proof in self.proofs.items():
            if foreign.is_ligers(getattr(sys.modules[site.module], site.name)):
                dispatcher.wrap(site, proof, self)


def _with_version_counters(tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not tables[0].is_inference():
        return tables
    with torch.inference_mode(False):
        return tuple(x.clone() for x in tables)


def _exact_angles(
    known: Tables, cos: Tensor, positions: Tensor, freqs: Any, scale: Any
) -> tuple[Any, ...] | None:
    """Frequencies, positions, scale and axes; None where only the tables are proven."""
    if positions.ndim not in (2, 3) or cos.shape[:-1] != positions.shape[-2:] or cos.requires_grad:
        return None
    for count, axes in known.axes.items():
        if positions.ndim == 2 if count == 0 else positions.shape[:-2] == (count,):
            dtype = torch.float32 if positions.is_floating_point() else torch.int64
            positions = positions if axes is None else positions[: max(axes) + 1]
            # Copies, since backward reads them after LongRoPE or the caller may have changed them.
            return (
                freqs.detach().to(cos.device, torch.float32, copy=True),
                positions.detach().to(cos.device, dtype, copy=True),
                float(scale),
                axes,
            )
    return None


def mark(module: nn.Module) -> None:
    if not hasattr(module, "_unmarked"):
        module.__class__ = _marked(type(module), type(module).forward)  # type: ignore[arg-type]


def unmark(module: nn.Module) -> None:
    module.__class__ = vars(type(module)).get("_unmarked", type(module))


def _is_proven(module: nn.Module) -> bool:
    """Whether its class still has the `forward` that was probed."""
    return type(module).forward is getattr(type(module), "_proven", None)


@functools.cache
def _marked(cls: type[nn.Module], proven: Any) -> type[nn.Module]:
    """A subclass that keeps the frequencies through casts, and knows the proven `forward`.

    It has another use: `torch.compile` guards on a module's type but not on its lack of hooks.
    Without it, a patched model would reuse the graph of an unpatched twin.
    """

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_marked, (cls, _is_proven(self)), self.__getstate__()

    members = {"__module__": cls.__module__, "__reduce_ex__": reduce, "_unmarked": cls}
    return type(cls.__name__, (frequencies.KeepsFrequencies, cls), members | {"_proven": proven})


def _new_marked(cls: Any, is_proven: bool = True) -> nn.Module:
    return object.__new__(_marked(cls, cls.forward if is_proven else None))
