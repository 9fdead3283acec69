"""From what the user passes to the text model's config, as a plain dict."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config.families import UNKNOWN, family_of

MAX_FILE_BYTES = 32 * 2**20  # label maps and quantisation lists take a config to a few MiB
MAX_NESTING = 8
TEXT_KEYS = ("text_config", "thinker_config", "llm_config", "language_config", "vlm_config")


def load(config: Any) -> dict[str, Any]:
    """The text model's config, from a config object, a dict, a `config.json` or its folder."""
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
        path /= "config.json"
    if not os.path.exists(path):
        raise FileNotFoundError(
            f"config must be a config.json or its folder, got {str(path)[:300]!r}, which does not "
            "exist. For a model on the Hub, pass transformers.AutoConfig.from_pretrained(name)."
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
    if family is not UNKNOWN and family.text is None:
        return None
    for key in TEXT_KEYS:
        if config.get(key) is not None:
            inner = {**family.text_defaults, **_as_mapping(config[key], key)}
            if family.text and not (family.any_text and inner.get("model_type")):
                inner["model_type"] = family.text
            return inner
    if family is UNKNOWN:
        return None
    # Vision configs repeat the outer model_type too, but count their heads in `num_heads`.
    if family.flat and "num_attention_heads" in config:
        return {**config, "model_type": family.text}
    raise ValueError(
        f"a config of model_type {config['model_type']!r} must have a text_config, got none. "
        "Pass the model's whole config, or set model_type to that of the part that you mean, "
        f"such as {family.text!r}."
    )
