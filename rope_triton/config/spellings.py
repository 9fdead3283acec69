"""Which keys of a config bear on the rotation, and what each one states."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

MAX_KEYS = 256
TEXT_KEYS = ("text_config", "thinker_config", "llm_config", "language_config", "vlm_config")
BESIDE = " beside "  # joins a wrapper's key to the name of the text config that also has it

# The names under which any engine reads each quantity.
SPELLINGS = {
    quantity: names.split()
    for quantity, names in {
        "base": "rope_theta rotary_emb_base rotary_embedding_base rotary_base rope_base "
        "rope_base_freq rope_freq_base theta layer_rope_theta",
        "fraction": "partial_rotary_factor partial_rotary_factors rotary_pct rope_pct "
        "rotary_percent rope_percent rotary_percentage rotary_emb_fraction",
        "rotary_dim": "rotary_dim rope_dim rotary_emb_dim attn_rotary_emb",
        "rotary_part": "qk_rope_head_dim rope_head_dim",  # which ends a head
        "head_dim": "head_dim attention_head_dim kv_channels head_size d_head",
        "interleave": "rope_interleave rope_interleaved rotary_interleaved rotary_emb_interleaved "
        "rope_traditional",
        "neox": "is_neox_style rope_is_neox_style",
        "mrope_section": "mrope_section xdrope_section",
        "mrope_interleaved": "mrope_interleaved interleaved",
        "has_axes": "use_mrope use_3d_rope rope_3d",
        "rotates": "rope rotary use_rope use_rotary use_rotary_emb use_rotary_embeddings "
        "use_rotary_pos_emb",
        "scheme": "position_embedding_type position_embeddings_type",
        "rope_type": "rope_type type",
        "original_length": "original_max_position_embeddings max_trained_positions",
        "factor": "factor scaling_factor rope_factor rope_scaling_factor rope_scale_factor "
        "rotary_scaling_factor",
        "ramp": "beta_fast beta_slow truncate low_freq_factor high_freq_factor "
        "rope_high_freq_factor short_factor long_factor",
        "alpha": "alpha",
        "llama3": "use_scaled_rope",
        "scaled_types": "yarn_only_types",
        "scale": "attention_factor short_mscale long_mscale",
        "mscale": "mscale mscale_all_dim",
        "attn_factor": "attn_factor",
        "has_scale": "apply_yarn_scaling",
        "temperature": "llama_4_scaling llama_4_scaling_beta attn_temperature_tuning",
        "trained": "lerope",
    }.items()
}
QUANTITIES = {name: quantity for quantity, names in SPELLINGS.items() for name in names}
# Outside `rope_parameters`, these may mean anything.
COMMON_WORDS = ("type", "factor", "alpha", "truncate", "interleaved")

ROPE_WORD = re.compile(
    r"(?<!eu)rope(?!r)|rotary|yarn|(?<![a-z])(ntk|theta)|alibi$|use_nope|mla_nope"
    r"|interpolation_factor|use_long_context",
    re.IGNORECASE,
)
# Keys about another part of the model, about which layers rotate, or about the arithmetic.
HARMLESS = re.compile(
    r"^(vision|visual|vit|audio|image|mm|(sparse_)?index(er)?|mtp|no_rope|ignore_keys|)_"
    r"|(?<![a-z])(precision|fp32|fuse|fusion)|^(use_rope_layers|rotary_value)$"
)
ATTENTION_PART = re.compile(r"att(n|ention)|position")
OTHER_PART = re.compile(r"vis(ion|ual)|vit|audio|image|video|encoder|quant|label|per_layer_config")
LAYER_SCOPE = re.compile(r"(?<![a-z])(swa|sliding|local|global|full|compress)_")


def name_of(path: str) -> str:
    """The key at the end of a path such as `attn_config.rope_theta`."""
    return path.partition(BESIDE)[0].rpartition(".")[2]


def quantity_of(name: str) -> str | None:
    return QUANTITIES.get(LAYER_SCOPE.sub("", name, count=1))


def scope_of(name: str) -> str | None:
    """The layers that a key such as `swa_rope_theta` is about; None for all."""
    word = LAYER_SCOPE.search(name)
    return word and {"swa": "sliding", "local": "sliding", "global": "full"}.get(word[1], word[1])


def rotation_keys(config: Mapping[str, Any], known: bool) -> dict[str, Any]:
    """Each value that bears on the rotation, by its dotted path."""
    found = dict(islice(_search(config, known, "", depth=3), MAX_KEYS + 1))
    if len(found) > MAX_KEYS:
        raise ValueError(f"config must have at most {MAX_KEYS} keys about RoPE, got more")
    return found


def _search(
    values: Mapping[Any, Any], known: bool, prefix: str, depth: int
) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if value is None or not isinstance(key, str) or HARMLESS.search(key):
            continue
        quantity = None if key in COMMON_WORDS else quantity_of(key)
        # A nested head size is that of another kind of attention.
        if ROPE_WORD.search(key) or (quantity and not (prefix and quantity == "head_dim")):
            yield prefix + key, value
        elif depth > 1 and isinstance(value, Mapping) and _may_hold_rope(key, value, known):
            yield from _search(value, known, f"{prefix}{key}.", depth - 1)


def _may_hold_rope(key: str, part: Mapping[str, Any], known: bool) -> bool:
    """Whether a nested dict may describe this model's attention, and not another model's."""
    if key in TEXT_KEYS or ATTENTION_PART.search(key):
        return True
    return not (known or part.get("model_type") or OTHER_PART.search(key))
