"""Fixed frequencies, ready on each device that asks for them."""

from typing import Any

import torch
from torch import Tensor

from rope_triton._core import modes, torch_private
from rope_triton.scaling import Scaling, geometric

MOST_LENGTHS = 64


class FrequencyCache:
    """Kept out of the module's buffers, where casts, `to_empty` and FSDP would damage them."""

    def __init__(
        self, base: float, rotary_dim: int, scaling: Scaling | None, given: Tensor | None
    ) -> None:
        self._recipe = base, rotary_dim, scaling
        # These outlive any inference mode that they were made in.
        with torch.inference_mode(False):
            self.short = (
                self._compute(None)
                if given is None
                else given.detach().to("cpu", torch.float32, copy=True)
            )
        self._ready: dict[tuple[torch.device, int | None], Tensor] = {}
        self._captured: dict[int, Tensor] = {}  # CUDA graphs hold these addresses for good

    def _compute(self, length: int | None) -> Tensor:
        base, rotary_dim, scaling = self._recipe
        freqs = (
            geometric(base, rotary_dim)
            if scaling is None
            else scaling.frequencies(base, rotary_dim, length)
        )
        return freqs.to("cpu", torch.float32)

    def get(self, device: torch.device, length: int | None = None) -> Tensor:
        """`length` is None for the short frequencies."""
        if torch_private.is_watched():  # a tracer's tensors cannot be kept
            return (self.short if length is None else self._compute(length)).to(
                device, non_blocking=True
            )
        freqs = self._ready.get((device, length))
        if freqs is None:
            freqs = self._upload(device, length)
        elif length is not None and modes.is_capturing(device):
            self._captured[id(freqs)] = freqs
        return freqs

    def _upload(self, device: torch.device, length: int | None) -> Tensor:
        if modes.is_capturing(device):
            raise RuntimeError(
                f"the frequencies are not on {device} yet, and a CUDA graph cannot capture the "
                "copy. Make the same call once before capturing."
            )
        long_keys = [key for key in list(self._ready) if key[0] == device and key[1] is not None]
        if len(long_keys) >= MOST_LENGTHS:
            if device.type == "cuda":  # any stream may still be reading them
                torch.cuda.synchronize(device)
            for key in long_keys[: MOST_LENGTHS // 2]:
                self._ready.pop(key, None)
        with torch.inference_mode(False):
            # Waiting for the copy, once, makes it safe on every stream.
            freqs = (self.short if length is None else self._compute(length)).to(device)
        return self._ready.setdefault((device, length), freqs)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ready": {}, "_captured": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with torch.inference_mode(False):
            self.short = self.short.to("cpu", copy=True)
