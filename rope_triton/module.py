"""`Rope`: a model's rotation as an `nn.Module`."""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast, get_args

import torch
from torch import Tensor, nn

from rope_triton import functions
from rope_triton._core import layouts, modes, validators
from rope_triton._core.call import NEW, WRITE
from rope_triton._core.packing import as_ints, pack_rotation, split_offset
from rope_triton._core.validators import describe
from rope_triton._routing.router import route
from rope_triton.arguments import KVCache, Layout, Pairing, QKNorm
from rope_triton.frequency_cache import FrequencyCache
from rope_triton.scaling import Scaling, Temperature

# The frequencies are made from these, once.
_RECIPE = ("head_dim", "rotary_dim", "base", "scaling", "learnable")


class Rope(nn.Module):
    """Holds fp32 frequencies, which no cast rounds, and applies them to q and k.

    Args:
        head_dim: The size of a head.
        base: Frequency i is `base ** (-2i / rotary_dim)`, before any scaling.
        rotary_dim: How many channels turn. The default is all from `rotary_start` on.
        scaling: One of `rope_triton.scaling`, or your own `Scaling`.
        learnable: Make the frequencies a parameter, `freqs`.
        frequencies: `[R/2]` or `[G, R/2]`, in place of `base` and `scaling`.
        scale: Multiplies the channels that turn. The default is the scaling's, or 1.
        temperature: What `q_gain` computes. No call applies it by itself.

    `pairing`, `rotary_start` and `axes` are as in `apply_rope`.
    """

    freqs: Tensor  # the parameter, if learnable
    temperature: Temperature | None = None  # for pickles that lack it

    def __init__(
        self,
        head_dim: int,
        *,
        base: float = 10_000.0,
        rotary_dim: int | None = None,
        scaling: Scaling | None = None,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
        axes: Sequence[int] | None = None,
        learnable: bool = False,
        frequencies: Tensor | None = None,
        scale: float | None = None,
        temperature: Temperature | None = None,
    ) -> None:
        super().__init__()
        _check_recipe(base, scaling, learnable, frequencies)
        validators.check_choice("pairing", pairing, get_args(Pairing))
        validators.check_int("head_dim", head_dim, 2)
        validators.check_starts("rotary_start", rotary_start)
        start = rotary_start[0] if isinstance(rotary_start, tuple) else rotary_start
        if rotary_dim is None:
            rotary_dim = head_dim - start if frequencies is None else 2 * frequencies.shape[-1]
        validators.check_int("rotary_dim", rotary_dim, 2)
        if rotary_dim % 2 or start + rotary_dim > head_dim:
            raise ValueError(
                f"rotary_dim must be even and fit in head_dim={head_dim} "
                f"from rotary_start={rotary_start}, got {rotary_dim}"
            )
        validators.check_rotary_span(start, rotary_dim, head_dim)
        self.head_dim, self.rotary_dim, self.rotary_start = head_dim, rotary_dim, rotary_start
        self.base, self.scaling, self.pairing, self.learnable = base, scaling, pairing, learnable
        if scale is None:
            scale = 1.0 if scaling is None else scaling.scale
        validators.check_number("scale", scale)
        self.scale = float(scale)
        if temperature is not None and not isinstance(temperature, Temperature):
            raise TypeError(
                f"temperature must be a scaling.Temperature, got {describe(temperature)}"
            )
        self.temperature = temperature
        self.axes = None if axes is None else as_ints(axes, "axes")
        if self.axes is not None:
            validators.check_axes("axes", self.axes)
            validators.check_axis_count(self.axes, rotary_dim // 2)

        self._stable_length = None if scaling is None else scaling.stable_length
        self._cache = FrequencyCache(base, rotary_dim, scaling, frequencies)
        _check_frequencies(self._cache.short, rotary_dim)
        self._short = self._cache.short
        self._move_to(torch.empty(0).device)
        if learnable:
            self.freqs = nn.Parameter(torch.empty(self._short.shape, dtype=torch.float32))
            self.reset_parameters()

    @classmethod
    def from_config(cls, config: Any, *, layer_type: str | None = None, **overrides: Any) -> Self:
        """A model's rotation, from its transformers config, a dict, a `config.json` or its folder.

        Keywords of `Rope` override the config, and supply what it does not say.
        """
        from rope_triton.config import rope_keywords

        return cls(**rope_keywords(config, layer_type, overrides))

    def forward(
        self,
        q: Tensor,
        k: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        layout: Layout,
        inplace: bool = False,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        norm: QKNorm | None = None,
        seq_len: int | None = None,
        inverse: bool = False,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor, Tensor | None] | None = None,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`apply_rope`, or `apply_rope_` with `inplace=True`.

        `seq_len` chooses the frequencies of a scaling that depends on the length. In a decode
        loop, pass the length that the sequence may reach, in every call.
        """
        if inplace and out is not None:
            raise ValueError(f"out must be None with inplace=True, got {describe(out)}")
        freqs = self._freqs_for(q, positions, layout, offset, cu_seqlens, seq_len)
        tensors, options, offset = pack_rotation(
            WRITE if inplace else NEW, q, k, freqs, positions, layout, offset, cu_seqlens,
            self.pairing, self.rotary_start, self.scale, self.axes, inverse, norm, q_gain, out, pdl,
        )  # fmt: skip
        return route(tensors, options, offset)  # type: ignore[no-any-return]

    def apply_qkv(
        self,
        qkv: Tensor,
        positions: Tensor | None = None,
        *,
        layout: Layout,
        num_kv_heads: int,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        norm: QKNorm | None = None,
        seq_len: int | None = None,
        inverse: bool = False,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor, Tensor] | None = None,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`apply_rope_qkv` with this rotation."""
        freqs = self._freqs_for(qkv, positions, layout, offset, cu_seqlens, seq_len)
        return functions.apply_rope_qkv(
            qkv, freqs, positions, layout=layout, num_kv_heads=num_kv_heads, offset=offset,
            cu_seqlens=cu_seqlens, pairing=self.pairing, rotary_start=self.rotary_start,
            scale=self.scale, axes=self.axes, inverse=inverse, norm=norm, q_gain=q_gain, out=out,
            pdl=pdl,
        )  # fmt: skip

    def apply_and_cache_(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cache: KVCache,
        slots: Tensor | None,
        positions: Tensor | None,
        *,
        layout: Layout = "thd",
        offset: int | Tensor = 0,
        norm: QKNorm | None = None,
        seq_len: int | None = None,
        inverse: bool = False,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor | None, ...] | None = None,
        q_fp8: Tensor | None = None,
        q_scale: Tensor | float | None = None,
        q_nope: tuple[Tensor, Tensor] | None = None,
        write_q: bool = True,
        write_k: bool = True,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """`apply_rope_and_cache_` with this rotation."""
        freqs = self._freqs_for(q, positions, layout, offset, None, seq_len)
        return functions.apply_rope_and_cache_(
            q, k, v, cache, slots, freqs, positions, layout=layout, offset=offset,
            pairing=self.pairing, rotary_start=self.rotary_start, scale=self.scale, axes=self.axes,
            inverse=inverse, norm=norm, q_gain=q_gain, out=out, q_fp8=q_fp8, q_scale=q_scale,
            q_nope=q_nope, write_q=write_q, write_k=write_k, pdl=pdl,
        )  # fmt: skip

    def frequencies(self, seq_len: int | None = None) -> Tensor:
        """fp32 radians a position, on the module's device, for `seq_len` tokens. Not a copy."""
        length = self._regime(seq_len)
        if self.learnable:
            return self._learned()
        return self._short if length is None else self._cache.get(self._short.device, length)

    def q_gain(self, positions: Tensor) -> Tensor | None:
        """The temperature's fp32 gain at each position, to pass as `q_gain=`; None without one."""
        return None if self.temperature is None else self.temperature.gain(positions)

    def reset_parameters(self) -> None:
        if self.learnable:
            values, freqs = self._cache.short, cast(Any, self.freqs)
            if modes.is_dtensor(freqs):
                from torch.distributed.tensor import distribute_tensor

                values = distribute_tensor(
                    values, freqs.device_mesh, freqs.placements, src_data_rank=None
                )
            with torch.no_grad():
                freqs.copy_(values)

    def extra_repr(self) -> str:
        shown = ("base", "rotary_dim", "rotary_start", "pairing", "scaling", "learnable", "axes")
        settings = [f"{name}={value!r}" for name in shown if (value := getattr(self, name))]
        return ", ".join([str(self.head_dim), *settings])

    def _freqs_for(
        self,
        q: Tensor,
        positions: Any,
        layout: str,
        offset: Any,
        cu_seqlens: Any,
        seq_len: int | None,
    ) -> Tensor:
        if not isinstance(q, Tensor) or not (shape := q.shape) or shape[-1] != self.head_dim:
            error = ValueError if isinstance(q, Tensor) else TypeError
            raise error(f"q must be a tensor with heads of size {self.head_dim}, got {describe(q)}")
        if q.device == self._home:
            return self._short
        if self.learnable:
            return self._learned()
        length = None
        if self._stable_length is not None:
            length = self._regime(
                self._length_of_call(q, positions, layout, offset, cu_seqlens, seq_len)
            )
        if length is None and (short := self._short).device == q.device:
            return short
        return self._cache.get(q.device, length)

    def _regime(self, seq_len: int | None) -> int | None:
        """The length that stands for `seq_len`; None where the short frequencies serve."""
        if seq_len is None:
            return None
        validators.check_int("seq_len", seq_len, 0)
        if self.scaling is None or self._stable_length is None or seq_len <= self._stable_length:
            return None
        return self.scaling.equivalent_length(seq_len)

    def _length_of_call(
        self, q: Tensor, positions: Any, layout: str, offset: Any, cu_seqlens: Any, seq_len: Any
    ) -> Any:
        assert self._stable_length is not None
        validators.check_choice("layout", layout, layouts.DIMENSIONS)
        end = None
        if positions is None and not isinstance(offset, Tensor):
            end = (
                split_offset(offset, "offset")[1]
                + q.shape[min(layouts.DIMENSIONS[layout][1], q.ndim - 1)]
            )
        if seq_len is not None:
            validators.check_int("seq_len", seq_len, 0)
            # Of packed sequences, the host knows only that each starts at the offset.
            if end is not None and (least := end if cu_seqlens is None else offset + 1) > seq_len:
                raise ValueError(
                    f"seq_len must cover the call's positions, which with offset={offset} run to "
                    f"{least - 1}, got {seq_len}"
                )
            return seq_len
        # Either whole sequences, or tokens whose earlier keys had the short frequencies too.
        if end is not None and (end <= self._stable_length or (offset == 0 and cu_seqlens is None)):
            return max(end, 0)
        raise ValueError(
            f"seq_len is needed, got None: {type(self.scaling).__name__} changes its frequencies "
            f"past {self._stable_length} tokens, so these queries might not match earlier keys. "
            "Pass the length that the sequence may reach, in every call from the prompt on."
        )

    def _learned(self) -> Tensor:
        freqs = self.freqs
        if freqs.dtype == torch.float32 or "_shards" not in self.__dict__:
            return freqs
        # FSDP has gathered a rounded copy. Take the gradient through it, and the values from
        # the fp32 shards.
        rounded = freqs.float()
        exact = self.__dict__["_shards"].detach().to(freqs.device).full_tensor()
        return exact + (rounded - rounded.detach())  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_cache" in self.__dict__ and (
            name in _RECIPE or (name == "freqs" and not self.learnable)
        ):
            if name == "freqs" or value != getattr(self, name):
                raise AttributeError(
                    f"{name} of a Rope cannot change, since its frequencies are made once, got "
                    f"{describe(value)}. Build a new Rope; for your own values, pass frequencies=."
                )
        elif name == "freqs" and modes.is_dtensor(value) and value.dtype == torch.float32:
            self.__dict__["_shards"] = value
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._move_to(self._short.device)  # a copy made in inference mode could not train

    def _move_to(self, device: torch.device) -> None:
        if device.type != "meta":
            self._short = self._cache.get(device)
        # Where `_short` serves every call. Each attribute of a module is slow to read.
        is_fixed = not self.learnable and self._stable_length is None
        self._home = self._short.device if is_fixed else None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `.to()` and `.to_empty()` from device to device, but never to another dtype."""
        was_meta = self.learnable and self.freqs.is_meta
        device = fn(self._short.new_empty(0)).device

        def keep_fp32(x: Tensor) -> Tensor:
            moved = fn(x)
            return moved if moved.dtype == x.dtype else x.to(moved.device)

        super()._apply(keep_fp32, recurse)  # type: ignore[no-untyped-call]
        self._move_to(device)
        if self.learnable:
            self.freqs = self.freqs  # the parameter may be a new object
            if was_meta and not self.freqs.is_meta:
                self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if isinstance(loaded := state_dict.get(prefix + "freqs"), Tensor):
            state_dict[prefix + "freqs"] = loaded.float()  # `assign=True` would keep its dtype
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_recipe(base: float, scaling: Any, learnable: bool, frequencies: Any) -> None:
    validators.check_number("base", base)
    if base <= 1:
        raise ValueError(f"base must be greater than 1, got {base}")
    if scaling is not None and not isinstance(scaling, Scaling):
        raise TypeError(f"scaling must be a rope_triton.scaling.Scaling, got {describe(scaling)}")
    if learnable and scaling is not None and scaling.stable_length is not None:
        raise ValueError(
            f"learnable=True needs fixed frequencies, got scaling={type(scaling).__name__}"
        )
    if frequencies is None:
        return
    if scaling is not None:
        raise ValueError(
            f"scaling must be None where frequencies are given, got {type(scaling).__name__}"
        )
    if not isinstance(frequencies, Tensor) or frequencies.dtype not in (
        torch.float32,
        torch.float64,
    ):
        raise TypeError(f"frequencies must be an fp32 or fp64 tensor, got {describe(frequencies)}")
    if frequencies.ndim == 0 or frequencies.is_meta:
        raise ValueError(
            f"frequencies must hold [R/2] or [G, R/2] values, "
            f"got {describe(frequencies)} on {frequencies.device}"
        )


def _check_frequencies(freqs: Tensor, rotary_dim: int) -> None:
    if freqs.ndim not in (1, 2) or 2 * freqs.shape[-1] != rotary_dim or freqs.numel() == 0:
        raise ValueError(
            f"frequencies must have shape [{rotary_dim // 2}] or [G, {rotary_dim // 2}], "
            f"got {list(freqs.shape)}"
        )
    if type(freqs) is Tensor and not freqs.isfinite().all():
        raise ValueError(f"frequencies must be finite, got {freqs[~freqs.isfinite()][0].item()}")
