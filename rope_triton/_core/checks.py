"""Argument checks. They read shapes, dtypes and devices, never a tensor's values.

All but `check_types` also run on a plan's symbols. There `|` and `&` keep one plan for all the
ways that a condition may hold, where `or` and `in` would make a plan for each.
"""

import torch

from rope_triton._core import layouts
from rope_triton._core.cache_checks import check_cache, check_shift
from rope_triton._core.call import DEFAULTS, OPTION_CHECKS, SHIFT, Call
from rope_triton._core.requirements import is_like_q, require, rows_of, token_shapes
from rope_triton._core.validators import (
    ACTIVATIONS,
    FLOATS,
    FP8,
    INDICES,
    MAX_NORMED_TOKEN,
    MAX_OFFSET,
    MAX_TOKENS,
    check_axis_count,
    check_choice,
    check_rotary_span,
    check_tensor,
    describe,
)


def check_types(call: Call) -> None:
    """The checks that need no size."""
    check_options(call)
    for field, x in call.operands().items():
        check_tensor("qkv" if field == "q" and call.kv_heads else call.name_of(field), x)


def check_options(call: Call) -> None:
    """Of the operands, this asks only which are there."""
    if call.q is None and call.q_grad is None:
        raise TypeError(f"{'qkv' if call.kv_heads else 'q'} must be a tensor, got None")
    for field, name, check in OPTION_CHECKS:
        if (value := getattr(call, field)) is not None or DEFAULTS[field] is not None:
            check(name, value)


def check_packed(call: Call) -> None:
    """Before a packed qkv is taken apart."""
    qkv, layout = call.q, call.layout
    if not call.kv_heads or qkv is None:
        return
    check_choice("layout", layout, [name for name in layouts.DIMENSIONS if "h" in name])
    if qkv.ndim != len(layout) or int(qkv.shape[layout.index("h")]) <= 2 * call.kv_heads:
        raise ValueError(
            f"qkv must have {len(layout)} dimensions in layout {layout!r} and more than "
            f"2 * num_kv_heads = {2 * call.kv_heads} heads, got shape {list(qkv.shape)}"
        )


def check_shapes(call: Call) -> None:
    for field, x in call.operands().items():
        if x.device != call.q.device:
            raise ValueError(
                f"{call.name_of(field)} must be on {call.name_of('q')}'s device, {call.q.device}, "
                f"got {x.device}"
            )
    if call.job == SHIFT:
        check_shift(call)
    _check_activations(call)
    _check_angles(call)
    if call.job != SHIFT:
        _check_positions(call)
        _check_sequences(call)
        _check_norm(call)
        _check_outputs(call)
    if call.k_cache is not None:
        check_cache(call)
    _check_offset(call)


def _check_activations(call: Call) -> None:
    q, layout = call.q, call.layout
    dtypes = ACTIVATIONS + FP8 if call.job == SHIFT else ACTIVATIONS
    shape = f"[{', '.join(layout.upper())}] in layout {layout!r}"
    require(call, "q", dtypes, q.ndim == len(layout), shape)
    if call.k is not None:
        free = "hd" if isinstance(call.rotary_start, tuple) else "h"
        wanted = [
            {"h": "Hk", "d": "Dk"}[x] if x in free else n
            for x, n in zip(layout, q.shape, strict=True)
        ]
        advice = "" if "d" in free else "; for another head size, pass rotary_start as a pair"
        shape = f"{wanted}, like q in layout {layout!r}{advice}"
        require(call, "k", [q.dtype], is_like_q(call, call.k, free), shape)
    batch, length, _, _ = call.sizes
    if not torch.compiler.is_compiling() and batch * length > MAX_TOKENS:
        raise ValueError(f"a call takes at most {MAX_TOKENS} tokens, got {batch * length}")


def _check_angles(call: Call) -> None:
    freqs = call.freqs
    if call.sin is not None:
        _check_tables(call)
    elif freqs is not None:
        fits = freqs.ndim in (1, 2) and freqs.numel() > 0
        require(call, "freqs", [torch.float32], fits, "[R/2] or [G, R/2]")
    for field in "qk":
        if (x := getattr(call, field)) is None:
            continue
        _, _, heads, head_dim = layouts.sizes(x, call.layout)
        if call.freq_rows > 1 and heads % call.freq_rows:
            raise ValueError(
                f"{call.name_of('freqs')} has {call.freq_rows} rows, "
                f"which must divide {call.name_of(field)}'s {heads} heads"
            )
        check_rotary_span(call.start_of(field) if call.pairs else 0, 2 * call.pairs, head_dim)


