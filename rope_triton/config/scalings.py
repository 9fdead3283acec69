"""From one layer type's `rope_parameters` to a `Scaling`."""

from collections.abc import Callable
from typing import Any

from rope_triton import scaling
from rope_triton._core.validators import describe
from rope_triton.config.layers import Layer
from rope_triton.config.settings import as_list, flag, positive, whole

ORIGINAL_LENGTH = "original_max_position_embeddings"


def rope_type(layer: Layer) -> str:
    name = layer.parameters.get("rope_type", layer.parameters.get("type", "default"))
    if not isinstance(name, str):
        raise TypeError(f"rope_type must be a string, got {describe(name)}")
    return layer.settings.family.types.get(name, name)


def fraction(layer: Layer) -> float | None:
    """The `partial_rotary_factor` that the config states."""
    settings = layer.settings
    key, value = "partial_rotary_factor", layer.parameters.get("partial_rotary_factor")
    if value is None:
        key, value = settings.given("fraction") or (key, None)
        if value not in (None, 1) and layer.keyed and settings.family.parameters:
            # Whether transformers passes it down depends on its version and on the rope_type.
            raise ValueError(
                f"{key} of {settings.model} must be inside each layer type's rope_parameters, "
                f"got {describe(value)} at the top level. Move it there, or pass rotary_dim=."
            )
    if value is None:
        return None
    share = settings.shared(key, value, "rotary_dim")
    if share > 1:
        raise ValueError(f"{key} must be at most 1, got {share}")
    return share


def read_scaling(layer: Layer) -> scaling.Scaling | None:
    name, settings = rope_type(layer), layer.settings
    if name == "default":
        if "factor" in layer.parameters and not {"rope_type", "type"} & layer.parameters.keys():
            raise ValueError(
                f"a scaling with a factor must have a rope_type, got {_shown(layer)}. "
                "Add one, or pass scaling=."
            )
        return None
    if name not in READERS:
        raise ValueError(
            f"rope_type of {settings.model} must be one of {['default', *READERS]}, "
            f"got {describe(name)}. Pass scaling=, or scaling=None for plain RoPE."
        )
    if settings.family.own_scaling:
        raise ValueError(f"{settings.model} {settings.family.own_scaling}. Pass scaling=.")
    key, scaled = settings.find("scaled_layers")
    layers = settings.config.get("num_hidden_layers")
    if scaled is not None and len(as_list(key, scaled)) != layers:
        raise ValueError(
            f"{key} scales only some layers, {describe(scaled)}. Pass scaling=None for the "
            f"others; for these, pass the config without {key}."
        )
    return READERS[name](layer)


def _linear(layer: Layer) -> scaling.Scaling:
    return scaling.Linear(_required(layer, "factor"))


def _dynamic(layer: Layer) -> scaling.Scaling:
    if layer.settings.family.ntk_alpha and layer.parameters.get("alpha"):
        return scaling.NTK(_required(layer, "alpha"))
    return scaling.DynamicNTK(_required(layer, "factor"), _length(layer))


def _yarn(layer: Layer) -> scaling.Scaling:
    if "factor" not in layer.parameters:  # unlike a null one, which stands for the lengths' ratio
        _required(layer, "factor")
    # transformers reads a 0 as absent, and never looks for `truncate` under a layer type.
    given: dict[str, Any] = {
        key: positive(key, layer.parameters[key])
        for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        if layer.parameters.get(key) not in (None, 0)
    }
    return scaling.YaRN(
        _factor_or_ratio(layer),
        _original_length(layer),
        truncate=layer.keyed or flag("truncate", layer.parameters.get("truncate", True)),
        attention_factor=_optional(layer, "attention_factor"),
        **given,
    )


def _llama3(layer: Layer) -> scaling.Scaling:
    return scaling.Llama3(
        _required(layer, "factor"),
        _original_length(layer),
        _required(layer, "low_freq_factor"),
        _required(layer, "high_freq_factor"),
    )


def _longrope(layer: Layer) -> scaling.Scaling:
    short, long = (as_list(key, _present(layer, key)) for key in ("short_factor", "long_factor"))
    return scaling.LongRoPE(
        short,
        long,
        _original_length(layer),
        _factor_or_ratio(layer),
        _optional(layer, "attention_factor"),
    )


def _proportional(layer: Layer) -> scaling.Scaling:
    share = fraction(layer) or layer.settings.family.fraction or 1.0
    return scaling.Proportional(share, _optional(layer, "factor") or 1.0)


READERS: dict[str, Callable[[Layer], scaling.Scaling]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}


def _shown(layer: Layer) -> str:
    return f"the keys {list(layer.parameters)[:20]}"


def _present(layer: Layer, key: str) -> Any:
    if layer.parameters.get(key) is None:
        got = "null" if key in layer.parameters else _shown(layer)
        raise ValueError(
            f"rope_type {rope_type(layer)!r} needs a value for {key}, got {got}. "
            "Add one, or pass scaling=."
        )
    return layer.parameters[key]


def _required(layer: Layer, key: str) -> float:
    return positive(key, _present(layer, key))


def _optional(layer: Layer, key: str) -> float | None:
    return None if layer.parameters.get(key) is None else _required(layer, key)


def _length(layer: Layer) -> int:
    length = layer.settings.count("length")
    if length is None:
        raise ValueError(
            f"rope_type {rope_type(layer)!r} needs max_position_embeddings, got none. "
            "Add it, or pass scaling=."
        )
    return length


def _original_length(layer: Layer) -> int:
    """The top level wins here, unlike for every other key."""
    if not layer.keyed and (length := layer.settings.count("original_length")):
        return length
    inner = layer.parameters.get(ORIGINAL_LENGTH)
    return _length(layer) if inner is None else whole(ORIGINAL_LENGTH, inner)


def _factor_or_ratio(layer: Layer) -> float:
    return _optional(layer, "factor") or _length(layer) / _original_length(layer)
