"""How many heads of q and of k a model rotates."""

from typing import Any

from rope_triton.config.families import family_of
from rope_triton.config.source import load
from rope_triton.config.view import View, flag


def head_counts(config: Any) -> tuple[int, int]:
    """`(q_heads, kv_heads)` at the config's top level. MLA rotates one key head for all."""
    values = load(config)
    model = View(values, family_of(values))
    heads = model.count("heads")
    if heads is None:
        raise ValueError(f"config of {model.model} must have {model.find('heads')[0]}, got none")
    # Falcon's newer layout ignores `multi_query`.
    multi_query = flag(*model.find("multi_query")) and not values.get("new_decoder_architecture")
    if model.family.latent or multi_query:
        return heads, 1
    return heads, model.count("kv_heads") or heads
