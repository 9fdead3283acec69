"""Keep a rotary module's frequencies in fp32, whatever the model is cast to.

`model.to(torch.bfloat16)` rounds them with the weights, which at position 8,000 turns a pair by
radians too much or too little. A patched module holds the fp32 values, so its tables are right too.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from rope_triton.patching.probing import sandbox
from rope_triton.patching.report import PatchReport

ATTRIBUTE = "_rope_triton_frequencies"
_NARROW = (torch.bfloat16, torch.float16)
_ROUNDINGS = [chain for length in (1, 2) for chain in itertools.permutations(_NARROW, length)]


def buffers_of(module: nn.Module) -> dict[str, Tensor]:
    items = module._buffers.items()
    return {name: x for name, x in items if name.endswith("inv_freq") and x is not None}


def _cast(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    for dtype in dtypes:
        x = x.to(dtype)
    return x


def _shortest(dtypes: tuple[torch.dtype, ...]) -> tuple[torch.dtype, ...]:
    return (*dict.fromkeys(dtypes), dtypes[-1])


class Keeper:
    """An attribute and a forward pre-hook of the module, which also writes its report line."""

    def __init__(self) -> None:
        self.known: list[Tensor] = []  # fp32 frequencies that the module has held, on the CPU
        self.casts: dict[str, tuple[torch.dtype, ...]] = {}  # those that each buffer was spared
        self.lost: set[str] = set()  # the buffers that stay rounded
        self.line: tuple[PatchReport, str, str] | None = None  # a report, its key and its text

    def __call__(self, module: nn.Module, args: Any) -> None:
        """FSDP1, for one, casts buffers without the module's knowledge."""
        if not is_compiling():
            names = [name for name, x in buffers_of(module).items() if x.dtype in _NARROW]
            if not self.lost.issuperset(names):
                self.recover(module)

    def remember(self, module: nn.Module) -> None:
        for x in buffers_of(module).values():
            if x.dtype not in _NARROW and not x.is_meta:
                values = x.detach().to("cpu", torch.float32, copy=True)
                if not _is_rounded(values) and not any(map(values.equal, self.known)):
                    self.known = [*self.known[:4], *self.known[4:][-3:], values]

    def recover(self, module: nn.Module) -> None:
        """Replace each rounded buffer by the fp32 values that round to it."""
        self.lost.clear()
        found: tuple[Tensor, tuple[torch.dtype, ...]] | None
        for name, x in buffers_of(module).items():
            if x.is_meta:  # whatever fills it will bring fp32 values
                found = (x.float(), (x.dtype,)) if x.dtype in _NARROW else None
            elif _is_rounded(values := x.detach().to("cpu", torch.float32)):
                # A checkpoint's own may be what the model was trained with, as ESM's fp16 are.
                is_derived = name in module._non_persistent_buffers_set or x.dtype is torch.bfloat16
                sources = itertools.chain(self.known, _rebuilt(module) if is_derived else ())
                found = _find_source(values, sources)
                self.lost |= {name} if found is None else set()
            else:
                continue
            if found is not None and (x.dtype in _NARROW or not found[0].equal(values)):
                with torch.inference_mode(False):
                    module._buffers[name] = found[0].to(x.device, copy=True)
                self.casts[name] = _shortest((*self.casts.get(name, ()), *found[1], x.dtype))
        self.remember(module)
        self.describe()

    def describe(self) -> None:
        if self.line is None:
            return
        report, key, text = self.line
        if self.lost:
            text = text.replace("exact angles", "angles")
            text += ", from frequencies that are rounded to 16 bits, and whose fp32 values are lost"
        elif self.casts:
            text += ", from the fp32 frequencies that a cast would have rounded"
        report.patched[key] = text

    def as_cast(self, name: str, x: Tensor) -> Tensor:
        """What the buffer would be without the patch."""
        return _cast(x, self.casts.get(name, ()))


def keep(module: nn.Module, line: tuple[PatchReport, str, str] | None) -> None:
    """Give the module a `Keeper`, or hook up the one that it has."""
    keeper = vars(module).setdefault(ATTRIBUTE, Keeper())
    keeper.line = line
    keeper.recover(module)
    module.register_forward_pre_hook(keeper)


def _is_rounded(values: Tensor) -> bool:
    return any(values.equal(values.to(dtype).float()) for dtype in _NARROW)


def _find_source(
    values: Tensor, sources: Iterator[Tensor]
) -> tuple[Tensor, tuple[torch.dtype, ...]] | None:
    for source in sources:
        for chain in _ROUNDINGS:
            if values.equal(_cast(source, chain).float()):
                return source, chain
    return None


def _rebuilt(module: nn.Module) -> Iterator[Tensor]:
    """The frequencies of a new module like this one, and then of one that has seen as much."""
    cls, found = getattr(module, "_unmarked", type(module)), []
    with sandbox(), contextlib.suppress(Exception):  # it may need what it has not kept
        names = list(inspect.signature(cls).parameters)
        fresh = cls(
            **{x: getattr(module, x) for x in names if x != "device" and hasattr(module, x)}
        )
        found += [x.clone() for x in buffers_of(fresh).values()]
        kinds = fresh.rope_type if isinstance(fresh.rope_type, dict) else [None]
        for kind in kinds:
            default: Any = module.max_seq_len_cached
            length = int(getattr(module, f"{kind}_max_seq_len_cached", default))
            fresh(torch.ones(1), torch.tensor([[length - 1]]), *([kind] if kind else []))
        found += buffers_of(fresh).values()
    yield from (x for x in found if x.dtype == torch.float32)


class KeepsFrequencies(nn.Module):
    """A base of a patched rotary module's class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if ATTRIBUTE not in state and buffers_of(self):  # as in stored format 1
            keep(self, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        keeper = getattr(self, ATTRIBUTE, None)
        if keeper is None:
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        keeper.remember(self)
        for name, casts in keeper.casts.items():
            witness = self.get_buffer(name).new_empty(0, dtype=casts[-1])
            keeper.casts[name] = _shortest((*casts, fn(witness).dtype))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if any(x.dtype in _NARROW for x in buffers_of(self).values()):
            keeper.recover(self)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        keeper = getattr(self, ATTRIBUTE, None) or Keeper()
        for name in keeper.casts:
            if prefix + name in destination:
                destination[prefix + name] = keeper.as_cast(name, destination[prefix + name])
