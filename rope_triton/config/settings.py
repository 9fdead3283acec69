"""Looks quantities up in a config under its family's keys, and checks what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rope_triton._core.validators import check_int, check_number, describe
from rope_triton.config.families import Family


def positive(key: str, value: Any) -> float:
    check_number(key, value)
    if not 0 < value < 1e300:  # JSON's integers can be too large for a float
        raise ValueError(f"{key} must be positive and finite, got {describe(value)}")
    return float(value)


def whole(key: str, value: Any, least: int = 1) -> int:
    """Some JSON writers turn 4096 into 4096.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    check_int(key, value, least)
    if value >= 2**63:
        raise ValueError(f"{key} must fit in 64 bits, got {describe(value)}")
    return int(value)


def flag(key: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise TypeError(f"{key} must be true or false, got {describe(value)}")
    return bool(value)


def as_list(key: str, value: Any) -> Sequence[Any]:
    if value is not None and not isinstance(value, (list, tuple)):
        raise TypeError(f"{key} must be a list, got {describe(value)}")
    return value or ()


def as_dict(key: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{key} must be a dict, got {describe(value)}")
    return value or {}


@dataclass(frozen=True)
class Settings:
    """A config as the layers of one type see it."""

    config: Mapping[str, Any]
    family: Family
    indices: Sequence[int] = ()  # of those layers; empty for all

    @property
    def model(self) -> str:
        return f"model_type {self.config.get('model_type')!r}"

    def given(self, quantity: str) -> tuple[str, Any] | None:
        """The key and value in the config, if it has one. A dot in a key descends."""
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

    def shared(self, key: str, value: Any, keyword: str) -> float:
        """A number, or what the rotating layers have in common in a list of them."""
        if not isinstance(value, (list, tuple)):
            return positive(key, value)
        distinct = {positive(key, entry) for entry in self.per_layer(key, value) if entry != 0}
        if len(distinct) != 1:
            raise ValueError(
                f"{key} must have one value for the layers meant, got {describe(sorted(distinct))}."
                f" Pass a layer_type= from the config's layer_types, or {keyword}=."
            )
        return distinct.pop()
