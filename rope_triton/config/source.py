"""From what the user passes to the text model's config, as a plain dict."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config.families import Family, family_of
from rope_triton.config.spellings import BESIDE, TEXT_KEYS, name_of, quantity_of, rotation_keys

MAX_FILE_BYTES = 32 * 2**20  # label maps and quantisation lists take a config to a few MiB
MAX_NESTING = 8
HUB_ADVICE = "For a model on the Hub, pass transformers.AutoConfig.from_pretrained(name)."
FILE_NAMES = ("config.json", "params.json")


def load(config: Any) -> dict[str, Any]:
    """The text model's config, from a config object, a dict, a JSON file or its folder."""
    values = _as_mapping(config)
    for _ in range(MAX_NESTING):
        inner = _text_config(values)
        if inner is None:
            return dict(values)
        values = inner
    raise ValueError(f"config must nest its text config under {MAX_NESTING} deep, got more")


def _as_mapping(config: Any, name: str = "config") -> Mapping[str, Any]:
    values = config
    if name == "config" and isinstance(config, (str, os.PathLike)):
        values = _read(Path(config).expanduser())
    elif not isinstance(config, type) and callable(getattr(config, "to_dict", None)):
        values = config.to_dict()
    if not isinstance(values, Mapping):
        paths = ", a config.json or its folder" if name == "config" else ""
        raise TypeError(
            f"{name} must be a dict or a transformers config{paths}, got {describe(config)}"
        )
    if not isinstance(values.get("model_type"), str | None):
        raise TypeError(f"model_type must be a string, got {describe(values['model_type'])}")
    return values


def _read(path: Path) -> Mapping[str, Any]:
    if os.path.isdir(path):
        files = [path / name for name in FILE_NAMES]
        path = next(filter(os.path.exists, files), files[0])
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"config must be a config.json, a params.json or its folder, got {str(path)[:300]!r}, "
            f"which does not exist. {HUB_ADVICE}"
        )
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(
            f"config must be a JSON file of at most {MAX_FILE_BYTES >> 20} MiB, got {path}, "
            "which is larger. Pass the model's config.json, not its weights."
        )
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"config must be JSON in UTF-8, UTF-16 or UTF-32, got {path}: {error}"
        ) from None
    if not isinstance(values, dict):
        raise ValueError(f"config must hold a JSON object, got {describe(values)} in {path}")
    return values


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """One step towards the text model; None on arrival."""
    family = family_of(config)
    if family.known and family.text is None:
        return None
    for key in TEXT_KEYS:
        if config.get(key) is not None:
            inner = _with_outer_keys(config, key, family)
            defaults = dict(family.text_defaults)
            dicts = (inner.get("rope_parameters"), inner.get("rope_scaling"))
            if any(isinstance(values, Mapping) and "rope_theta" in values for values in dicts):
                defaults.pop("rope_theta", None)  # it would pass for a second statement
            inner = defaults | inner
            if family.text and not (family.any_text and inner.get("model_type")):
                inner["model_type"] = family.text
            return inner
    if not family.known:
        return None
    # Vision configs repeat the outer model_type too, but count their heads in `num_heads`.
    if family.flat and "num_attention_heads" in config:
        return {**config, "model_type": family.text}
    raise ValueError(
        f"a config of model_type {config['model_type']!r} must have a text_config, got none. "
        "Pass the model's whole config, or set model_type to that of the part that you mean, "
        f"such as {family.text!r}."
    )


def _with_outer_keys(config: Mapping[str, Any], key: str, family: Family) -> dict[str, Any]:
    """`config[key]`, with what the keys beside it say about the rotation."""
    inner = dict(_as_mapping(config[key], key))
    outer = {name: config[name] for name in config if name not in (key, *family.harmless)}
    for path, value in rotation_keys(outer, known=True).items():
        if quantity_of(name_of(path)) != "head_dim" and inner.get(path) != value:
            inner[path if inner.get(path) is None else f"{path}{BESIDE}{key}"] = value
    return inner
