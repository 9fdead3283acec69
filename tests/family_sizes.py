"""`python -m tests.family_sizes` writes `sizes.toml` from the installed transformers."""

import dataclasses
from pathlib import Path

import transformers

from rope_triton.config import families

PATH = Path(families.__file__).with_name("sizes.toml")
SIZES = ("width", "heads", "kv_heads", "head_dim", "length")
HEADER = """\
# The sizes that a config may leave out: the defaults of transformers' config classes.
# Written by `python -m tests.family_sizes`, with a row for each row of families.toml.
"""


def default_of(cls, key):
    """What the class declares. A default that it derives from other keys is no constant."""
    outer, _, name = key.rpartition(".")
    if outer:
        return default_of(cls.sub_configs[outer], name)
    declared = {field.name: field.default for field in dataclasses.fields(cls)}
    value = declared.get(cls.attribute_map.get(name, name), declared.get(name))
    return value if isinstance(value, int) else None


def sizes_of(model_type, family):
    if family.text or not family.rotates:
        return {}
    cls = transformers.CONFIG_MAPPING[model_type]
    unused = ("width", "kv_heads") if family.latent else ()
    found = {
        size: next(filter(None, (default_of(cls, key) for key in family.keys_of(size))), None)
        for size in SIZES
        if size not in unused
    }
    return {size: value for size, value in found.items() if value}


def render():
    lines = [HEADER, f'transformers = "{transformers.__version__}"', "", "[sizes]"]
    for model_type, quirks in sorted(families.read_toml("families.toml").items()):
        sizes = sizes_of(model_type, families.Family(**quirks))
        row = ", ".join(f"{size} = {value}" for size, value in sizes.items())
        lines.append(f"{model_type} = {{ {row} }}" if row else f"{model_type} = {{}}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(render(), encoding="utf-8")
    print("wrote", PATH)
