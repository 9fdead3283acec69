"""Looks quantities up in a config under its family's keys, and checks what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rope_triton._core.validators import describe
from rope_triton.config.families import Family
from rope_triton.scaling import check_length, check_positive

# What `rope_parameters` calls the quantities that the top level may hold as well.
PARAMETER_NAMES = {
    "base": "rope_theta",
    "fraction": "partial_rotary_factor",
    "original_length": "original_max_position_embeddings",
    "mrope_section": "mrope_section",
}


def positive(key: str, value: Any) -> float:
    check_positive(**{key: value})
    return float(value)


def whole(key: str, value: Any, least: int = 1) -> int:
    """Some JSON writers turn 4096 into 4096.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_length(key, value, least)
    return int(value)


def flag(key: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise TypeError(f"{key} must be true or false, got {describe(value)}")
    return bool(value)


def as_list(key: str, value: Any, most: int | None = None) -> Sequence[Any]:
    if value is not None and not isinstance(value, (list, tuple)):
        raise TypeError(f"{key} must be a list, got {describe(value)}")
    if value and most is not None and len(value) > most:
        raise ValueError(f"{key} must have at most {most} entries, got {len(value)}")
    return value or ()


def as_dict(key: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{key} must be a dict, got {describe(value)}")
    return value or {}


class Statement(NamedTuple):
    """One thing that a config says about the rotation."""

    path: str  # where, as messages show it
    name: str  # its key, in transformers' spelling if it is one of `rope_parameters`
    value: Any
    is_parameter: bool = False  # whether it is among these layers' own `rope_parameters`


@dataclass(frozen=True)
class View:
    """A config as some of its layers see it."""

    config: Mapping[str, Any]
    family: Family
    layer_type: str | None = None
    indices: Sequence[int] = ()  # of those layers; empty for all
    parameters: Mapping[str, Any] = field(default_factory=dict)
    statements: Sequence[Statement] = ()
    keyed: bool = False  # whether the model keeps its parameters by layer type

    @property
    def model(self) -> str:
        return self.family.label or f"model_type {describe(self.config.get('model_type'))}"

    @property
    def rope_type(self) -> Any:
        return self.parameters.get("rope_type", "default")

    def given(self, quantity: str) -> tuple[str, Any] | None:
        """The key and value that hold, if there are any. A dot in a key descends."""
        if (name := PARAMETER_NAMES.get(quantity)) and name in self.parameters:
            return name, self.parameters[name]
        for key in self.family.keys_of(quantity):
            outer, _, name = key.rpartition(".")
            values = as_dict(outer, self.config.get(outer)) if outer else self.config
            if name in values:
                return key, values[name]
        return None

    def find(self, quantity: str) -> tuple[str, Any]:
        """The key and its value, or else the family's default, which may be None."""
        key = (*self.family.keys_of(quantity), quantity)[0]
        return self.given(quantity) or (key, getattr(self.family, quantity, None))

    def count(self, quantity: str) -> int | None:
        key, value = self.find(quantity)
        return None if value is None else whole(key, value)

    def per_layer(self, key: str, values: Any) -> Sequence[Any]:
        """These layers' entries of a list that has one for every layer."""
        values = as_list(key, values)
        if values and self.indices and self.indices[-1] >= len(values):
            raise ValueError(f"{key} must have an entry for each of layer_types, got {len(values)}")
        return [values[i] for i in self.indices] if values and self.indices else values

    def entries(self, key: str, value: Any) -> Sequence[Any]:
        """A lone value, or the rotating layers' entries of a list."""
        if not isinstance(value, (list, tuple)):
            return [value]
        return [entry for entry in self.per_layer(key, value) if entry != 0]

    def single(self, key: str, value: Any, keyword: str) -> float:
        """The one number among `entries`."""
        distinct = {positive(key, entry) for entry in self.entries(key, value)}
        if len(distinct) != 1:
            raise ValueError(
                f"{key} must have one value for the layers meant, got {describe(sorted(distinct))}."
                f" Pass a layer_type= from the config's layer_types, or {keyword}=."
            )
        return distinct.pop()
