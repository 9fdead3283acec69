"""The backward kernel's partial sums: room for them, and the gradients that they add up to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rope_triton._core import layouts
from rope_triton._core.call import OPERANDS, Call, Tensors
from rope_triton._core.symbols import named
from rope_triton._eager import angles
from rope_triton._launch import tiles
from rope_triton._launch.binding import Binding, broadcast, vectors
from rope_triton.kernels.parameters import Sums

# Writing the partial sums of a norm may cost this share of one pass over q and k.
MOST_TRAFFIC = 0.07


class Totals(NamedTuple):
    """From the partial sums to a gradient for each of `wanted`."""

    wanted: tuple[str, ...]
    cells: dict[str, int]  # how many each norm parameter has

    def __call__(
        self, tensors: Tensors, options: tuple[Any, ...], offset: int, sums: Sequence[Any]
    ) -> Tensors:
        norm, freqs, positions, gain, cos, sin = sums
        operands = dict(zip(OPERANDS, tensors, strict=False))
        found = {} if norm is None else self._of_norm(norm, operands)
        if freqs is not None:
            found["freqs"] = freqs.sum((0, 2)).view(operands["freqs"].shape)
        if not (positions is None and gain is None and cos is None):
            found |= _of_tokens(Call.unpack(tensors, options, offset), positions, gain, cos, sin)
        gradients = []
        for field in self.wanted:
            x = operands[field]
            total = found[field] if field in found else torch.zeros_like(x)
            gradients.append(total if total.dtype == x.dtype else total.to(x.dtype))
        return tuple(gradients)

    def _of_norm(self, sums: Tensor, operands: dict[str, Any]) -> dict[str, Tensor]:
        total = sums.sum((0, 1, 2))
        if len(dtypes := {operands[field].dtype for field in self.cells}) == 1:
            total = total.to(dtypes.pop())  # one cast for all
        found = dict(
            zip(self.cells, total.split_with_sizes(list(self.cells.values())), strict=True)
        )
        for field, cells in found.items():
            if cells.shape != (shape := operands[field].shape):
                is_shared = cells.numel() > shape.numel()
                found[field] = cells.view(-1, *shape).sum(0) if is_shared else cells.view(shape)
        return found


def _of_tokens(call: Call, positions: Any, gain: Any, cos: Any, sin: Any) -> dict[str, Tensor]:
    batch, length, _, _ = call.sizes
    found = {}
    for field, sums in (("positions", positions), ("q_gain", gain)):
        if sums is not None:
            shape = getattr(call, field).shape
            cells = layouts.by_token(shape, field == "positions" and bool(call.axes), 1)
            found[field] = (
                sums.sum((0, 1)).view(cells[0], batch, length).sum_to_size(cells).view(shape)
            )
    for field, sums in (("freqs", cos), ("sin", sin)) if cos is not None else ():
        by_token = sums.sum(1).movedim(0, 1).unflatten(0, (batch, length))
        found[field] = _to_table(by_token, call)
    return found


def _to_table(by_token: Tensor, call: Call) -> Tensor:
    """Add each token's gradient, `[B, S, G, entry]`, to the table row that it read."""
    shape = call.freqs.shape
    if call.has_token_tables:
        return by_token.sum_to_size(shape[0], *by_token.shape[1:]).reshape(shape)
    table = by_token.new_zeros(shape)
    if len(table) == 0:
        return table
    row, inside = angles.table_rows(angles.find_position(call).whole, len(table))
    values = by_token.masked_fill(~inside.unsqueeze(-1), 0)
    entry = torch.arange(shape[1], device=table.device)
    return table.index_put_((row.expand_as(values), entry), values, accumulate=True)


def fit_with_sums(binding: Binding, call: Call) -> tuple[Binding, list[Any], Totals]:
    """The backward kernel's whole binding, the tensors of its `Sums`, and what adds those up."""
    wanted = tuple(field for field in call.wanted if field not in ("q", "k"))
    if not binding.tensors:
        return binding, [None] * len(Sums._fields), Totals(wanted, {})
    learns_tables = call.sin is not None and bool({"freqs", "sin"} & set(wanted))
    binding, cells = _fit(binding, (*wanted, *["sin"] * learns_tables))
    rows, tokens = binding.batch.freq_rows, binding.batch.tokens.value
    shares, (per_token, per_block) = sum(team.shares for team in binding.teams), binding.block_rows
    blocks = named(tiles.ceil_div(tokens * per_token, per_block))
    per_head = binding.norm is not None and binding.norm.per_head
    table = learns_tables and [rows, shares, tokens, call.sin.shape[-1]]
    shapes = (
        bool(cells) and [blocks, *([1, 1] if per_head else [rows, shares]), sum(cells.values())],
        call.sin is None and "freqs" in wanted and [blocks, rows, shares, call.pairs],
        "positions" in wanted and call.pairs and [rows, shares, binding.positions.axes, tokens],
        "q_gain" in wanted and [rows, shares, tokens, 1],
        table,
        table,
    )
    sums = [
        call.q.new_empty_strided(shape, layouts.dense_strides(shape, range(4)), dtype=torch.float32)
        if shape
        else None
        for shape in shapes
    ]
    # With cells for each head, all shares have the same row.
    bound = (x and vectors(x, x.shape, broadcast(x.shape, x.stride())) for x in sums)
    return binding._replace(sums=Sums(*bound)), sums, Totals(wanted, cells)


def _fit(binding: Binding, wanted: Sequence[str]) -> tuple[Binding, dict[str, int]]:
    fitted = tiles.fit(tiles.BACKWARD_TILE, binding, wanted)
    if binding.norm is None:
        return fitted, {}
    if not binding.norm.per_head and (len(fitted.teams) > 1 or fitted.batch.lanes > 1):
        # Such programs do not each have a term for every shared weight.
        return _fit(binding._replace(norm=binding.norm._replace(per_head=True)), wanted)

    cells: dict[str, int] = {}
    fields, teams = iter(binding.fields), []
    for team in fitted.teams:
        tensors = []
        for heads, field in zip(team.tensors, fields, strict=False):
            for kind in ("weight", "bias"):
                if f"{field}_{kind}" in wanted:
                    heads = heads._replace(**{f"{kind}_cell": sum(cells.values())})
                    count = heads.heads * binding.batch.freq_rows if binding.norm.per_head else 1
                    cells[f"{field}_{kind}"] = count * heads.span.size
            tensors.append(heads)
        teams.append(team._replace(tensors=tuple(tensors)))

    batch = fitted.batch
    written = 4 * sum(cells.values()) * (1 if binding.norm.per_head else batch.programs)
    turning = sum(x.heads * x.span.size for x in binding.tensors if not x.passes) * batch.freq_rows
    moved = (
        turning
        * binding.tensors[0].source.base.tensor.element_size()
        * batch.tile_rows
        // batch.lanes
    )
    steps = tiles.power_of_two(int(written / (MOST_TRAFFIC * moved)) + 1)
    return fitted._replace(teams=tuple(teams), batch=batch._replace(steps=steps)), cells
