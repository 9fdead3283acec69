"""From upstream's arguments to ours. A view costs a tenth of a decode call, so they are few."""

import torch
from torch import Tensor

from rope_triton._core.torch_private import is_watched_past_guards
from rope_triton._core.validators import describe
from rope_triton.arguments import CosSin, Pairing


def pairing(interleaved: bool) -> Pairing:
    return "interleaved" if interleaved else "half"


def shape_of(x: Tensor, name: str, *ranks: int) -> torch.Size:
    """Without `ranks`, any will do."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {describe(x)}")
    shape = x.shape
    if len(shape) not in ranks and ranks:
        wanted = " or ".join(map(str, sorted(set(ranks))))
        raise ValueError(f"{name} must have {wanted} dimensions, got shape {list(shape)}")
    return shape


def allows_any_strides(x: Tensor) -> bool:
    """Whether one `as_strided` may stand for several views. Tracers and subclasses need those."""
    return type(x) is Tensor and not is_watched_past_guards()


def split_cache(cos_sin_cache: Tensor, width: int | None = None) -> CosSin:
    """`[P, R]` holds each position's cosines, then its sines. R must be `width`, if given."""
    shape = shape_of(cos_sin_cache, "cos_sin_cache", 2)
    half = shape[1] // 2
    if 2 * half != shape[1] or (width is not None and width != shape[1]):
        wanted = "even" if shape[1] % 2 else f"the {width} channels that turn"
        raise ValueError(f"cos_sin_cache's width must be {wanted}, got shape {list(shape)}")
    cos, sin = cos_sin_cache.split_with_sizes((half, half), 1)
    return CosSin(cos, sin)


def split_complex(freqs_cis: Tensor) -> CosSin:
    if not freqs_cis.is_complex():
        raise TypeError(f"freqs_cis must be complex, got {freqs_cis.dtype}")
    if torch.compiler.is_compiling() or freqs_cis.is_conj():  # dynamo cannot ask
        freqs_cis = freqs_cis.resolve_conj()
    cos, sin = torch.view_as_real(freqs_cis).unbind(-1)
    return CosSin(cos, sin)


def with_heads(x: Tensor, name: str, head_size: int, token_dims: int = 1) -> Tensor:
    """A view of `[tokens..., H * D]` or `[tokens..., H, D]` as the latter."""
    shape = x.shape if type(x) is Tensor else shape_of(x, name)
    if len(shape) == token_dims + 1 and head_size > 0 and shape[-1] % head_size == 0:
        if token_dims == 1:
            return x.view(shape[0], shape[1] // head_size, head_size)
        return x.view(shape[0], shape[1], shape[2] // head_size, head_size)
    if shape_of(x, name, token_dims + 1, token_dims + 2)[-1] != head_size or head_size < 1:
        raise ValueError(f"{name} must hold heads of size {head_size}, got shape {list(shape)}")
    return x


def broadcast_rotation(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """In plain PyTorch, for what no launch expresses: fp64, or tables that broadcast otherwise."""
    if any(table.shape[-1] not in (1, x.shape[-1]) for table in (cos, sin)):
        raise ValueError(
            f"cos and sin must have an entry for each of a head's {x.shape[-1]} channels, got "
            f"widths {cos.shape[-1]} and {sin.shape[-1]}. For an entry a pair, call apply_rope "
            "with CosSin(cos, sin); for part of a head, with CosSin(cos, sin, per_channel=True)."
        )
    if interleaved:
        partners = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
    else:
        half = x.shape[-1] // 2
        partners = torch.cat((-x[..., half:], x[..., :half]), -1)
    return x * cos + partners * sin
