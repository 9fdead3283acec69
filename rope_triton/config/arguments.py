"""From a config to the keywords of `Rope`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rope_triton._core.validators import check_int, check_rotary_span
from rope_triton.axes import Axial
from rope_triton.config import layers, position_axes, refusals, scalings
from rope_triton.config.families import family_of
from rope_triton.config.layers import Layer
from rope_triton.config.settings import Settings, flag
from rope_triton.config.source import load


def rope_arguments(
    config: Any, layer_type: str | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of `Rope`. What `overrides` supplies is not read from the config."""
    values = load(config)
    model = Settings(values, family_of(values))
    refusals.check_model(model, overrides)
    selected = layers.select(model, layer_type)
    first, *others = (_arguments(layer, overrides) for layer in selected.values())
    if any(other != first for other in others):
        raise ValueError(
            f"{model.model} rotates its layer types differently, so layer_type must be one of "
            f"{list(selected)}, got None"
        )
    return first


def _arguments(layer: Layer, overrides: Mapping[str, Any]) -> dict[str, Any]:
    refusals.check_layer(layer, overrides)
    settings, family = layer.settings, layer.settings.family
    for name, least in (("head_dim", 2), ("rotary_dim", 2), ("rotary_start", 0)):
        if overrides.get(name) is not None:
            check_int(name, overrides[name], least)
    head_dim = overrides.get("head_dim") or _head_dim(settings)
    check_rotary_span(0, 0, head_dim)
    rotary_dim = overrides.get("rotary_dim") or _rotary_dim(layer, head_dim, overrides)
    check_rotary_span(0, 0, rotary_dim)
    found: dict[str, Any] = {
        "rotary_start": max(head_dim - rotary_dim, 0) if family.latent or family.trailing else 0,
        "pairing": family.pairing if flag(*settings.find("interleave")) else "half",
    }
    if "axes" not in overrides:
        found["axes"] = position_axes.read_axes(layer, rotary_dim)
    if overrides.get("frequencies") is None:
        if "base" not in overrides:
            found["base"] = _base(layer)
        if "scaling" not in overrides:
            counts = position_axes.axial_counts(family, rotary_dim)
            found["scaling"] = _axial(layer, counts) if counts else scalings.read_scaling(layer)
    return {**found, **overrides, "head_dim": head_dim, "rotary_dim": rotary_dim}


def _head_dim(settings: Settings) -> int:
    if head_dim := settings.count("head_dim"):
        return head_dim
    width, heads = settings.count("width"), settings.count("heads")
    if width is None or heads is None or settings.family.latent:
        raise ValueError(
            f"config of {settings.model} must give the size of a head, got no "
            f"{settings.find('head_dim')[0]}, nor a width and a head count. Pass head_dim=."
        )
    return settings.family.width_multiple * width // heads


def _rotary_dim(layer: Layer, head_dim: int, overrides: Mapping[str, Any]) -> int:
    settings, family = layer.settings, layer.settings.family
    frequencies = overrides.get("frequencies")
    if isinstance(frequencies, Tensor) and frequencies.ndim:
        return 2 * frequencies.shape[-1]
    if family.latent:  # a larger head_dim= adds channels that do not turn
        return settings.count("head_dim") or head_dim
    if counts := position_axes.axial_counts(family, head_dim):
        if family.axes == "image" and head_dim % 4:
            raise ValueError(f"head_dim must be a multiple of 4 for two axes, got {head_dim}")
        return 2 * sum(counts)
    channels = _partial_channels(layer, head_dim)
    if channels == head_dim:
        channels -= overrides.get("rotary_start") or 0
    if channels % 2 or channels < 2:
        raise ValueError(
            f"config of {settings.model} must turn an even number of channels, got {channels} "
            f"of head_dim={head_dim}. Pass head_dim= or rotary_dim=."
        )
    return channels


def _partial_channels(layer: Layer, head_dim: int) -> int:
    family, name = layer.settings.family, scalings.rope_type(layer)
    if name == "proportional":  # its fraction zeroes frequencies instead
        return head_dim
    stated = scalings.fraction(layer)
    if stated is None and (channels := layer.settings.count("rotary_dim")):
        return channels
    if name == "default" and family.fraction is None:
        return head_dim
    return int(head_dim * (stated or family.fraction or 1))


def _base(layer: Layer) -> float:
    settings = layer.settings
    key, value = settings.find("layer_bases")
    if value is None and "rope_theta" in layer.parameters:
        key, value = "rope_theta", layer.parameters["rope_theta"]
    elif value is None:
        key, value = settings.find("base")
    if value is None:
        raise ValueError(
            f"config of {settings.model} has no value for {key}, so it may have no RoPE. "
            "If it does rotate, pass base=."
        )
    base = settings.shared(key, value, "base")
    if base <= 1:
        raise ValueError(f"{key} must be greater than 1, got {base}")
    return base


def _axial(layer: Layer, counts: list[int]) -> Axial:
    if (name := scalings.rope_type(layer)) not in ("axial", "default"):
        raise ValueError(
            f"rope_type of {layer.settings.model} must be 'axial', got {name!r}. Pass scaling=."
        )
    return Axial(counts)
