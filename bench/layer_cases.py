"""Real attention layers, cut down to their prep: no projection and no attention does any work."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import rope_triton as rt

# Qwen3 8B, Gemma 3 12B and OLMo 3 7B: the model type, q heads, k heads and head size.
TEXT = {
    "Qwen3": ("qwen3", 32, 8, 128),
    "Gemma 3": ("gemma3_text", 16, 8, 256),
    "OLMo 3": ("olmo3", 32, 32, 128),
}
# A single-stream block of FLUX.1, and Wan 2.1 14B: the heads, each of 128 channels.
IMAGES = {"FLUX": 24, "Wan": 40}
UNPATCHED, LIGER, PATCHED, NO_PREP = "unpatched", "Liger", "patched", "no prep"


class Given(nn.Module):
    """In the place of a projection."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result = result

    def forward(self, _: Tensor) -> Tensor:
        return self.result


class Layer:
    """Calling it gives q and k as attention gets them."""

    def __init__(self, attention: Any, projections: list[str], like: Tensor) -> None:
        self.attention, self.seen = attention, [like, like]
        self.call: Callable[[], Any] = lambda: None
        self.leaves = []
        for name in projections:
            width = getattr(attention, name).out_features
            self.leaves.append(like.new_empty(*like.shape[:2], width).normal_())
            setattr(attention, name, Given(self.leaves[-1]))
        del self.leaves[2:]
        for x in self.leaves:
            x.requires_grad_()
        self.bytes = sum(x.nbytes for x in self.leaves)

    def __call__(self) -> list[Tensor]:
        self.call()
        return self.seen

    def backward(self, results: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(results, [*self.leaves, *self.attention.parameters()], gradients)


@contextlib.contextmanager
def layer(model: str, way: str, tokens: int, dtype: torch.dtype, device: Any) -> Iterator[Layer]:
    like = torch.zeros(1, tokens, 1, dtype=dtype, device=device)
    with (_text if model in TEXT else _image)(model, way, like) as found:
        yield found


def _real(module: nn.Module, like: Tensor) -> None:
    """From the meta device, once the projections are gone."""
    module.to_empty(device=like.device).to(like.dtype)
    for weight in module.parameters():
        nn.init.uniform_(weight, 0.5, 1)


@contextlib.contextmanager
def _text(name: str, way: str, like: Tensor) -> Iterator[Layer]:
    import transformers

    model_type, heads, k_heads, size = TEXT[name]
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=k_heads,
        head_dim=size, hidden_size=heads * size,
    )  # fmt: skip
    cls = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    source = importlib.import_module(cls.__module__)
    with _restoring(vars(source)), mock.patch.object(cls, "forward", cls.forward):
        if way == LIGER:  # before the model is built, so that Liger replaces all that it can
            from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

            _apply_liger_kernel(model_type)
        with torch.device("meta"):
            model = cls(config).model
        attention = model.layers[0].self_attn
        model.rotary_emb = type(model.rotary_emb)(config).to(like.device)
        found = Layer(attention, ["q_proj", "k_proj", "v_proj"], like)
        attention.o_proj = nn.Identity()
        _real(attention, like)
        if way == NO_PREP:
            vars(attention).update(q_norm=lambda x: x, k_norm=lambda x: x)
            vars(source)["apply_rotary_pos_emb"] = lambda q, k, *_: (q, k)

        def attend(_: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
            found.seen = [q, k]
            return like, None

        transformers.AttentionInterface.register(config_name := f"prep_{way}", attend)
        config._attn_implementation = config_name
        with _patched(model, way):
            positions = torch.arange(like.shape[1], device=like.device)[None]
            kinds = config.layer_types[:1] if isinstance(model.rotary_emb.rope_type, dict) else ()
            tables = model.rotary_emb(like, positions, *kinds)
            found.call = lambda: attention(like, position_embeddings=tables, attention_mask=None)
            yield found


@contextlib.contextmanager
def _image(name: str, way: str, like: Tensor) -> Iterator[Layer]:
    source: Any = importlib.import_module(
        f"diffusers.models.transformers.transformer_{name.lower()}"
    )
    heads, tokens = IMAGES[name], like.shape[1]
    with torch.device("meta"):
        if name == "FLUX":
            attention = source.FluxAttention(heads * 128, heads, 128, pre_only=True)
        else:
            attention = source.WanAttention(
                heads * 128, heads, 128, processor=source.WanAttnProcessor()
            )
            attention.to_out[0] = nn.Identity()
    found = Layer(attention, ["to_q", "to_k", "to_v"], like)
    _real(attention.eval(), like)
    angles = torch.randn(tokens, 64, device=like.device).repeat_interleave(2, -1)
    angles = angles if name == "FLUX" else angles[None, :, None]
    tables = angles.cos(), angles.sin()

    def attend(q: Tensor, k: Tensor, v: Tensor, **kwargs: Any) -> Tensor:
        found.seen = [q, k]
        return v

    with mock.patch.object(source, "dispatch_attention_fn", attend), _patched(attention, way):
        found.call = lambda: attention(like, None, None, tables)
        yield found


@contextlib.contextmanager
def _patched(model: nn.Module, way: str) -> Iterator[None]:
    if way == PATCHED:
        rt.patch(model)
    try:
        yield
    finally:
        rt.unpatch(model)


@contextlib.contextmanager
def _restoring(scope: dict[str, Any]) -> Iterator[None]:
    before = dict(scope)
    try:
        yield
    finally:
        scope.update(before)
