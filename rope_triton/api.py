"""The public functions, written once for the kernels and for `reference`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from rope_triton._core.call import NEW, WRITE
from rope_triton._core.packing import pack_rotation, with_cache
from rope_triton._core.shifts import pack_shift
from rope_triton._core.validators import check_int
from rope_triton.arguments import CosSin, KVCache, Layout, Pairing, QKNorm


class Functions:
    """Each packs its arguments and hands them to `run`."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def apply_rope(
        self,
        q: Tensor,
        k: Tensor | None,
        freqs: Tensor | CosSin | None,
        positions: Tensor | None = None,
        *,
        layout: Layout,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
        scale: float = 1.0,
        axes: Sequence[int] | None = None,
        inverse: bool = False,
        norm: QKNorm | None = None,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor, Tensor | None] | None = None,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Rotate q and k into new tensors, in one launch. Differentiable.

        Each pair turns by exactly `position * freqs[i]`, and is rounded once to the tensor's dtype.
        Below, B is the batch, S its length, T a count of packed tokens, H the heads, D their size,
        and R how many of their channels turn.

        Args:
            q: bf16, fp16 or fp32, with any strides.
            k: Like q but for its head count, or None.
            freqs: fp32 `[R/2]` in radians a position; `[G, R/2]`, a row for each group of heads;
                a `CosSin`; or None, where nothing turns.
            positions: int32, int64 or fp32 `[S]`, `[B or 1, S]` or `[T]`. None counts from 0.
            layout: "bshd", "bhsd", "sbhd", "thd" or "bsd".
            offset: Added to the positions: an int, or a tensor with one entry a sequence.
            cu_seqlens: `[N + 1]` boundaries of the sequences in "thd". Other tokens pass through.
            pairing: "half" pairs channel i with i + R/2, and "interleaved" 2i with 2i + 1.
                "interleaved_to_half" reads neighbours and writes halves.
            rotary_start: The first channel that turns. As `(q_start, k_start)`, it also lets the
                two head sizes differ.
            scale: Multiplies the channels that turn.
            axes: Each frequency's position axis. `positions` then has a leading axis dimension.
            inverse: Turn the other way, which undoes the same call at `scale=1`.
            norm: A norm of q and of k, in the same launch.
            q_gain: Multiplies all of q, last: a number, or a tensor with an entry for each token.
            out: Tensors of any strides for the results. No input may then need a gradient.
            pdl: Use programmatic dependent launch, on the GPUs that have it.

        >>> import torch
        >>> from rope_triton import apply_rope
        >>> q = torch.tensor([[[1.0, 0.0]]])
        >>> apply_rope(q, None, torch.tensor([1.0]), layout="thd", offset=131_071)
        (tensor([[[-0.8180, -0.5752]]]), None)
        """
        tensors, options, offset = pack_rotation(
            NEW, q, k, freqs, positions, layout, offset, cu_seqlens,
            pairing, rotary_start, scale, axes, inverse, norm, q_gain, out, pdl,
        )  # fmt: skip
        return self._run(tensors, options, offset)  # type: ignore[no-any-return]

    def apply_rope_(
        self,
        q: Tensor,
        k: Tensor | None,
        freqs: Tensor | CosSin | None,
        positions: Tensor | None = None,
        *,
        layout: Layout,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
        scale: float = 1.0,
        axes: Sequence[int] | None = None,
        inverse: bool = False,
        norm: QKNorm | None = None,
        q_gain: float | Tensor | None = None,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """`apply_rope`, in place. Returns q and k; under autograd, use the returned views.

        Where a write could give a wrong gradient, it raises `UnsafeWriteError` before any.
        """
        tensors, options, offset = pack_rotation(
            WRITE, q, k, freqs, positions, layout, offset, cu_seqlens,
            pairing, rotary_start, scale, axes, inverse, norm, q_gain, None, pdl,
        )  # fmt: skip
        return self._run(tensors, options, offset)  # type: ignore[no-any-return]

    def apply_rope_qkv(
        self,
        qkv: Tensor,
        freqs: Tensor | CosSin | None,
        positions: Tensor | None = None,
        *,
        layout: Layout,
        num_kv_heads: int,
        offset: int | Tensor = 0,
        cu_seqlens: Tensor | None = None,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
        scale: float = 1.0,
        axes: Sequence[int] | None = None,
        inverse: bool = False,
        norm: QKNorm | None = None,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor, Tensor] | None = None,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`apply_rope` on heads packed as q, k, v. Returns new q and k, and a view of v.

        The backward pass writes a single gradient for qkv, in one launch.
        """
        check_int("num_kv_heads", num_kv_heads, 1)
        tensors, options, offset = pack_rotation(
            NEW, qkv, None, freqs, positions, layout, offset, cu_seqlens,
            pairing, rotary_start, scale, axes, inverse, norm, q_gain, out, pdl, num_kv_heads,
        )  # fmt: skip
        return self._run(tensors, options, offset)  # type: ignore[no-any-return]

    def apply_rope_and_cache_(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        cache: KVCache,
        slots: Tensor | None,
        freqs: Tensor | CosSin | None,
        positions: Tensor | None,
        *,
        layout: Layout = "thd",
        offset: int | Tensor = 0,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
        scale: float = 1.0,
        axes: Sequence[int] | None = None,
        inverse: bool = False,
        norm: QKNorm | None = None,
        q_gain: float | Tensor | None = None,
        out: tuple[Tensor | None, ...] | None = None,
        q_fp8: Tensor | None = None,
        q_scale: Tensor | float | None = None,
        q_nope: tuple[Tensor, Tensor] | None = None,
        write_q: bool = True,
        write_k: bool = True,
        pdl: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Norm and rotate q and k in place, and write k and v into a cache, in one launch.

        For inference only. The arguments not listed here are `apply_rope`'s.

        Args:
            v: Like k, with heads of any size; or None for a latent cache.
            slots: `block * block_size + row` for each token; in "thd" it may be shorter than T.
                A negative slot is skipped. One past the cache is skipped too, and that token's q
                turns to NaN. None for a contiguous cache, where a token's position is its row.
            out: `(q_out, k_out)` or `(q_out, k_out, v_out)`. Each tensor that is there takes the
                result in place of its input.
            q_fp8: An fp8 tensor of q's shape, which receives `q / q_scale`.
            q_scale: A number, or fp32 `[1]` or `[Hq]`.
            q_nope: More channels of q that lie apart and do not turn, as in MLA; and an fp8 tensor
                that receives them over `q_scale`. Neither the norm nor `q_gain` touches them.
            write_q: False leaves q untouched: its result goes only to `q_fp8`.
            write_k: False leaves k untouched: its result goes only to the cache.
        """
        call = pack_rotation(
            WRITE, q, k, freqs, positions, layout, offset, None,
            pairing, rotary_start, scale, axes, inverse, norm, q_gain, out, pdl, 0, True,
        )  # fmt: skip
        return self._run(  # type: ignore[no-any-return]
            *with_cache(call, v, cache, slots, q_fp8, q_scale, q_nope, write_q, write_k)
        )

    def shift_cached_keys_(
        self,
        cache: KVCache,
        slots: Tensor,
        freqs: Tensor,
        delta: int | Tensor,
        *,
        pairing: Pairing = "half",
        rotary_start: int | tuple[int, int] = 0,
    ) -> None:
        """Move the cached keys in `slots`, `[N]`, on by `delta` positions: an int or `[N]`.

        Slots outside the cache are skipped, and one that is named twice moves once. Each shift
        rounds the keys to the cache's dtype again.
        """
        self._run(*pack_shift(cache, slots, freqs, delta, pairing, rotary_start))
