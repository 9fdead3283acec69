"""Which layers of a config rotate, in groups that see the same config."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config import parameters
from rope_triton.config.families import Family
from rope_triton.config.spellings import rotation_keys
from rope_triton.config.view import View, as_dict, as_list, whole

MAX_GROUPS = 64
RECURRENT_TYPES = ("linear_attention", "mamba", "conv", "recurrent")


def select(model: View, layer_type: str | None) -> tuple[list[View], list[View]]:
    """The groups that `layer_type` asks for, and all those that rotate."""
    if layer_type is not None and not isinstance(layer_type, str):
        raise TypeError(f"layer_type must be a string or None, got {describe(layer_type)}")
    listed = _indices_by_type(model.config)
    keys = rotation_keys(model.config, model.family.known)
    keyed = parameters.keyed_types(model, keys, listed)
    names = list(keyed or listed or parameters.ATTENTION_TYPES)
    if layer_type is not None and layer_type not in (*names, *listed):
        raise ValueError(f"layer_type must be one of {names}, got {describe(layer_type)}")
    by_type = []
    for name in names:
        family = _layer_family(model, name)
        view = View(model.config, family, name, listed.get(name, ()), keyed=bool(keyed))
        if keyed[name] if keyed else _rotates(view):
            by_type.append(view)
    rotating = [view.layer_type for view in by_type]
    if not rotating or layer_type not in (None, *rotating):
        raise ValueError(
            f"{model.model} has no RoPE in layers of layer_type {layer_type or names!r}; "
            f"the types that have it are {rotating}"
        )
    changes = _changes_by_layer(model.config)
    if layer_type is None and not keyed and not changes:
        by_type = [model]
    found = (group for view in by_type for group in _groups(view, keys, changes, listed))
    groups = list(islice(found, MAX_GROUPS + 1))
    if len(groups) > MAX_GROUPS:
        raise ValueError(f"config must have at most {MAX_GROUPS} kinds of layer, got more")
    if layer_type is not None:
        return [group for group in groups if group.layer_type == layer_type], groups
    return [group for group in groups if group.indices] or groups, groups


def _indices_by_type(config: Mapping[str, Any]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(as_list("layer_types", config.get("layer_types"))):
        if not isinstance(name, str):
            raise TypeError(f"layer_types must be a list of strings, got {describe(name)} in it")
        indices.setdefault(name, []).append(index)
        if len(indices) > MAX_GROUPS:
            raise ValueError(f"layer_types must name at most {MAX_GROUPS} types, got more")
    return indices


def _layer_family(model: View, name: str) -> Family:
    family = model.family
    if not (changes := family.layers.get(name)):
        return family
    keys = {**family.keys, **changes.get("keys", {})}
    if "per_layer_config" in model.config:  # which replaces keys such as `global_head_dim`
        keys["head_dim"] = family.keys_of("head_dim")
        changes = {**changes, "head_dim": family.head_dim}
    return replace(family, **{**changes, "keys": keys})


def _rotates(view: View) -> bool:
    if view.layer_type in RECURRENT_TYPES:
        return False
    if view.indices and (flags := view.per_layer(*view.find("layer_flags"))):
        return any(flags)
    family = view.family
    if family.unrotated_needs and view.config.get(family.unrotated_needs, True) is None:
        return True
    return view.layer_type not in family.unrotated


def _changes_by_layer(config: Mapping[str, Any]) -> dict[int, Mapping[str, Any]]:
    changes = {}
    for key, values in as_dict("per_layer_config", config.get("per_layer_config")).items():
        index = whole("each key of per_layer_config", int(key) if str(key).isdecimal() else key, 0)
        changes[index] = as_dict(f"per_layer_config[{index}]", values)
    return changes


def _groups(
    view: View,
    keys: Mapping[str, Any],
    changes: Mapping[int, Mapping[str, Any]],
    listed: Mapping[str, Sequence[int]],
) -> Iterator[View]:
    """Splits a layer type by what `per_layer_config` changes in its rotation."""
    family = view.family
    sizes = [key for name in ("width", "heads", "length") for key in family.keys_of(name)]
    alike: dict[str, tuple[dict[str, Any], list[int]]] = {}
    for index in (view.indices if listed else changes) if changes else ():
        changed = changes.get(index, {})
        own = {key: value for key, value in changed.items() if key in keys or key in sizes}
        own |= rotation_keys(changed, family.known)
        alike.setdefault(repr(own), (own, []))[1].append(index)
    if not listed or not alike:
        alike[repr({})] = {}, list(view.indices)
    for own, indices in alike.values():
        config = ChainMap(own, view.config)  # type: ignore[arg-type]  # only ever read
        group = replace(view, config=config, indices=indices if listed else ())
        stated = {**keys, **{key: value for key, value in own.items() if key not in sizes}}
        yield parameters.gather(group, stated, listed)
