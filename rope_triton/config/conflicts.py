"""Holds the rotation that was read against everything that the config says about it.

The readers take the first key that they find. This is what keeps any other from passing unread.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rope_triton._core.validators import describe
from rope_triton.config.spellings import HARMLESS, ROPE_WORD, quantity_of, scope_of
from rope_triton.config.view import PARAMETER_NAMES, Statement, View
from rope_triton.scaling import Llama3, YaRN

# Which keyword of `Rope` settles a doubt about each quantity.
KEYWORDS = {
    quantity: keyword
    for keyword, quantities in {
        "base": "base",
        "head_dim": "head_dim",
        "rotary_dim": "rotary_dim rotary_part fraction",
        "pairing": "interleave neox",
        "axes": "mrope_section mrope_interleaved has_axes",
        "scaling": "rope_type original_length factor ramp alpha llama3 scaled_types",
        "scale": "scale mscale attn_factor has_scale",
        "frequencies": "trained",
    }.items()
    for quantity in quantities.split()
}
WHOLE_ROTATION = ("base", "rotary_dim", "scaling", "pairing")
READ_ELSEWHERE = ("rope_scaling_layers", "llama_4_scaling", "llama_4_scaling_beta")
HARMLESS_PARAMETERS = ("finetuned",)
REASONS = {
    "llama3": "which asks for Llama3 scaling without saying how much: the factor is 8 in Llama 3.1 "
    "and 3.3, 32 in Llama 3.2 1B and 3B, and 16 in Llama 4 Scout, whose high_freq_factor is 1",
    "trained": "so the model trains its frequencies, and they are in its weights",
}
# What the names of unknown keys suggest.
ABOUT_AXES = re.compile(r"mrope|section|axes|[23]d")
BEYOND_SCALING = re.compile(r"rope|rotary|base|theta|dim|pair|neox|partial|frac|pct")
MULTIPLIER = re.compile(r"(factor|ratio|scale)$")
SLIDING = re.compile(r"sliding|chunked|local|swa|window")


class Reading(NamedTuple):
    """Some layers, and the keywords that were read for them."""

    view: View
    found: Mapping[str, Any]

    @property
    def scale(self) -> float:
        return getattr(self.found["scaling"], "scale", 1.0)


def listing(keywords: Iterable[str]) -> str:
    *first, last = (f"{keyword}=" for keyword in keywords)
    return f"{', '.join(first)} and {last}" if first else last


def check(
    view: View, rotating: Sequence[View], found: Mapping[str, Any], overrides: Mapping[str, Any]
) -> None:
    reading, settled = Reading(view, found), _settled(overrides)
    others = [other for other in rotating if view.keyed and other.layer_type != view.layer_type]
    for statement in view.statements:
        keywords = [name for name in _keywords(statement, reading) if name not in settled]
        if not keywords or _yields(statement, view, others) or _agrees(statement, reading):
            continue
        if "frequencies" in overrides:
            keywords = ["scale" if name == "scaling" else name for name in keywords]
        if scope_of(statement.name) and view.layer_type is None:
            keywords.insert(0, "layer_type")
        raise ValueError(f"{_complaint(statement, reading)}. Pass {listing(keywords)}.")


def _settled(overrides: Collection[str]) -> set[str]:
    settled = set(overrides)
    if "scaling" in settled:
        settled.add("scale")
    if "frequencies" in settled:
        settled |= {"base", "rotary_dim", *(["scaling"] if "scale" in settled else [])}
    return settled


def _keywords(statement: Statement, reading: Reading) -> Sequence[str]:
    """Those that together make the statement moot."""
    (_, name, value, is_parameter), view = statement, reading.view
    if quantity_of(name) == "rotary_part" and not view.family.latent:
        return ["rotary_dim", "rotary_start"]
    if name == "interleaved" and view.family.axes is None:  # channels, or axes
        return ["pairing", "axes"]
    if keyword := KEYWORDS.get(quantity_of(name) or ""):
        # Layers that have a base of their own may not take the others' scaling either.
        is_apart = scope_of(name) and not view.keyed and reading.found.get("scaling")
        return [keyword, "scaling"] if is_apart and keyword == "base" else [keyword]
    if ABOUT_AXES.search(name):
        return [*WHOLE_ROTATION, "axes"]
    is_of_scaling = is_parameter and view.rope_type != "default" and not isinstance(value, Mapping)
    return ["scaling"] if is_of_scaling and not BEYOND_SCALING.search(name) else WHOLE_ROTATION


def _yields(statement: Statement, view: View, others: Sequence[View]) -> bool:
    """Whether the statement says nothing about these layers."""
    _, name, value, is_parameter = statement
    family, quantity = view.family, quantity_of(name)
    if value is None or value in ({}, []) or HARMLESS.search(name):
        return True
    if name in (*READ_ELSEWHERE, *HARMLESS_PARAMETERS, (family.switch or {}).get("key")):
        return True
    if name == "max_position_embeddings":
        return not is_parameter or value == view.find("length")[1] or not _reads_length(view)
    if any(entry in (name, f"{name}={describe(value)}") for entry in family.harmless):
        return True
    if quantity == "base" and view.find("layer_bases")[1] not in (None, value):
        return name == "rope_theta"  # only the default for the layers' own
    if is_parameter:
        return False
    if (scope := scope_of(name)) and view.layer_type:
        is_sliding = SLIDING.search(view.layer_type)
        own = "sliding" if is_sliding else "compress" if view.layer_type == "compress" else "full"
        return scope != own
    # Older transformers writes the family's default beside a value that it does not know.
    if quantity in ("base", "fraction") and value == getattr(family, quantity):
        return view.given(quantity) is not None or view.keyed
    return any(
        value == other.parameters.get(name)
        or (quantity in PARAMETER_NAMES and value == other.find(quantity)[1])
        or (quantity in ("head_dim", "rotary_part") and value == other.find("head_dim")[1])
        for other in others
    )


def _reads_length(view: View) -> bool:
    """Whether the scaling depends on `max_position_embeddings`."""
    is_complete = view.given("original_length") and view.parameters.get("factor")
    needs_original = view.rope_type in ("yarn", "longrope", "llama3")
    return view.rope_type == "dynamic" or (needs_original and not is_complete)


def _agrees(statement: Statement, reading: Reading) -> bool:
    path, name, value, _ = statement
    (view, found), quantity = reading, quantity_of(name)
    parameters, scaling = view.parameters, found.get("scaling")
    is_scaled = view.rope_type not in ("default", "axial")
    match quantity:
        case "base":
            return all(entry == found.get("base") for entry in view.entries(path, value))
        case "fraction":
            return all(_fraction_agrees(entry, reading) for entry in view.entries(path, value))
        case "rotary_dim":
            return value in (0, found["rotary_dim"])
        case "rotary_part":
            ends_head = found["rotary_start"] + found["rotary_dim"] == found["head_dim"]
            return value in (0, found["rotary_dim"] if ends_head else 0)
        case "head_dim":  # beside MLA's own keys, it may mean any part of a head
            return view.family.latent or value in (0, found["head_dim"])
        case "interleave" | "neox":
            return bool(value == ((found["pairing"] == "half") == (quantity == "neox")))
        case "mrope_section" if found["axes"] is None:
            return view.config.get("use_mrope") is False
        case "mrope_section":
            return bool(value == view.find("mrope_section")[1])
        case "mrope_interleaved" if found["axes"] is None:
            return value is False or view.config.get("use_mrope") is False
        case "mrope_interleaved":
            return bool(value == (view.family.axes == "interleaved"))
        case "has_axes":
            return value in (False, found["axes"] is not None)
        case "rotates":
            return value is True
        case "scheme":  # "absolute" is left over from BERT, as in ModernBERT's files
            return value == "absolute" or bool(ROPE_WORD.search(str(value)))
        case "rope_type":
            return value in ("default", view.rope_type)
        case "original_length":
            return bool(value == getattr(scaling, "original_length", value))
        case "factor":
            return bool(value == (parameters.get("factor", 1) if is_scaled else 1))
        case "ramp":  # no engine reads another type's ramp
            return is_scaled and value == parameters.get(name.removeprefix("rope_"))
        case "alpha":
            return not value or (view.rope_type == "dynamic" and value == parameters.get(name))
        case "llama3":
            return value is False or isinstance(scaling, Llama3)
        case "scaled_types":
            is_listed = isinstance(value, list) and view.layer_type in value
            return is_listed == is_scaled or not view.config.get("rope_scaling")
        case "scale":
            return _is_close(value, reading.scale)
        case "mscale":
            return value == parameters.get(name) and _mscale_is_read(name, value, scaling)
        case "attn_factor" if isinstance(scaling, YaRN) and value != 1:
            return _is_close(value, scaling.scale / replace(scaling, attention_factor=None).scale)
        case "has_scale":
            return bool(value) == (reading.scale != 1) or value is parameters.get(name) is True
        case "temperature":
            return bool(value == view.config.get(name))
    return value is False or (value == 1 and bool(MULTIPLIER.search(name)))


def _fraction_agrees(fraction: Any, reading: Reading) -> bool:
    view, found = reading
    if view.rope_type == "proportional":
        return bool(fraction == view.find("fraction")[1])
    if not isinstance(fraction, (int, float)) or not 0 < fraction <= 1:
        return False
    head_dim, rotary_dim = found["head_dim"], found["rotary_dim"]
    if view.family.latent:  # a fraction of the rotated part, or of the whole head
        return fraction == 1 or round(rotary_dim / fraction, 6) == view.config.get("head_dim")
    return rotary_dim in (int(head_dim * fraction), fraction * head_dim - found["rotary_start"])


def _mscale_is_read(name: str, value: Any, scaling: Any) -> bool:
    """transformers ignores either of YaRN's two without the other. DeepSeek's code does not."""
    if not isinstance(scaling, YaRN) or scaling.attention_factor is not None:
        return True
    is_neutral = value == 0 or (name, value) == ("mscale", 1)
    return is_neutral or bool(scaling.mscale and scaling.mscale_all_dim)


def _is_close(value: Any, number: float) -> bool:
    return isinstance(value, (int, float)) and number * (1 - 1e-6) <= value <= number * (1 + 1e-6)


def _complaint(statement: Statement, reading: Reading) -> str:
    (view, found), quantity = reading, quantity_of(statement.name)
    stated = f"{statement.path[:100]} is {describe(statement.value)}"
    if quantity in REASONS:
        return f"{stated}, {REASONS[quantity]}"
    if quantity not in KEYWORDS:
        return f"{stated}, and what that means for {view.model} is unknown"
    for other in view.statements:
        is_rival = quantity_of(other.name) == quantity and other.value != statement.value
        if quantity == "ramp" and other.name != statement.name:
            continue
        if is_rival and other.value is not None and _agrees(other, reading):
            return f"{stated}, but {other.path[:100]} is {describe(other.value)}"
    keyword = KEYWORDS[quantity]
    if keyword == "axes":
        return f"{stated}, which is not how {view.model} is known to order its axes, if it has any"
    keyed = ", whose parameters are keyed by layer type," if view.keyed else ""
    read = reading.scale if keyword == "scale" else found.get(keyword)
    rest = f"the rest of this config of {view.model}{keyed}"
    return f"{stated}, but {rest} gives {keyword} {read!r:.200}"
