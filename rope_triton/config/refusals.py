"""Stops where a model has no RoPE, or where its family leaves the rotation open."""

from collections.abc import Mapping
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config.families import table
from rope_triton.config.spellings import ROPE_WORD
from rope_triton.config.view import View


def check_model(model: View, overrides: Mapping[str, Any]) -> None:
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
    if not family.known and "pairing" not in overrides:
        raise ValueError(_ask_for_pairing(model))


def _ask_for_pairing(model: View) -> str:
    choices = "pairing='half' (as in Llama) or pairing='interleaved' (as in GPT-J)"
    parts = [
        key
        for key, part in model.config.items()
        if isinstance(part, Mapping) and str(part.get("model_type")) in table()
    ]
    if parts:
        return (
            f"{model.model} keeps its RoPE in its parts {parts[:10]}. "
            f"Pass one of those as config, or, for a rotation of its own, {choices}."
        )
    if any(ROPE_WORD.search(str(key)) and value for key, value in model.config.items()):
        return (
            f"{model.model} is not a known family, and a config does not say which channels "
            f"form a pair. Pass {choices}. Meta's and Mistral's own weights are 'interleaved'."
        )
    return (
        f"{model.model} has no RoPE that is known here, and its config mentions none. "
        f"If it does rotate, pass base= and {choices}."
    )
