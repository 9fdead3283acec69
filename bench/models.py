"""A training step and a decode step of whole models, patched and not."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
import transformers

import rope_triton as rt
from bench import timing
from bench.cases import DEVICE, DTYPE
from bench.rows import Row, attempt

ON_GPU = DEVICE.type == "cuda"
# Four layers of Llama 3.2 1B, Qwen3 0.6B, Gemma 3 4B and OLMo 3 7B, with a small vocabulary.
SIZES = {
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "head_dim": 64,
    },
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "head_dim": 128,
    },
    "gemma3_text": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
    },
    "olmo3": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
    },
}
DRY_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "head_dim": 8}
TOKENS = 2048 if ON_GPU else 4


def build(family: str) -> Any:
    sizes = SIZES[family] if ON_GPU else DRY_SIZES
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=4 if ON_GPU else 1,
        vocab_size=4096,
        pad_token_id=0,
        eos_token_id=1,
        **{"num_key_value_heads": 8, **sizes},
    )
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)


def training_step(model: Any, ids: torch.Tensor) -> Callable[[], Any]:
    def step() -> Any:
        model.zero_grad()
        (output := model(ids, labels=ids, use_cache=False)).loss.backward()
        return output.logits

    return step


def decode_step(model: Any, ids: torch.Tensor) -> Callable[[], Any]:
    with torch.no_grad():
        cache = model(ids).past_key_values

    @torch.no_grad()
    def step() -> Any:
        logits = model(ids[:, :1], past_key_values=cache).logits
        cache.crop(-1)
        return logits

    return step


def denoiser(family: str) -> tuple[Any, dict[str, Any]]:
    """Two blocks of FLUX.1 or of Wan 2.1 1.3B, and inputs of `TOKENS` latent patches."""
    import diffusers

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=DTYPE, device=DEVICE)

    text, time = random(1, TOKENS // 4, 4096), torch.ones(1, device=DEVICE)
    inputs = {"encoder_hidden_states": text, "timestep": time}
    with DEVICE:
        if family == "FLUX":
            model = diffusers.FluxTransformer2DModel(
                num_layers=1, num_single_layers=1, num_attention_heads=24 if ON_GPU else 1
            )
            inputs |= {"hidden_states": random(1, TOKENS, 64), "pooled_projections": random(1, 768)}
            inputs |= {"img_ids": 30 * random(TOKENS, 3), "txt_ids": random(TOKENS // 4, 3)}
        else:
            model = diffusers.WanTransformer3DModel(
                num_layers=2, num_attention_heads=12 if ON_GPU else 1, ffn_dim=8960
            )
            inputs["hidden_states"] = random(1, 16, TOKENS // 4, 4, 4)
    return model.to(DTYPE), inputs


def denoising_step(model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    return torch.no_grad()(lambda: model(**inputs)[0])


def denoiser_training_step(model: Any, inputs: dict[str, Any]) -> Callable[[], Any]:
    def step() -> Any:
        model.zero_grad()
        (output := model(**inputs)[0]).float().square().mean().backward()
        return output

    return step


def measure(family: str, make_step: Callable[..., Callable[[], Any]]) -> Row:
    ids = torch.randint(4096, (1, TOKENS), device=DEVICE)
    model, inputs = (build(family), ids) if family in SIZES else denoiser(family)
    row, results = {}, []
    for name, prepare in (("unpatched_us", rt.unpatch), ("patched_us", rt.patch)):
        prepare(model)
        step = make_step(model, inputs)
        results.append(step().float())
        if ON_GPU:
            row[name] = timing.wall_time(step, seconds=0.2)
    return {"error": (torch.dist(*results) / results[0].norm()).item(), **row}


def run() -> Iterator[Row]:
    of_text = {"training": training_step, "decode": decode_step}
    of_images = {"training": denoiser_training_step, "denoise": denoising_step}
    for family in (*SIZES, *(("FLUX", "Wan") if find_spec("diffusers") else ())):
        for step, make_step in (of_text if family in SIZES else of_images).items():
            yield from attempt({"model": family, "step": step}, measure, family, make_step)
