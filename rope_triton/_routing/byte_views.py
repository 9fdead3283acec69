"""Engines hold fp8 as uint8. Inductor copies, and may misplace, a write through `.view(dtype)`.

So the op gets the bytes themselves, and takes that view as it runs.
"""

import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rope_triton._core import library
from rope_triton._core.call import Call
from rope_triton._core.validators import FP8


def write_bytes_instead(module: GraphModule) -> None:
    """Edit a graph that dynamo has traced."""
    graph, write = module.graph, torch.ops.rope_triton.write_.default
    for node in graph.find_nodes(op="call_function", target=write):
        written, inputs, text, offset = node.args
        with graph.inserting_before(node):
            found = [_as_bytes(x) or x for x in written]
        formats = tuple(
            None if x is own else FP8.index(_example(own).dtype)
            for x, own in zip(found, written, strict=True)
        )
        if found != list(written):
            tensors = [_example(x) for x in (*written, *inputs)]
            call = Call.unpack(*library.decode(tensors, text, offset))
            text = library.encode(*call.replace(byte_formats=formats).pack()[:2]).text
            node.args = found, inputs, text, offset
            module.recompile()


def as_fp8(written: list[Tensor], formats: tuple[int | None, ...]) -> list[Tensor]:
    return [x if i is None else x.view(FP8[i]) for x, i in zip(written, formats, strict=True)]


def _example(node: Node) -> Tensor:
    """Of a split, any one part."""
    value = node.meta.get("example_value")
    return value[0] if isinstance(value, (tuple, list)) and value else value  # type: ignore[return-value]


def _as_bytes(node: Node) -> Node | None:
    """The same views, of the uint8 tensor that this fp8 one comes from."""
    parent = node.args[0] if node.args else None
    if not isinstance(parent, Node):
        return None
    own, source = _example(node), _example(parent)
    if not (isinstance(source, Tensor) and isinstance(own, Tensor) and own.dtype in FP8):
        return None
    if own.untyped_storage() is not source.untyped_storage():
        return None
    if source.dtype == torch.uint8:
        return parent if (own.shape, own.stride()) == (source.shape, source.stride()) else None
    if source.dtype != own.dtype or (above := _as_bytes(parent)) is None:
        return None
    if own is source and node.target is not operator.getitem:  # an in-place op, which has run
        return above
    return node.graph.node_copy(node, lambda x: above if x is parent else x)
