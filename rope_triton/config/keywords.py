"""From a config to the keywords of `Rope`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rope_triton._core.validators import MAX_HEAD_DIM, check_int, describe
from rope_triton.axes import Axial
from rope_triton.config import conflicts, layers, position_axes, refusals, scalings
from rope_triton.config.families import family_of
from rope_triton.config.source import load
from rope_triton.config.temperature import read_temperature
from rope_triton.config.view import View, flag
from rope_triton.scaling import Scaling


def rope_keywords(
    config: Any, layer_type: str | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of `Rope`. What `overrides` supplies is not read from the config."""
    overrides = _stated(overrides)
    values = load(config)
    model = View(values, family_of(values))
    refusals.check_model(model, overrides)
    wanted, rotating = layers.select(model, layer_type)
    types, results = list(dict.fromkeys(view.layer_type for view in wanted)), []
    for view in wanted:
        try:
            results.append(_read(view, layer_type, overrides))
            conflicts.check(view, rotating, results[-1], overrides)
        except ValueError as error:
            if len(types) == 1:
                raise
            # A keyword alone would settle the other types too.
            raise ValueError(
                f"in {view.layer_type!r} layers, {str(error).rstrip('.')}. "
                f"Pass layer_type= too, one of {types}."
            ) from None
    _check_alike(model, types, results)
    found = results[0]
    if "frequencies" in overrides and (replaced := found.pop("scaling", None)) is not None:
        found["scale"] = replaced.scale
    return found | overrides


def _stated(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keywords for which None asks for the default."""
    optional = ("head_dim", "rotary_dim", "frequencies", "scale")
    stated = {k: v for k, v in overrides.items() if v is not None or k not in optional}
    for name, least in (("head_dim", 2), ("rotary_dim", 2), ("rotary_start", 0)):
        check_int(name, stated.get(name, least), least)
    return stated


def _read(view: View, layer_type: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    family = view.family
    head_dim = _within_limit("head_dim", overrides.get("head_dim") or _head_dim(view))
    rotary_dim = overrides.get("rotary_dim") or _rotary_dim(view, head_dim, overrides)
    found: dict[str, Any] = {
        "head_dim": head_dim,
        "rotary_dim": _within_limit("rotary_dim", rotary_dim),
        "rotary_start": max(head_dim - rotary_dim, 0) if family.latent or family.trailing else 0,
        "pairing": family.pairing if flag(*view.find("interleave")) else "half",
    }
    if "axes" not in overrides:
        found["axes"] = position_axes.read_axes(view, rotary_dim)
    if "temperature" not in overrides:
        found["temperature"] = read_temperature(view, layer_type)
    if "frequencies" not in overrides:
        if "base" not in overrides:
            found["base"] = _base(view)
        if "scaling" not in overrides:
            found["scaling"] = _scaling(view, rotary_dim)
    elif not overrides.keys() & {"scaling", "scale"}:
        try:
            found["scaling"] = _scaling(view, rotary_dim)
        except ValueError as error:
            raise ValueError(
                "frequencies replace the config's scaling but not its scale, and the scaling "
                f"cannot be read, got {describe(dict(view.parameters))}. Pass scale=."
            ) from error
    return found | {name: overrides[name] for name in found.keys() & overrides.keys()}


def _check_alike(
    model: View, types: Sequence[str | None], results: Sequence[Mapping[str, Any]]
) -> None:
    first = results[0]
    differing = [name for name in first if any(other[name] != first[name] for other in results)]
    if differing and len(types) > 1:
        raise ValueError(
            f"{model.model} rotates its layer types differently, so layer_type must be one of "
            f"{types}, got None"
        )
    if differing:
        raise ValueError(
            f"per_layer_config must give every {types[0]!r} layer the same rotation, got several. "
            f"Pass {conflicts.listing(differing)} for the layer that you mean."
        )


def _within_limit(name: str, channels: int) -> int:
    if channels > MAX_HEAD_DIM:
        raise ValueError(f"{name} must be at most {MAX_HEAD_DIM}, got {describe(channels)}")
    return channels


def _head_dim(view: View) -> int:
    if head_dim := view.count("head_dim"):
        return head_dim
    width, heads = view.count("width"), view.count("heads")
    if width is None or heads is None or view.family.latent:
        raise ValueError(
            f"config of {view.model} must give the size of a head, got no "
            f"{view.find('head_dim')[0]}, nor a width and a head count. Pass head_dim=."
        )
    return view.family.width_multiple * width // heads


def _rotary_dim(view: View, head_dim: int, overrides: Mapping[str, Any]) -> int:
    family, frequencies = view.family, overrides.get("frequencies")
    if isinstance(frequencies, Tensor) and frequencies.ndim:
        return 2 * frequencies.shape[-1]
    if family.latent:  # a larger head_dim= adds channels that do not turn
        return view.count("head_dim") or head_dim
    if counts := position_axes.axial_counts(family, head_dim):
        if family.axes == "image" and head_dim % 4:
            raise ValueError(f"head_dim must be a multiple of 4 for two axes, got {head_dim}")
        return 2 * sum(counts)
    channels = _partial_channels(view, head_dim)
    if channels == head_dim:
        channels -= overrides.get("rotary_start", 0)
    if channels % 2 or channels < 2:
        raise ValueError(
            f"config of {view.model} must turn an even number of channels, got {channels} "
            f"of a head's {head_dim}. Pass head_dim= or rotary_dim=."
        )
    return channels


def _partial_channels(view: View, head_dim: int) -> int:
    if view.rope_type == "proportional":  # its fraction zeroes frequencies instead
        return head_dim
    stated = scalings.fraction(view)
    if stated is None and (channels := view.count("rotary_dim")):
        return channels
    if view.rope_type == "default" and view.family.fraction is None:
        return head_dim
    return int(head_dim * (stated or view.family.fraction or 1))


def _base(view: View) -> float:
    key, value = view.find("layer_bases")
    if value is None:
        key, value = view.find("base")
    if value is None:
        raise ValueError(
            f"config of {view.model} has no value for {key}, so it may have no RoPE. "
            "If it does rotate, pass base=."
        )
    base = view.single(key, value, "base")
    if base <= 1:
        raise ValueError(f"{key} must be greater than 1, got {base}")
    return base


def _scaling(view: View, rotary_dim: int) -> Scaling | None:
    counts = position_axes.axial_counts(view.family, rotary_dim)
    if not counts:
        return scalings.read_scaling(view)
    if view.rope_type not in ("axial", "default"):
        raise ValueError(
            f"rope_type of {view.model} must be 'axial', got {describe(view.rope_type)}. "
            "Pass scaling=."
        )
    return Axial(counts)