def _check_tables(call: Call) -> None:
    cos, (batch, length, _, _) = call.freqs, call.sizes
    fits = 2 <= cos.ndim <= 4 and cos.shape[-1] > 0 and not (call.per_channel and cos.shape[-1] % 2)
    if fits and cos.ndim > 2:
        fits = ((cos.shape[0] == 1) | (cos.shape[0] == batch)) & (cos.shape[1] == length)
        fits &= cos.ndim == 3 or call.freq_rows > 0
    width = "R" if call.per_channel else "R/2"
    rows = f"{rows_of(batch)}, {length}"
    require(call, "freqs", FLOATS, fits, f"[P, {width}], [{rows}, {width}] or [{rows}, G, {width}]")
    require(call, "sin", FLOATS, tuple(call.sin.shape) == tuple(cos.shape), list(cos.shape))
    if call.pads and (call.per_channel or call.axes is not None):
        raise ValueError("a PaddedCosSin takes neither per_channel nor axes, got one of them")
    if call.per_channel and call.axes is not None:
        raise ValueError(
            "axes must be None with per-channel tables, got a tuple; look the rows up first, "
            "and pass tables with a row a token"
        )
    # A contiguous cache still needs to know each token's row.
    placing = (
        {} if call.has_contiguous_cache else {"positions": call.positions, "offset": call.offsets}
    )
    for name, value in {**placing, "axes": call.axes}.items():
        if call.has_token_tables and value is not None:
            raise ValueError(
                f"{name} has no meaning with a CosSin that has a row a token, got {describe(value)}"
            )


def _check_positions(call: Call) -> None:
    if call.axes is not None and call.freqs is not None:
        check_axis_count(call.axes, call.pairs)
    if call.q_gain is not None:
        require(call, "q_gain", FLOATS, *token_shapes(call, call.q_gain.shape))
    if call.positions is None:
        return
    shape, dtypes = call.positions.shape, (*INDICES, torch.float32) if call.sin is None else INDICES
    if not call.axes:
        require(call, "positions", dtypes, *token_shapes(call, shape))
        return
    count = max(call.axes) + 1
    fits, wanted = token_shapes(call, shape[1:], f"{count}, ")
    require(call, "positions", dtypes, len(shape) > 1 and (shape[0] == count) & fits, wanted)
    batch, length, _, _ = call.sizes
    if len(shape) == 2 and count > 1 and batch == count:
        raise ValueError(
            f"positions must not have shape {list(shape)} with {count} axes and a batch of "
            f"{count}, where its rows could be either. For a row an axis, pass positions[:, None]. "
            f"For a row a sequence, pass positions.expand({count}, {count}, {length})."
        )


def _check_sequences(call: Call) -> None:
    sequences = call.sizes[0]
    if call.cu_seqlens is not None:
        if call.layout != "thd":
            raise ValueError(f"cu_seqlens needs layout 'thd', got {call.layout!r}")
        fits = call.cu_seqlens.ndim == 1 and call.cu_seqlens.numel() > 0
        require(call, "cu_seqlens", INDICES, fits, "[N + 1]")
        sequences = call.cu_seqlens.shape[0] - 1
    if (offsets := call.offsets) is not None:
        fits = offsets.ndim < 2 and (offsets.numel() == 1) | (offsets.numel() == sequences)
        require(call, "offsets", INDICES, fits, f"[{sequences}], one entry a sequence")


def _check_norm(call: Call) -> None:
    for field in "qk":
        if not call.normed or (x := getattr(call, field)) is None:
            continue
        _, _, heads, size = layouts.sizes(x, call.layout)
        if call.over == "token" and heads * size > MAX_NORMED_TOKEN:
            raise ValueError(
                f"norm.over='token' takes at most {MAX_NORMED_TOKEN} channels of {field}, "
                f"got {heads} heads of {size}"
            )
        for name in (f"{field}_weight", f"{field}_bias"):
            if (parameter := getattr(call, name)) is not None:
                fits = tuple(parameter.shape) in ((size,), (heads, size), (heads * size,))
                wanted = f"[{size}], [{heads}, {size}] or [{heads * size}]"
                require(call, name, ACTIVATIONS, fits, wanted)


def _check_outputs(call: Call) -> None:
    for field in "qkv":
        x, out = getattr(call, field), getattr(call, f"{field}_out")
        if out is not None and x is None:
            raise ValueError(f"{call.name_of(f'{field}_out')} needs a {field}, got None")
        if out is not None:
            fits = tuple(out.shape) == tuple(x.shape)
            require(call, f"{field}_out", [x.dtype], fits, f"{list(x.shape)}, like {field}")


def _check_offset(call: Call) -> None:
    offset = call.offset
    if call.has_token_tables and not call.has_contiguous_cache and offset != 0:
        raise ValueError(f"offset must be 0 with a CosSin that has a row a token, got {offset}")
    if not (offset >= -MAX_OFFSET) & (offset <= MAX_OFFSET):
        name = "delta" if call.job == SHIFT else "offset"
        raise ValueError(f"{name} must be between {-MAX_OFFSET} and {MAX_OFFSET}, got {offset}")
    if any(x is not None for x in (call.positions, call.offsets, call.cu_seqlens)):
        return
    batch, length, _, _ = call.sizes
    if call.sin is not None and not call.has_token_tables:
        rows = call.sin.shape[0]
        if not ((offset >= 0) & (offset + length <= rows)) | (batch * length == 0):
            raise ValueError(
                f"with offset={offset} the positions run from {offset} to {offset + length - 1}, "
                f"but the CosSin tables have {rows} rows"
            )
