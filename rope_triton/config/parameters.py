"""Joins every dict of RoPE parameters that a config has into one for a layer type."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from rope_triton.config.spellings import BESIDE, MAX_KEYS, name_of, quantity_of
from rope_triton.config.view import PARAMETER_NAMES, Statement, View, as_dict

ATTENTION_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
DICT_KEYS = ("rope_parameters", "rope_scaling", "yarn")  # where they differ, the last one is read
MISTRAL_NAMES = {"beta": "beta_fast", "alpha": "beta_slow", "apply_scale": "apply_yarn_scaling"}


def keyed_types(model: View, keys: Mapping[str, Any], listed: Collection[str]) -> dict[str, bool]:
    """Whether each layer type rotates. Empty if all layers have the same parameters."""
    family = model.family
    # Families with old-style keys for each type fill in any type that is left out.
    rotates = {} if family.parameters else dict.fromkeys(family.layers, True)
    stated = [_by_type(model, values, listed) for values in _dicts(keys).values()]
    for entries in stated if any(stated) else [_by_type(model, family.parameters, listed)]:
        rotates |= {name: entry is not None for name, entry in entries.items()}
    return rotates


def gather(view: View, keys: Mapping[str, Any], listed: Collection[str]) -> View:
    """`view` with its `parameters`, and with every statement that they must agree with."""
    statements = [
        Statement(path, name_of(path), value)
        for path, value in keys.items()
        if name_of(path) not in DICT_KEYS
    ]
    dicts = _dicts(keys)
    defaults = _meta_scaling(keys)
    if not any(_by_type(view, values, listed) or not view.keyed for values in dicts.values()):
        defaults = defaults or _family_defaults(view, listed)
    for path, values in dicts.items():
        statements += _statements(view, path, values, listed)

    parameters = dict(defaults)
    for path, name, value, is_parameter in statements:
        if not is_parameter or (value is None and name in parameters):
            continue
        if name == "rope_type" and (value is None or (value == "default" and BESIDE in path)):
            continue
        parameters[name] = value
    if view.family.yarn_scale and parameters.get("rope_type") == "yarn":
        parameters.setdefault("attention_factor", view.family.yarn_scale)
    return replace(view, parameters=parameters, statements=statements)


def _dicts(keys: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    paths = [path for key in DICT_KEYS for path in keys if name_of(path) == key and keys[path]]
    dicts = {path: as_dict(path, keys[path]) for path in paths}
    _check_size(" and ".join(paths[:3]), sum(map(len, dicts.values())))
    return dicts


def _check_size(path: str, size: int) -> None:
    if size > MAX_KEYS:
        raise ValueError(f"{path} must have at most {MAX_KEYS} keys, got {size}")


def _by_type(view: View, values: Mapping[str, Any], listed: Collection[str]) -> dict[str, Any]:
    """The entries of `values` that are layer types' own parameters, or None for no RoPE."""
    family = view.family
    any_name = not listed and not family.layers
    return {
        name: entry
        for name, entry in values.items()
        if name in listed
        or name in (*ATTENTION_TYPES, *family.layers)
        or isinstance(family.parameters.get(name), Mapping)
        or (any_name and isinstance(entry, Mapping) and "rope_theta" in entry)
    }


def _family_defaults(view: View, listed: Collection[str]) -> Mapping[str, Any]:
    defaults = view.family.parameters
    if view.keyed:
        return _by_type(view, defaults, listed).get(view.layer_type or "") or {}
    stated = [name for quantity, name in PARAMETER_NAMES.items() if view.given(quantity)]
    return {name: value for name, value in defaults.items() if name not in stated}


def _meta_scaling(keys: Mapping[str, Any]) -> Mapping[str, Any]:
    """Meta's code fixes two of the numbers. A file gives the other two, or says too little."""
    factor, high = keys.get("rope_scaling_factor"), keys.get("rope_high_freq_factor")
    if not (keys.get("use_scaled_rope") and factor and high):
        return {}
    fixed = {"low_freq_factor": 1, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, "high_freq_factor": high, **fixed}


def _statements(
    view: View, path: str, values: Mapping[str, Any], listed: Collection[str]
) -> list[Statement]:
    """What one dict says to these layers."""
    family = view.family
    if not view.keyed:
        return _spelled(view, path, values, family.takes_parameters)
    if entries := _by_type(view, values, listed):
        own_path = f"{path}.{view.layer_type}"
        own = as_dict(own_path, entries.get(view.layer_type or ""))
        _check_size(own_path, len(own))
        others = {name: value for name, value in values.items() if name not in entries}
        return _spelled(view, own_path, own, True) + _spelled(view, path, others, False)

    # One dict for all layer types reaches those that the family scales.
    has_taker = any(layer.get("scaled") for layer in family.layers.values())
    if not has_taker or (name_of(path) == "rope_parameters" and not family.flat_parameters):
        return _spelled(view, path, values, False)
    return [
        statement._replace(is_parameter=family.scaled and statement.name not in family.ignored)
        for statement in _spelled(view, path, values, False)
        if family.scaled or quantity_of(statement.name) in ("base", "fraction", "temperature")
    ]


def _spelled(view: View, path: str, values: Mapping[str, Any], taken: bool) -> list[Statement]:
    """One statement a key, in transformers' spelling, with `rope_type` after `type`."""
    is_mistral = name_of(path) == "yarn"
    names = {"type": "rope_type"} | (MISTRAL_NAMES if is_mistral else {})
    statements = [Statement(path, "rope_type", "yarn", taken)] if is_mistral else []
    outer, beside, inner = path.partition(BESIDE)
    for key in sorted(values, key=lambda key: key == "rope_type"):
        name, value = names.get(key, str(key)), values[key]
        if name == "rope_type" and isinstance(value, str):
            value = view.family.types.get(value, value)
        statements.append(Statement(f"{outer}.{key}{beside}{inner}", name, value, taken))
    return statements
