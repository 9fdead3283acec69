"""The arguments that name a model's rotation."""

import argparse
import re
from typing import Any, get_args

from rope_triton import scaling
from rope_triton.arguments import Pairing
from rope_triton.config.source import HUB_ADVICE
from rope_triton.module import Rope

OVERRIDES = ("pairing", "base", "head_dim", "rotary_dim", "rotary_start", "scale")
BY_FACTOR = {"linear": scaling.Linear, "ntk": scaling.NTK}
BY_FACTOR_AND_LENGTH = {
    "dynamic": scaling.DynamicNTK,
    "yarn": scaling.YaRN,
    "llama3": scaling.Llama3,
}


def add_config_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "config",
        nargs=None if required else "?",
        help="a config.json, a params.json, or its folder",
    )
    parser.add_argument("--layer-type", help="for a model whose layers rotate differently")
    parser.add_argument("--pairing", choices=get_args(Pairing), help="for an unknown model type")
    replaces = "overrides the config's"
    parser.add_argument("--base", type=float, help=replaces)
    parser.add_argument("--head-dim", type=int, help=replaces)
    parser.add_argument("--rotary-dim", type=int, help=replaces)
    parser.add_argument("--rotary-start", type=int, help=replaces)
    parser.add_argument("--scale", type=float, help=replaces)
    parser.add_argument(
        "--scaling", choices=["none", *BY_FACTOR, *BY_FACTOR_AND_LENGTH], help=replaces
    )
    parser.add_argument("--factor", type=float, help="the scaling's")
    parser.add_argument("--original-length", type=int, help="the length trained on")
    parser.add_argument("--text-only", action="store_true", help="ignore the position axes")


def rope_from(arguments: argparse.Namespace) -> Rope:
    given = {name: getattr(arguments, name) for name in OVERRIDES}
    overrides = {name: value for name, value in given.items() if value is not None}
    overrides |= _scaling(arguments) | ({"axes": None} if arguments.text_only else {})
    if arguments.config is None:
        if arguments.layer_type is not None:
            raise ValueError(f"--layer-type {arguments.layer_type} needs a config, got none")
        return Rope(overrides.pop("head_dim", 128), **overrides)
    try:  # no command needs the temperature
        return Rope.from_config(
            arguments.config, layer_type=arguments.layer_type, temperature=None, **overrides
        )
    except (FileNotFoundError, ValueError) as error:
        raise ValueError(_for_the_shell(str(error))) from error


def _scaling(arguments: argparse.Namespace) -> dict[str, Any]:
    name, factor, length = arguments.scaling, arguments.factor, arguments.original_length
    needs = (name not in (None, "none"), name in BY_FACTOR_AND_LENGTH)
    for option, value, needed in zip(
        ("--factor", "--original-length"), (factor, length), needs, strict=True
    ):
        if needed != (value is not None):
            raise ValueError(
                f"--scaling {name or 'none'} {'needs' if needed else 'takes no'} {option}"
            )
    if name in BY_FACTOR:
        return {"scaling": BY_FACTOR[name](factor)}
    if name in BY_FACTOR_AND_LENGTH:
        return {"scaling": BY_FACTOR_AND_LENGTH[name](factor, length)}
    return {"scaling": None} if name else {}


def _for_the_shell(message: str) -> str:
    """`from_config` advises keywords, which here are options."""
    phrases = {
        HUB_ADVICE: "For a model on the Hub, download its config.json and pass that file.",
        "Pass frequencies=.": "No option gives those: use Rope.from_config in Python.",
        "layer_type must": "--layer-type must",
    }
    for python, shell in phrases.items():
        message = message.replace(python, shell)
    message = re.sub(r"axes=(, or axes=None for text alone)?", "--text-only", message)
    keyword = rf"\b({'|'.join([*OVERRIDES, 'scaling', 'layer_type'])})=(?:'(\w+)')?(?!\w)"
    return re.sub(keyword, lambda m: f"--{m[1].replace('_', '-')} {m[2] or ''}".rstrip(), message)
