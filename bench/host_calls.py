"""One small call through each interface, for timing the host. Tensors are Llama-3-8B's."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rope_triton as rt
from bench import contenders
from bench.cases import MAIN, Case, Inputs, token_major
from bench.kernels import whole_call
from rope_triton.compat import flash_attn, flashinfer, hf, llama, vllm

Call = Callable[[], Any]


def rotary_module(x: Inputs, patched: bool) -> tuple[Any, Any]:
    """A model, and the module that holds its apply function."""
    from transformers.models.llama import modeling_llama

    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    config = modeling_llama.LlamaConfig(head_dim=x.shape.head_dim, **sizes)
    model = modeling_llama.LlamaModel(config).to(x.q.device)
    if patched:
        rt.patch(model)
    return model, modeling_llama


def through_patch(x: Inputs) -> Call:
    model, module = rotary_module(x, patched=True)
    cos, sin = model.rotary_emb(x.q, x.positions[None])
    return lambda: module.apply_rotary_pos_emb(x.q, x.k, cos, sin)


def through_liger(x: Inputs) -> Call:
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    cos, sin = x.token_tables()
    return lambda: liger_rotary_pos_emb(x.q, x.k, cos, sin)


def through_compile(x: Inputs) -> Call:
    compiled = torch.compile(x.rope, fullgraph=True)
    return lambda: compiled(x.q, x.k, x.positions, layout="bhsd", inplace=not x.case.has_backward)


def with_changing_offset(x: Inputs) -> Call:
    offsets = itertools.count()
    return lambda: rt.apply_rope_(x.q, x.k, x.freqs, layout="bhsd", offset=next(offsets))


class Idle(torch.autograd.Function):
    """The floor: what autograd costs around a Function that does nothing."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return q.detach(), k.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def after_idle(build: Callable[[Inputs], Call]) -> Callable[[Inputs], Call]:
    """A leaf cannot be overwritten, so each call takes q and k from another Function."""

    def build_both(x: Inputs) -> Call:
        call, leaves = build(x), (x.q, x.k)

        def both() -> Any:
            x.q, x.k = Idle.apply(*leaves)
            return call()

        return both

    return build_both


def in_place(x: Inputs) -> Call:
    return lambda: rt.apply_rope_(x.q, x.k, x.freqs, layout="bhsd")


def bound(
    call: Callable[..., Any], arguments: Callable[[Inputs], tuple[Any, ...]]
) -> Callable[[Inputs], Call]:
    def build(x: Inputs) -> Call:
        ready = arguments(x)
        return lambda: call(*ready)

    return build


def flat(x: Tensor) -> Tensor:
    return token_major(x).flatten(1)


DECODE: dict[str, Callable[[Inputs], Any]] = {
    "Liger": through_liger,
    "apply_rope_": contenders.ours,
    "apply_rope_, changing offset": with_changing_offset,
    "Rope, in place": lambda x: lambda: x.rope(x.q, x.k, x.positions, layout="bhsd", inplace=True),
    "apply_rope": lambda x: lambda: rt.apply_rope(x.q, x.k, x.freqs, x.positions, layout="bhsd"),
    "patch": through_patch,
    "compiled Rope": through_compile,
    "compat.hf": bound(hf.apply_rotary_pos_emb, lambda x: (x.q, x.k, *x.token_tables())),
    "compat.llama": bound(
        llama.apply_rotary_emb,
        lambda x: (
            x.q.transpose(1, 2),
            x.k.transpose(1, 2),
            torch.complex(*x.tables(dtype=torch.float32)),
        ),
    ),
    "compat.flash_attn": bound(
        flash_attn.apply_rotary_emb_qkv_,
        lambda x: (
            torch.cat((x.q, x.k, x.v), 1).transpose(1, 2),
            *x.tables(),
            None,
            None,
            False,
            0,
            x.shape.q_heads,
        ),
    ),
    "compat.vllm": bound(
        vllm.rotary_embedding,
        lambda x: (
            x.positions,
            flat(x.q),
            flat(x.k),
            x.shape.head_dim,
            torch.cat(x.tables(), 1),
            True,
        ),
    ),
    "compat.flashinfer": bound(
        flashinfer.apply_rope_pos_ids_inplace,
        lambda x: (token_major(x.q), token_major(x.k), x.positions),
    ),
}
TRAINING: dict[str, Callable[[Inputs], Any]] = {
    "Liger": through_liger,
    "apply_rope": contenders.ours,
    "Rope": lambda x: lambda: x.rope(x.q, x.k, layout="bhsd"),
    "patch": through_patch,
    "compiled Rope": through_compile,
    "a Function that does nothing": lambda x: lambda: Idle.apply(x.q, x.k),
}
IN_PLACE_TRAINING = {"Liger": after_idle(through_liger), "apply_rope_": after_idle(in_place)}
CHAINS: dict[str, Callable[[Inputs], Any]] = {
    "Liger": contenders.liger,
    contenders.OURS: contenders.ours,
}
GROUPS = {
    "decode": (Case("forward", MAIN, "projection", 1), DECODE),
    "forward and backward": (Case("train", MAIN, "projection", 16), TRAINING),
    "in place, forward and backward": (Case("train", MAIN, "projection", 16), IN_PLACE_TRAINING),
    "with QK-norm, forward and backward": (Case("norm", MAIN, "projection", 16), CHAINS),
    "norm, RoPE and cache write": (Case("serve", MAIN, "packed", 1), CHAINS),
}


def host_call(group: str, name: str) -> Call:
    case, builders = GROUPS[group]
    return whole_call(builders[name](x := Inputs(case)), x)


def cpu_call(name: str, tokens: int) -> Call:
    """The PyTorch backend, or transformers building its tables and applying them."""
    x = Inputs(Case("forward", MAIN, "projection", tokens), torch.device("cpu"))
    if name == contenders.OURS:
        return lambda: x.rope(x.q, x.k, x.positions, layout="bhsd")
    (model, module), positions = rotary_module(x, patched=False), x.positions[None]
    return lambda: module.apply_rotary_pos_emb(x.q, x.k, *model.rotary_emb(x.q, positions))
