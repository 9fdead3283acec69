"""Which layer types a config rotates, and with which `rope_parameters`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rope_triton._core.validators import describe
from rope_triton.config.families import Family
from rope_triton.config.settings import Settings, as_dict, as_list, whole

ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
RECURRENT_TYPES = ("linear_attention", "mamba", "conv", "recurrent")


class Layer(NamedTuple):
    settings: Settings
    parameters: Mapping[str, Any]
    keyed: bool  # whether the model keeps its parameters by layer type


def select(model: Settings, layer_type: str | None) -> dict[str | None, Layer]:
    """The layer type asked for, or for None, every one that may have a rotation of its own."""
    if layer_type is not None and not isinstance(layer_type, str):
        raise TypeError(f"layer_type must be a string or None, got {describe(layer_type)}")
    listed = _listed_types(model.config)
    parameters = _parameters(model)
    keyed = _by_layer_type(model, parameters, listed)
    names = list(keyed or dict.fromkeys(listed or ATTENTION_TYPES))
    if layer_type is not None and layer_type not in (*names, *listed):
        raise ValueError(f"layer_type must be one of {names}, got {describe(layer_type)}")
    rotating = [
        name
        for name in names
        if (keyed[name] is not None if keyed else _rotates(model, name, listed))
    ]
    if not rotating or (layer_type is not None and layer_type not in rotating):
        raise ValueError(
            f"{model.model} has no RoPE in layers of layer_type {layer_type or names!r}; "
            f"the types that have it are {rotating}"
        )
    if layer_type is not None:
        rotating = [layer_type]
    elif not keyed and not model.config.get("per_layer_config"):
        return {None: Layer(model, parameters, False)}
    return {
        name: Layer(_view(model, name, listed), keyed[name] if keyed else parameters, bool(keyed))
        for name in [name for name in rotating if name in listed] or rotating
    }


def _listed_types(config: Mapping[str, Any]) -> Sequence[str]:
    listed = as_list("layer_types", config.get("layer_types"))
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"layer_types must be a list of strings, got {describe(listed)}")
    return listed


def _parameters(model: Settings) -> Mapping[str, Any]:
    old, new = (as_dict(key, model.config.get(key)) for key in ("rope_scaling", "rope_parameters"))
    return old or new or model.family.parameters


def _is_keyed(parameters: Mapping[str, Any], listed: Sequence[str] = ()) -> bool:
    return any(isinstance(value, Mapping) or key in listed for key, value in parameters.items())


def _by_layer_type(
    model: Settings, parameters: Mapping[str, Any], listed: Sequence[str]
) -> dict[str, Any]:
    """Each layer type's parameters, None for no RoPE. Empty if all layers share theirs."""
    family = model.family
    if _is_keyed(parameters, listed):
        # Families with old-style keys for each type fill in any type that is left out.
        implied: dict[str, Any] = {name: {} for name in family.layers if not family.parameters}
        return implied | {
            name: None if value is None else as_dict(f"rope_parameters[{name!r}]", value)
            for name, value in parameters.items()
            if isinstance(value, Mapping) or name in (*listed, *ATTENTION_TYPES)
        }
    if not family.layers and not _is_keyed(family.parameters):
        return {}
    return _spread(model, parameters, listed)


def _spread(model: Settings, shared: Mapping[str, Any], listed: Sequence[str]) -> dict[str, Any]:
    """Hands an old-style scaling to the layer types that the family scales."""
    family, config = model.family, model.config
    own = as_dict("rope_parameters", config.get("rope_parameters"))
    keyed = _by_layer_type(model, own, listed) if _is_keyed(own, listed) else {}
    layers = {name: _layer_family(family, name) for name in family.layers}
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    takers = [name for name, layer in layers.items() if layer.scaled]
    if shared and not (takers and (key == "rope_scaling" or family.flat_parameters)):
        raise ValueError(
            f"{key} of {model.model} must be keyed by layer type, got {describe(dict(shared))}"
        )
    if "type" in shared and "rope_type" not in shared and not family.flat_parameters:
        raise ValueError(
            f"rope_scaling of {model.model} must name its rope_type, got only "
            f"type={describe(shared['type'])}, which transformers ignores for this model. "
            "Rename the key to rope_type to scale, or remove rope_scaling."
        )
    keyed = keyed or {name: {} for name in layers}
    for name in takers:
        taken = {key: value for key, value in shared.items() if key not in layers[name].ignored}
        if layers[name].yarn_scale and taken.get("rope_type", taken.get("type")) == "yarn":
            taken.setdefault("attention_factor", layers[name].yarn_scale)
        keyed[name] = {**(keyed.get(name) or {}), **taken}
    return keyed


def _rotates(model: Settings, name: str, listed: Sequence[str]) -> bool:
    if name in RECURRENT_TYPES:
        return False
    if listed and (flags := _view(model, name, listed).per_layer(*model.find("layer_flags"))):
        return any(flags)
    family = model.family
    if family.unrotated_needs and model.config.get(family.unrotated_needs, True) is None:
        return True
    return name not in family.unrotated


def _layer_family(family: Family, name: str) -> Family:
    changes = family.layers.get(name, {})
    return replace(family, **{**changes, "keys": {**family.keys, **changes.get("keys", {})}})


def _view(model: Settings, name: str, listed: Sequence[str]) -> Settings:
    indices = [index for index, listed_name in enumerate(listed) if listed_name == name]
    family, config = _layer_family(model.family, name), model.config
    if "per_layer_config" not in config:
        return Settings(config, family, indices)

    # This replaces older keys for a layer type's head size, such as `global_head_dim`.
    keys = {**family.keys, "head_dim": model.family.keys_of("head_dim")}
    family = replace(family, head_dim=model.family.head_dim, keys=keys)
    changes = {
        whole("each key of per_layer_config", int(key) if str(key).isdecimal() else key, 0): value
        for key, value in as_dict("per_layer_config", config["per_layer_config"]).items()
    }
    views = [
        Settings({**config, **as_dict(f"per_layer_config[{i}]", changes.get(i))}, family, indices)
        for i in (indices if listed else [-1, *changes])
    ] or [Settings(config, family)]
    for quantity in ("head_dim", "base", "fraction"):
        key, first = views[0].find(quantity)
        if any(view.find(quantity)[1] != first for view in views):
            raise ValueError(
                f"per_layer_config must give every {name!r} layer in layer_types the same {key}, "
                "got several. Pass one layer's own config, such as config.per_layer_config[0]."
            )
    return views[0]
