"""The attention temperature, which configs state in three ways."""

from collections.abc import Iterator
from typing import Any

from rope_triton._core.validators import describe
from rope_triton.config.view import View, as_dict, positive, whole
from rope_triton.scaling import Temperature

BETA = "llama_4_scaling_beta"
LENGTH = "original_max_position_embeddings"


def read_temperature(view: View, layer_type: str | None) -> Temperature | None:
    """`layer_type` is the caller's."""
    stated = dict(_temperatures(view))
    if len(set(stated.values())) > 1:
        raise ValueError(f"config must state one temperature, got {stated}. Pass temperature=.")
    found = next(iter(stated.values()), None)
    # Llama 4 lists every layer without RoPE as "full_attention".
    if found and found.unrotated_only and layer_type not in (None, "full_attention"):
        return None
    return found


def _temperatures(view: View) -> Iterator[tuple[str, Temperature | None]]:
    _, length = view.find("original_length")
    if (beta := view.parameters.get(BETA)) is not None:
        yield BETA, _stepped(BETA, beta, length)
    for path, name, value, _ in view.statements:
        if name == BETA and value not in (None, beta):
            yield f"{path} = {describe(value)}", _stepped(path, value, length)
        elif name == "llama_4_scaling" and (values := as_dict(path, value)):
            if values.keys() != {"beta", LENGTH}:
                raise ValueError(
                    f"{path} must have the keys beta and {LENGTH}, got {describe(list(values))}. "
                    "Pass temperature=."
                )
            yield path, _stepped(f"{path}.beta", values["beta"], values[LENGTH])
    key, tuning = view.find("temperature_tuning")
    if tuning is not None and not isinstance(tuning, int):  # published files have 4 for true
        raise TypeError(f"{key} must be true or false, got {describe(tuning)}")
    if tuning and (beta := view.config.get("attn_scale", 0.1)) != 0:
        length = whole("floor_scale", view.config.get("floor_scale", 8192))
        yield key, Temperature(positive("attn_scale", beta), length, offset=1, unrotated_only=True)


def _stepped(key: str, beta: Any, length: Any) -> Temperature | None:
    if beta == 0:
        return None
    if length is None:
        raise ValueError(f"{key} needs {LENGTH}, got none. Pass temperature=.")
    return Temperature(positive(key, beta), whole(LENGTH, length))
