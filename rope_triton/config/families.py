"""The schema of `families.toml` and `sizes.toml`: what a config leaves to its `model_type`."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

from rope_triton.config.spellings import SPELLINGS

# The config keys that hold each quantity, best first, unless a family spells it otherwise.
USUAL_KEYS: Mapping[str, Sequence[str]] = {
    "width": ["hidden_size"],
    "heads": ["num_attention_heads"],
    "kv_heads": ["num_key_value_heads"],
    "head_dim": ["head_dim"],
    "length": ["max_position_embeddings"],
    "original_length": ["original_max_position_embeddings"],
    "base": ["rope_theta"],
    "fraction": ["partial_rotary_factor"],
    "mrope_section": ["mrope_section"],
    "temperature_tuning": ["attn_temperature_tuning"],
    "layer_flags": ["no_rope_layers", "use_rope_layers"],
    "scaled_layers": ["rope_scaling_layers"],
    "rotary_dim": [],
    "interleave": [],
    "multi_query": [],
    "layer_bases": [],
}


@dataclass(frozen=True)
class Family:
    """A row of `families.toml`, with its row of `sizes.toml`."""

    # What a quantity is when the config has none of its keys. The first five are sizes.
    width: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    length: int | None = None
    original_length: int | None = None
    base: float | None = 10_000.0
    fraction: float | None = None  # None: unscaled RoPE ignores `partial_rotary_factor`
    rotary_dim: int | None = None
    interleave: bool = True  # False in a config turns `pairing` into "half"
    multi_query: bool = False
    temperature_tuning: bool = False
    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)

    # Which channels turn, and by which position.
    pairing: str = "half"
    latent: bool = False  # MLA: the rotated channels are a tensor of their own, with one key head
    trailing: bool = False  # the last channels turn, not the first
    width_multiple: int = 1  # attention is this many times wider than `hidden_size`
    axes: str | None = None  # a name in `position_axes.ORDERS` or `position_axes.AXIAL`
    mrope_section: Sequence[int] | None = None

    # Frequencies.
    parameters: Mapping[str, Any] = field(default_factory=dict)  # default `rope_parameters`
    types: Mapping[str, str] = field(default_factory=dict)  # own names for values of `rope_type`

    # Layers. Each entry of `layers` replaces fields of the row for one layer type.
    layers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    scaled: bool = False  # this layer type takes a `rope_scaling` that names no layer type
    flat_parameters: bool = False  # and likewise `rope_parameters`
    ignored: Sequence[str] = ()  # keys of those that do not reach this layer type
    yarn_scale: float | None = None  # the `attention_factor` that they imply for YaRN
    unrotated: Sequence[str] = ()  # layer types without RoPE
    unrotated_needs: str | None = None  # a key that, when null, gives every layer RoPE

    # Refusals.
    rotates: bool = True
    switch: Mapping[str, Any] | None = None  # RoPE is used if `key`, or `default`, equals `on`
    needs: Mapping[str, str] = field(default_factory=dict)  # keyword: why the config lacks it
    takes_parameters: bool = True  # False: its code has plain RoPE built in
    own_scaling: str | None = None  # why no scaling of this model can be read
    harmless: Sequence[str] = ()  # "key" or "key=value" that only seems to bear on the rotation

    # Models that wrap a text model.
    text: str | None = None  # its `model_type`
    any_text: bool = False  # its config may name another
    text_defaults: Mapping[str, Any] = field(default_factory=dict)
    flat: bool = False  # older files have its keys at the top level

    # Configs that have no row.
    known: bool = True
    label: str | None = None  # stands for `model_type` in messages

    def keys_of(self, quantity: str) -> Sequence[str]:
        return self.keys.get(quantity, USUAL_KEYS[quantity])


UNKNOWN = Family(
    known=False,
    base=None,
    fraction=1.0,
    keys={name: SPELLINGS[name] for name in ("base", "fraction", "rotary_dim", "head_dim")},
)
# Meta's and Mistral's own format. Its default base differs from model to model.
PARAMS_JSON = Family(
    label="params.json",
    base=None,
    fraction=1.0,
    pairing="interleaved",
    keys={"width": ["dim"], "heads": ["n_heads"], "kv_heads": ["n_kv_heads"]},
)


def read_toml(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


@functools.cache
def table() -> Mapping[str, Family]:
    sizes, quirks = read_toml("sizes.toml")["sizes"], read_toml("families.toml")
    return {name: Family(**sizes.get(name, {}), **row) for name, row in quirks.items()}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = config.get("model_type") or ""
    if model_type in table():
        return table()[model_type]
    is_params = model_type in ("", "transformer") and "dim" in config and "n_heads" in config
    family = PARAMS_JSON if is_params else UNKNOWN
    if config.get("qk_rope_head_dim") and config.get("qk_nope_head_dim"):
        return replace(family, latent=True, keys={**family.keys, "head_dim": ["qk_rope_head_dim"]})
    return family
