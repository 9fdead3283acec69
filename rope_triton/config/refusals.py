"""Stops where a model has no RoPE, or where its rotation would be a guess."""

import re
from collections.abc import Mapping
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config.families import UNKNOWN, table
from rope_triton.config.layers import Layer
from rope_triton.config.settings import Settings

ROPE_KEY = re.compile(r"(?<![a-z])[a-z]?rope|rotary", re.IGNORECASE)  # not "property"
READ_FOR_ANY_MODEL = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")


def check_model(model: Settings, overrides: Mapping[str, Any]) -> None:
    family = model.family
    if not family.rotates:
        raise ValueError(f"{model.model} has no RoPE")
    if switch := family.switch:
        key, value = switch["key"], model.config.get(switch["key"], switch.get("default"))
        if (value or False) != switch["on"]:
            raise ValueError(
                f"{model.model} has no RoPE unless {key} is {switch['on']!r}, got {describe(value)}"
            )
    for keyword, reason in family.needs.items():
        if keyword not in overrides:
            raise ValueError(f"{model.model} {reason}. Pass {keyword}=.")
    for key in family.unread:
        if model.config.get(key) and "scaling" not in overrides:
            raise ValueError(
                f"transformers ignores {key} for {model.model}, got {describe(model.config[key])}."
                " Remove it, or pass scaling=."
            )
    if family is UNKNOWN:
        _check_unknown(model, overrides)


def check_layer(layer: Layer, overrides: Mapping[str, Any]) -> None:
    model = layer.settings
    if model.config.get("model_type") in table() or "axes" in overrides:
        return
    if sections := [key for key in layer.parameters if str(key).endswith("rope_section")]:
        raise ValueError(
            f"{model.model} is not a known family, so the order of the axes in {sections[0]} is "
            "unknown. Pass axes= from rope_triton.axes, or axes=None for text alone."
        )


def _check_unknown(model: Settings, overrides: Mapping[str, Any]) -> None:
    config = model.config
    rope_keys = [key for key in config if ROPE_KEY.search(str(key)) and config[key] is not None]
    if "pairing" not in overrides:
        raise ValueError(_ask_for_pairing(model, bool(rope_keys)))
    unread = [key for key in rope_keys if key not in READ_FOR_ANY_MODEL and "interleav" not in key]
    if unread and "frequencies" not in overrides and not {"base", "rotary_dim"} <= overrides.keys():
        raise ValueError(
            f"{model.model} is not a known family, so the meaning of {unread[:10]} is unknown. "
            "Pass base= and rotary_dim=."
        )


def _ask_for_pairing(model: Settings, mentions_rope: bool) -> str:
    choices = "pairing='half' (as in Llama) or pairing='interleaved' (as in GPT-J)"
    parts = [
        key
        for key, part in model.config.items()
        if isinstance(part, Mapping) and str(part.get("model_type")) in table()
    ]
    if parts:
        return (
            f"{model.model} keeps RoPE settings in its parts {parts[:10]}. "
            f"Pass one of those as config, or, for a rotation of its own, {choices}."
        )
    if mentions_rope:
        return (
            f"{model.model} is not a known family, and a config does not say which channels "
            f"form a pair. Pass {choices}."
        )
    return (
        f"{model.model} has no RoPE that is known here, and its config has no RoPE settings. "
        f"If it does rotate, pass base= and {choices}."
    )
