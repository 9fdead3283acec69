"""A call through each of the library's own interfaces, and Liger's calls for the same work."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rope_triton as rt
from bench.inputs import Inputs
from bench.timing import Call

LAYERS = 32
# Builds a function of q and k.
Rotation = Callable[[Inputs], Callable[[Tensor, Tensor], Any]]


def _rope(x: Inputs) -> rt.Rope:
    return rt.Rope(x.shape.head_dim).to(x.device)


def liger(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    cos, sin = x.token_tables()
    return lambda q, k: liger_rotary_pos_emb(q, k, cos, sin)


def function(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    return lambda q, k: rt.apply_rope(q, k, x.freqs, x.positions, layout="bhsd")


def function_in_place(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    return lambda q, k: rt.apply_rope_(q, k, x.freqs, x.positions, layout="bhsd")


def changing_offset(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    offsets = itertools.count()
    return lambda q, k: rt.apply_rope_(q, k, x.freqs, layout="bhsd", offset=next(offsets))


def module(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    rope = _rope(x)
    return lambda q, k: rope(q, k, x.positions, layout="bhsd")


def module_in_place(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    rope = _rope(x)
    return lambda q, k: rope(q, k, x.positions, layout="bhsd", inplace=True)


def module_with_cache(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    rope, slots = _rope(x), x.slots[None]
    return lambda q, k: rope.apply_and_cache_(q, k, x.v, x.cache, slots, x.positions, layout="bhsd")


def llama(x: Inputs) -> tuple[Any, Any]:
    """A model, and the module that holds its apply function."""
    from transformers.models.llama import modeling_llama

    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = modeling_llama.LlamaConfig(head_dim=x.shape.head_dim, **sizes)
    return modeling_llama.LlamaModel(config).to(x.device), modeling_llama


def patched(x: Inputs) -> Callable[[Tensor, Tensor], Any]:
    model, source = llama(x)
    rt.patch(model)
    cos, sin = model.rotary_emb(x.q, x.positions[None])
    x.model = model  # type: ignore[attr-defined]  # the patch lasts as long as the model
    return lambda q, k: source.apply_rotary_pos_emb(q, k, cos, sin)


def module_qkv(x: Inputs) -> Call:
    rope, heads = _rope(x), x.shape.k_heads
    return lambda: rope.apply_qkv(x.packed, x.positions, layout="bhsd", num_kv_heads=heads)


def function_qkv(x: Inputs) -> Call:
    heads = x.shape.k_heads
    return lambda: rt.apply_rope_qkv(
        x.packed, x.freqs, x.positions, layout="bhsd", num_kv_heads=heads
    )


# How a rotation meets its inputs.


def direct(rotation: Rotation, x: Inputs) -> Call:
    return functools.partial(rotation(x), x.q, x.k)


def after_split(rotation: Rotation, x: Inputs) -> Call:
    rotate = rotation(x)

    def run() -> Any:
        q, k, v = x.packed.split(x.counts, 1)
        return *rotate(q, k), v

    return run


class Idle(torch.autograd.Function):
    """Stands for a projection, since a leaf cannot be overwritten. It computes nothing."""

    @staticmethod
    def forward(ctx: Any, *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple([x.detach() for x in leaves])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def on_bases(rotation: Rotation, x: Inputs) -> Call:
    rotate = rotation(x)
    return lambda: rotate(*Idle.apply(x.q, x.k))


def on_views(rotation: Rotation, x: Inputs) -> Call:
    """Of `[1, T, H * D]` projections, taken as transformers takes them."""
    rotate, by_head = rotation(x), (1, x.case.tokens, -1, x.shape.head_dim)
    x.leaves = [y.detach().transpose(1, 2).flatten(2).requires_grad_() for y in x.leaves]
    q_end, k_end = itertools.accumulate(x.counts[:2])

    def separate() -> Any:
        q, k = Idle.apply(*x.leaves)
        return rotate(q.view(by_head).transpose(1, 2), k.view(by_head).transpose(1, 2))

    def packed() -> Any:
        qkv = Idle.apply(*x.leaves)[0].view(by_head).transpose(1, 2)
        return *rotate(qkv[:, :q_end], qkv[:, q_end:k_end]), qkv[:, k_end:]

    return separate if x.packed is None else packed


def in_layers(rotation: Rotation, x: Inputs, compiles: bool = False) -> Call:
    rotate = rotation(x)

    def layers(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        for _ in range(LAYERS):
            q, k = rotate(q, k)
        return q, k

    if not compiles:
        return functools.partial(layers, x.q, x.k)
    # Code of its own, or each call would first try the guards of the other graphs.
    layers.__code__ = layers.__code__.replace()
    return functools.partial(torch.compile(layers, fullgraph=True, dynamic=False), x.q, x.k)


def in_compiled_layers(rotation: Rotation, x: Inputs) -> Call:
    return in_layers(rotation, x, compiles=True)
