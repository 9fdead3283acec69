"""The state of flash-attn's `RotaryEmbedding`, under the names that `MHA` and subclasses use."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from rope_triton._core.validators import check_int

FEWEST_ROWS_AFTER_GROWTH = 4096


class RotaryTables(nn.Module):
    """The tables have upstream's values, since its attention kernel reads them for later tokens."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_int("dim", dim, 1)
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", self._compute_scale(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _channels(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._channels(device) / self.dim).reciprocal()

    def _compute_scale(self, device: Any = None) -> Tensor | None:
        """xPos's decay of each pair, over `scale_base` positions."""
        if self.scale_base is None:
            return None
        return (self._channels(device) + 0.4 * self.dim) / (1.4 * self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        cos, rows = self._cos_cached, self._seq_len_cached
        if cos is not None and cos.dtype == dtype and cos.device == device:
            # A graph that ran in inference mode may have left tables that cannot be saved.
            if seqlen <= rows and (torch.compiler.is_compiling() or not cos.is_inference()):
                return
            if seqlen > rows and self.scale is None:  # xPos's values depend on the row count
                seqlen = max(seqlen, 2 * rows, FEWEST_ROWS_AFTER_GROWTH)
        if torch.compiler.is_compiling():
            self._fill(seqlen, device, dtype)
        else:
            with torch.inference_mode(False):
                self._fill(seqlen, device, dtype)

    def _fill(self, rows: int, device: Any, dtype: Any) -> None:
        freqs, scale = self.inv_freq, self.scale
        if freqs.dtype != torch.float32:  # FSDP casts buffers behind `_apply`'s back
            freqs, scale = self._compute_inv_freq(device), self._compute_scale(device)
        positions = torch.arange(rows, device=device, dtype=torch.float32).unsqueeze(1)
        angles = positions * freqs.to(positions.device)
        tables = angles.cos(), angles.sin()
        self._seq_len_cached = rows
        if scale is None or self.scale_base is None:
            self._cos_cached, self._sin_cached = (x.to(dtype) for x in tables)
            return
        gain = scale.to(positions.device) ** ((positions - rows // 2) / self.scale_base)
        self._cos_cached, self._sin_cached = ((x * gain).to(dtype) for x in tables)
        self._cos_k_cached, self._sin_k_cached = ((x / gain).to(dtype) for x in tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The buffers follow `.to()` and `.to_empty()` to a device, and keep their values."""
        freqs, scale = self.inv_freq, self.scale
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = self.inv_freq.device
        if freqs.is_meta:
            freqs, scale = self._compute_inv_freq(device), self._compute_scale(device)
        self.inv_freq, self.scale = freqs.to(device), None if scale is None else scale.to(device)
        return self
