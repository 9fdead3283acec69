"""From one layer type's `rope_parameters` to a `Scaling`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rope_triton import scaling
from rope_triton._core.validators import MAX_HEAD_DIM, describe
from rope_triton.config.view import View, as_list, flag, positive


def fraction(view: View) -> float | None:
    """The `partial_rotary_factor` that the config states."""
    key, value = view.given("fraction") or ("", None)
    if value is None:
        return None
    if (stated := view.single(key, value, "rotary_dim")) > 1:
        raise ValueError(f"{key} must be at most 1, got {stated}")
    return stated


def read_scaling(view: View) -> scaling.Scaling | None:
    name, config = view.rope_type, view.config
    if not isinstance(name, str):
        raise TypeError(f"rope_type must be a string, got {describe(name)}")
    if name == "default":
        if "rope_type" not in view.parameters and view.parameters.get("factor") not in (None, 1):
            raise ValueError(
                f"a scaling with a factor must have a rope_type, got {_shown(view)}. "
                "Add one, or pass scaling=."
            )
        return None
    if name not in READERS:
        raise ValueError(
            f"rope_type of {view.model} must be one of {['default', *READERS]}, "
            f"got {describe(name)}. Pass scaling=."
        )
    if view.family.own_scaling:
        raise ValueError(f"{view.model} {view.family.own_scaling}. Pass scaling=.")
    is_default = name == view.family.parameters.get("rope_type") and "rope_scaling" in config
    if is_default and not config["rope_scaling"] and not config.get("rope_parameters"):
        raise ValueError(
            f"rope_scaling is {describe(config['rope_scaling'])}, which transformers replaces "
            f"with {name!r} for {view.model}. Pass scaling=."
        )
    key, scaled = view.find("scaled_layers")
    if scaled is not None and len(as_list(key, scaled)) != config.get("num_hidden_layers"):
        raise ValueError(
            f"{key} scales only some layers, {describe(scaled)}. Pass scaling= for the layers "
            f"meant: None for the others, and for these, that of the config without {key}."
        )
    return READERS[name](view)


def _linear(view: View) -> scaling.Scaling:
    return scaling.Linear(_required(view, "factor"))


def _dynamic(view: View) -> scaling.Scaling:
    if not view.parameters.get("alpha"):
        return scaling.DynamicNTK(_required(view, "factor"), _length(view))
    if (factor := _optional(view, "factor")) not in (None, 1):
        raise ValueError(
            "rope_type 'dynamic' takes a factor or an alpha, got both, "
            f"{factor} and {describe(view.parameters['alpha'])}. Pass scaling=."
        )
    return scaling.NTK(_required(view, "alpha"))


def _yarn(view: View) -> scaling.Scaling:
    parameters = view.parameters
    if "factor" not in parameters:  # unlike a null one, which stands for the lengths' ratio
        _required(view, "factor")
    given: dict[str, Any] = {
        key: positive(key, parameters[key])
        for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        if parameters.get(key) not in (None, 0)  # transformers reads a 0 as absent
    }
    stated_scale = _optional(view, "attention_factor")
    if not flag("apply_scale", parameters.get("apply_yarn_scaling", True)):
        stated_scale = stated_scale or 1.0
    elif view.family.latent and view.config.get("yarn"):  # Mistral's MLA scales the softmax
        given = {"mscale": 1.0, "mscale_all_dim": 1.0} | given
    yarn = scaling.YaRN(
        _factor_or_ratio(view),
        _original_length(view),
        truncate=flag("truncate", parameters.get("truncate", True)),
        attention_factor=stated_scale,
        **given,
    )
    if stated_scale is None and (multiplier := _optional(view, "attn_factor")) not in (None, 1):
        return replace(yarn, attention_factor=yarn.scale * multiplier)
    return yarn


def _llama3(view: View) -> scaling.Scaling:
    return scaling.Llama3(
        _required(view, "factor"),
        _original_length(view),
        _required(view, "low_freq_factor"),
        _required(view, "high_freq_factor"),
    )


def _longrope(view: View) -> scaling.Scaling:
    short, long = (
        as_list(key, _present(view, key), most=MAX_HEAD_DIM // 2)
        for key in ("short_factor", "long_factor")
    )
    scale = _optional(view, "attention_factor")
    if scale is None and _optional(view, "long_mscale"):
        scale = _optional(view, "short_mscale")
    return scaling.LongRoPE(short, long, _original_length(view), _factor_or_ratio(view), scale)


def _proportional(view: View) -> scaling.Scaling:
    turning = fraction(view) or view.family.fraction or 1.0
    return scaling.Proportional(turning, _optional(view, "factor") or 1.0)


READERS: dict[str, Callable[[View], scaling.Scaling]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
}


def _shown(view: View) -> str:
    return f"the keys {list(view.parameters)[:20]}"


def _present(view: View, key: str) -> Any:
    if view.parameters.get(key) is None:
        got = "null" if key in view.parameters else _shown(view)
        raise ValueError(
            f"rope_type {view.rope_type!r} needs a value for {key}, got {got}. "
            "Add one, or pass scaling=."
        )
    return view.parameters[key]


def _required(view: View, key: str) -> float:
    return positive(key, _present(view, key))


def _optional(view: View, key: str) -> float | None:
    return None if view.parameters.get(key) is None else _required(view, key)


def _length(view: View) -> int:
    length = view.count("length")
    if length is None:
        raise ValueError(
            f"rope_type {view.rope_type!r} needs max_position_embeddings, got none. "
            "Add it, or pass scaling=."
        )
    return length


def _original_length(view: View) -> int:
    return view.count("original_length") or _length(view)


def _factor_or_ratio(view: View) -> float:
    return _optional(view, "factor") or _length(view) / _original_length(view)
