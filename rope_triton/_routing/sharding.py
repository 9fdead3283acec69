"""DTensor inputs: each rank rotates its own shard, with the positions and frequencies it needs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rope_triton._core import checks, layouts, modes, results, write_rules
from rope_triton._core.call import NEW, ROLES, SHIFT, Call, Tensors
from rope_triton._core.modes import is_dtensor


def rotate(call: Call, route: Callable[..., Any]) -> Tensors:
    """`route` runs each call on local tensors."""
    if call.job == SHIFT or call.k_cache is not None:
        raise TypeError("the cache calls take local tensors, got a DTensor: pass its to_local()")
    checks.check_packed(call)
    operands = call.operands()
    activations = {field: x for field, x in operands.items() if ROLES[field].kind == "heads"}
    if not all(is_dtensor(x) for x in activations.values()):
        got = " and ".join(type(x).__name__ for x in activations.values())
        raise TypeError(f"q, k and out must be DTensors if any argument is, got {got}")
    if write_rules.is_differentiable(call) and modes.needs_grad(list(operands.values())):
        write_rules.refuse("they are DTensors that need gradients")
    for field in ("q", "k") if call.k is not None else ("q",):
        _check_placements(call, field)
    checks.check_shapes(results.unpacked(call)[0])

    if call.k is not None and (
        not _lie_alike(call.q, call.k)
        or ("h" in _sharded_letters(call.q, call.layout) and call.freq_rows > 1)
    ):
        return tuple(_rotate_shards(call.alone(field), route)[0] for field in "qk")
    return _rotate_shards(call, route)


def _lie_alike(a: Any, b: Any) -> bool:
    return bool(a.placements == b.placements and a.device_mesh == b.device_mesh)


def _check_placements(call: Call, field: str) -> None:
    x = getattr(call, field)
    divides_heads = "h" in _sharded_letters(x, call.layout)
    if divides_heads and call.kv_heads:
        raise ValueError(
            "qkv must not be sharded over its packed heads, which would leave q on some ranks "
            f"and k on others, got {x.placements}; pass each rank's own packed tensor"
        )
    if divides_heads and call.normed and call.over == "token":
        raise ValueError(
            f"{field} must not be sharded over its heads with norm.over='token', whose sum would "
            f"span ranks, got {x.placements}; shard its batch or sequence, or replicate it"
        )
    for name in ("q_out", "k_out") if call.kv_heads else (f"{field}_out",):
        if (out := getattr(call, name)) is not None and not _lie_alike(out, x):
            raise ValueError(
                f"{call.name_of(name)} must have its input's mesh and placements, {x.placements}, "
                f"got {out.placements}"
            )


def _rotate_shards(call: Call, route: Callable[..., Any]) -> Tensors:
    found = route(*_local_call(call).pack())
    whole, v = results.unpacked(call)
    if call.job == NEW:
        like = (whole.q, whole.k, v)
        return tuple(None if y is None else _like(y, x) for y, x in zip(found, like, strict=False))
    torch.autograd.graph.increment_version([getattr(call, field) for field in call.written()])
    return results.with_results(whole, v)[1]


def _sharded_letters(x: Any, layout: str) -> list[str | None]:
    """For each dimension of the mesh, which of b, s and h it divides."""
    from torch.distributed.tensor import Replicate, Shard

    letters: list[str | None] = []
    for placement in x.placements:
        if type(placement) is Shard and placement.dim < min(x.ndim, len(layout)) - 1:
            letters.append(layout[placement.dim].replace("t", "s"))
        elif isinstance(placement, Replicate):
            letters.append(None)
        else:
            raise ValueError(
                "q and k must be replicated, or sharded over batch, sequence or heads, "
                f"got {x.placements} in layout {layout!r}"
            )
    return letters


def _local_call(call: Call) -> Call:
    letters, (batch, length, heads, _) = _sharded_letters(call.q, call.layout), call.sizes
    local = {}
    for field, x in call.operands().items():
        kind = ROLES[field].kind
        if kind == "heads":
            local[field] = x.to_local()
            continue
        full = {"b": batch, "s": length, "h": heads}
        if kind == "weights" and "h" in letters:
            owner = getattr(call, field[0])
            full["h"] = layouts.sizes(owner, call.layout)[2]
            x = _replicated(x, call.q.device_mesh).reshape(-1, owner.shape[-1])
            x = x[0] if len(x) != full["h"] else x
        if kind == "angles" and "h" in letters and call.freq_rows > 1:
            x = x.repeat_interleave(heads // call.freq_rows, -2)
        dims = {
            letter: dim % x.ndim
            for letter, dim in _dims(call, field, x).items()
            if -x.ndim <= dim < x.ndim and x.shape[dim] == full[letter]
        }
        local[field] = _local_part(x, call.q.device_mesh, letters, dims)

    offset, first_row = call.offset, _first_row(call.q, length, letters)
    if call.cu_seqlens is not None:
        local["cu_seqlens"] = local["cu_seqlens"] - first_row if first_row else local["cu_seqlens"]
    elif call.positions is None and not call.has_token_tables:
        offset += first_row
    return call.replace(**local, offset=offset)


def _dims(call: Call, field: str, x: Any) -> dict[str, int]:
    """Which of an operand's dimensions may follow q's batch, sequence and heads."""
    kind = ROLES[field].kind
    if kind == "tokens":
        has_rows = x.ndim == (3 if field == "positions" and call.axes else 2)
        return {"b": -2, "s": -1} if has_rows else {"s": -1}
    if kind == "sequences":
        return {"b": 0} if call.cu_seqlens is None else {}
    by_head = {"h": -2} if kind == "weights" or call.freq_rows > 1 else {}
    return {"b": 0, "s": 1, **by_head} if kind == "angles" and call.has_token_tables else by_head


def _first_row(q: Any, length: int, letters: Sequence[str | None]) -> int:
    """Where this rank's shard starts in the sequence. Shards are cut as `torch.chunk` cuts."""
    first = 0
    for mesh_dim, letter in enumerate(letters):
        if letter == "s":
            step = -(-length // q.device_mesh.size(mesh_dim))
            skipped = min(length, step * q.device_mesh.get_local_rank(mesh_dim))
            first, length = first + skipped, min(step, length - skipped)
    return first


def _replicated(x: Any, mesh: Any) -> Any:
    """Whole on every rank, unless it has a row for each head, which is how it will be cut."""
    from torch.distributed.tensor import Replicate

    return x.redistribute(mesh, [Replicate()] * mesh.ndim) if is_dtensor(x) and x.ndim == 1 else x


def _local_part(
    x: Any, mesh: Any, letters: Sequence[str | None], dims: Mapping[str, int]
) -> Tensor:
    """This rank's part of x. A plain tensor counts as the same on every rank."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not is_dtensor(x):
        x = DTensor.from_local(x, mesh, [Replicate()] * len(letters), run_check=False)
    placements = [
        Shard(dims[letter]) if letter and letter in dims else Replicate() for letter in letters
    ]
    # Ranks that share x but see different activations each hold a part of its gradient.
    grad_placements = [
        Partial() if letter and letter not in dims else placement
        for letter, placement in zip(letters, placements, strict=True)
    ]
    if tuple(placements) != x.placements:
        x = x.redistribute(mesh, placements)
    return x.to_local(grad_placements=grad_placements)  # type: ignore[no-any-return]


def _like(local: Tensor, whole: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    strides = torch.empty_strided(whole.shape, whole.stride(), device="meta")
    return DTensor.from_local(
        local,
        whole.device_mesh,
        whole.placements,
        run_check=False,
        shape=whole.shape,
        stride=torch.empty_like(strides).stride(),
    )
