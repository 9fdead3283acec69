"""Run a copy of a rotary module to learn what its tables hold."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rope_triton.patching import foreign
from rope_triton.patching.probing import (
    Form,
    UnprovenError,
    double_of,
    narrow,
    sandbox,
    uniform,
    widen,
)

# Text takes [B, S] or [axes, B, S], and images [T, axes] or [B, T, axes].
_POSITION_SHAPES = ((5, 2), (5, 3), (2, 5, 7), (3, 5, 7), (4, 5, 7), (5, 7, 2), (5, 7, 3))
# Some modules change their formula past the trained length.
_NEAR, _FAR = 16, 2**20
_ARGUMENTS = ("position_ids", "layer_type")


class Tables(NamedTuple):
    """What one rotary module returns for one layer type."""

    form: Form
    ranks: frozenset[int]
    sin_first: bool
    # For the positions whose angles are `position * inv_freq`: each frequency's axis, keyed by
    # the length of the leading axis dimension. [B, S] positions have key 0 and no axes.
    axes: dict[int, tuple[int, ...] | None]


class _Trial(NamedTuple):
    positions: Tensor
    tables: tuple[Tensor, ...]
    freqs: Any
    scale: Any


def live_frequencies(module: nn.Module, layer_type: str | None) -> tuple[Any, Any]:
    """The frequencies and scale of the latest call; dynamic scalings change them."""
    prefix = "" if layer_type is None else f"{layer_type}_"
    return (
        getattr(module, f"{prefix}inv_freq", None),
        getattr(module, f"{prefix}attention_scaling", 1.0),
    )


def probe_module(module: nn.Module) -> dict[str | None, Tables]:
    """The tables of each layer type. Raises `UnprovenError`."""
    names = list(inspect.signature(type(module).forward).parameters)[2:]
    if not names or tuple(names) != _ARGUMENTS[: len(names)]:
        raise UnprovenError("it does not take (x, position_ids)")
    if not foreign.keeps_its_forward(module):
        raise UnprovenError("something has replaced its forward")
    foreign.require_plain(type(module))
    with sandbox():
        return {kind: _probe(module, kind) for kind in _layer_types(module)}


def _layer_types(module: nn.Module) -> list[str | None]:
    suffix = "_inv_freq"
    stems = [name.removesuffix(suffix) for name in module._buffers if name.endswith(suffix)]
    kinds: list[str | None] = [stem for stem in stems if not stem.endswith("original")]
    return kinds if kinds and "inv_freq" not in module._buffers else [None]


def _probe(module: nn.Module, layer_type: str | None) -> Tables:
    def run(shape: tuple[int, ...], end: int) -> list[_Trial]:
        return _run(module, layer_type, torch.randint(end, shape))

    near = {shape: trials for shape in _POSITION_SHAPES if (trials := run(shape, _NEAR))}
    if not near:
        raise UnprovenError("it returned no cos and sin tables for any trial positions")
    far = {shape: run(shape, _FAR) for shape in near}
    trials = [trial for shape in near for trial in near[shape] + far[shape]]
    form = _find_form([trial.tables for trial in trials])
    at_zero = run(next(iter(near)), 1)
    vanishes = [not x.any() for trial in at_zero[:1] for x in narrow(trial.tables, form)]
    if sum(vanishes) != 1:
        raise UnprovenError("at position 0 its tables are not a cosine and a sine")
    sin_first = vanishes[0] and form != "complex"

    axes = {}
    if not sin_first and not module._parameters:  # training would move such a module's angles
        for shape in near:
            found = _find_axes(near[shape] + far[shape], form) if far[shape] else None
            if found is not None:
                axes[0 if len(shape) == 2 else shape[0]] = None if len(shape) == 2 else found
    return Tables(form, frozenset(trial.tables[0].ndim for trial in trials), sin_first, axes)


def _run(module: nn.Module, layer_type: str | None, positions: Tensor) -> list[_Trial]:
    """A trial in training mode and one in evaluation mode, or none if either fails."""
    trials = []
    extra = () if layer_type is None else (layer_type,)
    for training in (False, True):
        double = _stand_in(module)
        double.training = training
        try:
            output = type(double).forward(
                double, uniform(*positions.shape[-2:], 2), positions, *extra
            )
        except Exception:  # a model may refuse these positions in any way
            return []
        tables = output if type(output) is tuple else (output,)
        if not _are_tables(tables):
            return []
        trials.append(_Trial(positions, tables, *live_frequencies(double, layer_type)))
    return trials


def _stand_in(module: nn.Module) -> nn.Module:
    """A CPU copy with random frequencies and scale, so that no equality holds by accident."""

    def replace(name: str, value: Any) -> Any:
        if name.endswith("attention_scaling") and isinstance(value, (int, float)):
            return 1 + uniform().item()
        if not isinstance(value, Tensor):
            return value
        if name.endswith("inv_freq") or value.is_meta:
            return uniform(*value.shape)
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return value.detach().to("cpu", dtype, copy=True)

    return double_of(module, replace)


def _are_tables(tables: tuple[Any, ...]) -> bool:
    return (
        all(isinstance(x, Tensor) and x.ndim in (2, 3) and x.numel() > 0 for x in tables)
        and len({x.shape for x in tables}) == 1
        and len(tables) == (1 if tables[0].is_complex() else 2)
    )


def _find_form(outputs: list[tuple[Tensor, ...]]) -> Form:
    if outputs[0][0].is_complex():
        return "complex"
    for form in ("halves", "neighbours"):
        if all(_has_form(tables, form) for tables in outputs):
            return form
    return "single"


def _has_form(tables: tuple[Tensor, ...], form: Form) -> bool:
    # The CPU's vector and scalar cosines of one angle may differ in the last bit.
    return tables[0].shape[-1] % 2 == 0 and all(
        torch.allclose(a, b, rtol=0, atol=1e-6)
        for a, b in zip(tables, widen(*narrow(tables, form), form), strict=True)
    )


def _find_axes(trials: list[_Trial], form: Form) -> tuple[int, ...] | None:
    """For each frequency, the one position axis that explains its column in every trial."""
    explained = []
    for positions, tables, freqs, scale in trials:
        cos, sin = narrow(tables, form)
        if not isinstance(freqs, Tensor) or not isinstance(scale, (int, float)):
            return None
        if freqs.ndim != 1 or cos.shape != (*positions.shape[-2:], len(freqs)):
            return None
        angle = positions.reshape(-1, *cos.shape[:2], 1).double() * freqs.double()
        error = torch.hypot(cos - scale * angle.cos(), sin - scale * angle.sin())
        # The model rounds each angle to fp32, which the kernel does not.
        explained.append((error <= scale * (1e-6 + angle * 2**-23)).flatten(1, 2).all(1))
    fits = torch.stack(explained).all(0)
    return tuple(fits.int().argmax(0).tolist()) if (fits.sum(0) == 1).all() else None
