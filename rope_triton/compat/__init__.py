"""Other libraries' RoPE calls, with their signatures, on this kernel. None of them is imported."""

from rope_triton.compat import diffusers, flash_attn, flashinfer, hf, llama, sglang, vllm

__all__ = ["diffusers", "flash_attn", "flashinfer", "hf", "llama", "sglang", "vllm"]
