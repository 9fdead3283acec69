"""How a call's tokens and heads are divided among programs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from rope_triton._launch.placeholders import Scalar

VECTOR_BYTES = 16
# Computing a token's angles costs about as much as turning this many of its heads.
ANGLE_COST_IN_HEADS = 7
MOST_THREADS = 256  # more would leave each fewer registers


class Tile(NamedTuple):
    """The tuner's choice: at most how many heads share a thread's angles, and a program's size."""

    heads: int
    threads: int


class Bucket(NamedTuple):
    """A range of input sizes. Its first tile is the default; with only one, nothing is tuned."""

    name: str
    most_elements: int
    tiles: tuple[Tile, ...]


# Small inputs wait on latency, so they spread as thinly as they can. Large ones share angles.
BUCKETS = (
    Bucket("decode", 2**16, (Tile(1, 32),)),
    Bucket("batch", 2**18, (Tile(1, 128),)),
    Bucket("medium", 2**23, (Tile(16, 64), Tile(6, 128), Tile(3, 128))),
    Bucket("large", 2**63, (Tile(16, 128), Tile(6, 128), Tile(3, 128), Tile(6, 256))),
)
SCRATCH_ELEMENTS = 2**25  # the most that the tuner times a tile on
# Never tuned: the tile sets the order in which parameter gradients are summed.
BACKWARD_TILE = Tile(5, 128)
# The interpreter pays for each program, and has no registers to run out of.
INTERPRETER_TILE = Tile(64, 1024)


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


def token_elements(binding: Any) -> int:
    return binding.batch.freq_rows * sum(x.heads * x.span.size for x in binding.tensors)  # type: ignore[no-any-return]


def fit(tile: Tile, binding: Any, sums: Sequence[str] = ()) -> Any:
    """Give each thread one vector of a chunk, then shrink the tile until it fits in registers.

    `sums` names the operands whose gradients the backward kernel adds up.
    """
    parts = _parts(tile, binding)
    tensors = [x._replace(span=_chunked(x, binding, parts)) for x in binding.tensors]
    narrowest = min(x.span.pair_block or x.span.rest_block for x in tensors)
    widths = [_registers(x, binding, sums) for x in tensors]
    threads = max(tile.threads, min(power_of_two(max(widths)) // 8, MOST_THREADS))
    vector = min(_vector(binding), narrowest)
    budget = _thread_elements(binding, sums)

    most_heads = [budget * narrowest // (vector * width) for width in widths]
    lanes = _lanes(tile, binding, most_heads, power_of_two(32 * vector // narrowest))
    rows = 1 if tile.threads == 32 else threads * vector // narrowest
    if lanes > 1:
        rows, threads = lanes, max(32, min(lanes * narrowest // vector, MOST_THREADS))
    # Fewer rows mean narrower vectors. The forward kernel can spare registers to avoid that.
    most = threads * (budget if binding.sums else budget * 4 // 3)
    is_apart = lanes > 1 or rows * sum(widths) > most
    most = max(most, threads * _lone_elements(binding)) if is_apart else most
    while rows > lanes and rows * max(widths) > most:
        rows //= 2

    teams: list[Any] = []
    members = list(zip(tensors, widths, strict=True))
    for group in [[member] for member in members] if is_apart else [members]:
        counts = [x.heads for x, _ in group]
        if lanes > 1:
            shares = (
                lanes
                if binding.batch.freq_rows == 1
                else min(counts[0], lanes // binding.batch.freq_rows)
            )
        else:
            shares = _cheapest_shares(group, tile.heads, threads * budget // rows, binding)
        teams.append(_team([x for x, _ in group], shares, lanes, teams, binding))
    programs = sum(team.programs for team in teams)
    batch = binding.batch._replace(
        tile_rows=rows, parts=parts, lanes=lanes, teams=len(teams), programs=programs
    )
    rotation = binding.rotation and binding.rotation._replace(
        span=binding.rotation.span._replace(
            pair_block=power_of_two(binding.rotation.span.pairs // parts)
        )
    )
    return binding._replace(teams=tuple(teams), batch=batch, rotation=rotation, threads=threads)


def _team(tensors: list[Any], shares: int, lanes: int, earlier: list[Any], binding: Any) -> Any:
    blocks = [ceil_div(x.heads, shares) for x in tensors]
    fitted = tuple(
        x._replace(block=block, padded=block * shares != x.heads)
        for x, block in zip(tensors, blocks, strict=True)
    )
    return binding.teams[0]._replace(
        tensors=fitted,
        size=len(fitted),
        shares=shares,
        first_share=sum(team.shares for team in earlier),
        first_program=sum(team.programs for team in earlier),
        programs=1 if lanes > 1 else shares * binding.batch.freq_rows,
    )


def _lanes(tile: Tile, binding: Any, most_heads: list[int], warp_rows: int) -> int:
    """A norm over a whole token needs all its heads in one program, so they go side by side."""
    if binding.norm is None or not binding.norm.over_token:
        return 1
    rows = binding.batch.freq_rows
    counts = [x.heads * rows for x in binding.tensors]
    if rows > 1:  # a tile row has one set of angles
        return power_of_two(max(counts))
    blocks = (max(1, min(most, tile.heads)) for most in most_heads)
    lanes = power_of_two(max(map(ceil_div, counts, blocks)))
    return 1 if lanes == 1 else max(lanes, min(warp_rows, power_of_two(max(counts))))


def _cheapest_shares(
    group: list[tuple[Any, int]], most_heads: int, most_elements: int, binding: Any
) -> int:
    """Among how many programs to divide the heads, to waste least on padding and on angles."""
    if binding.norm is not None and binding.norm.over_token:
        return 1
    costs = {}
    for block in range(1, most_heads + 1):
        shares = ceil_div(max(x.heads for x, _ in group), block)
        turning = sum(ceil_div(x.heads, shares) for x, _ in group if not x.passes)
        elements = sum(ceil_div(x.heads, shares) * width for x, width in group)
        if block == 1 or (turning <= most_heads and elements <= most_elements):
            # The last eighth of the registers costs a third of the programs that fit on an SM.
            crowding = 1.2 if elements > most_elements * 7 // 8 and turning > 14 else 1
            costs[shares] = shares * (turning + ANGLE_COST_IN_HEADS) * crowding
    return min(costs, key=costs.__getitem__)  # type: ignore[no-any-return]


def _parts(tile: Tile, binding: Any) -> int:
    """Fold 48 pairs into 3 rows of 16, say, where one row of 64 would leave threads idle.

    The parts may fall to different programs, so each pair must need nothing but itself.
    """
    rotation, (reads_adjacent, writes_adjacent) = binding.rotation, binding.order
    if not binding.may_fold or tile.heads == 1 or reads_adjacent != writes_adjacent:
        return 1
    if binding.norm or binding.cache or binding.sums or rotation.per_channel:
        return 1
    for x in binding.tensors:
        if _moves_rest(x, binding) or (x.target and binding.batch.cu_seqlens):
            return 1
    row = rotation.span.pairs & -rotation.span.pairs
    return rotation.span.pairs // row if row >= 4 else 1  # type: ignore[no-any-return]


def _moves_rest(x: Any, binding: Any) -> bool:
    has_rest = x.span.size > 2 * x.span.pairs
    return has_rest and bool(x.target or x.copy or x.gain or binding.norm or not x.span.pairs)


def _chunked(x: Any, binding: Any, parts: int) -> Any:
    """The widths of a head's chunks.

    Chunks as wide as the pairs' keep a token in the same threads, which the norm needs. They set
    the order of its sum, so they must depend neither on the tile nor on the other tensors.
    """
    span, unturned = x.span, x.span.size - 2 * x.span.pairs
    span = span._replace(pair_block=power_of_two(span.pairs // parts) if span.pairs else 0)
    if not _moves_rest(x, binding):
        return span
    like_pairs = span.pair_block * (2 if binding.order.reads_adjacent else 1)
    most_chunks = 8 if span.pairs else 2
    width = max(like_pairs, power_of_two(unturned) // most_chunks, 1)
    return span._replace(rest_block=width, rest_chunks=ceil_div(unturned, width))


def _vector(binding: Any) -> int:
    """Entries of a chunk in one thread: enough for 16 bytes of the narrowest dtype."""
    stored = (y for x in binding.tensors for y in (x.source, x.copy) if y)
    size = min(y.base.tensor.element_size() for y in stored)
    if (
        size == 1
        and binding.rotation
        and (binding.order.writes_adjacent or binding.cache.holds_source)
    ):
        size = 2  # a pair's two chunks go out together
    return VECTOR_BYTES // size  # type: ignore[no-any-return]


def _element_size(binding: Any) -> int:
    return max(binding.tensors[0].source.base.tensor.element_size(), 2)  # type: ignore[no-any-return]


def _registers(x: Any, binding: Any, sums: Sequence[str]) -> int:
    """What one head of a tile row takes, counted in elements of q."""
    width: int = 2 * x.span.pair_block + x.span.rest_block * x.span.rest_chunks
    if x.in_place and not (x.span.pairs or x.copy or x.gain or binding.norm):
        return max(width // 8, 1)  # never loaded
    if binding.norm is None or x.passes:
        return width
    size, own = _element_size(binding), 0
    if binding.norm.per_head:
        own = sum(p.base.tensor.element_size() for p in (x.weight, x.bias) if p)
        own += 2 * sum(kind in "".join(sums) for kind in ("weight", "bias"))
    if binding.norm.over_token:
        own += 2  # every head waits in fp32 for the token's sum
    return width + width * own // size


def _is_misaligned(binding: Any) -> bool:
    """Then each element takes a register and an address."""
    moved = itertools.chain.from_iterable((x.source, x.copy, x.grad) for x in binding.tensors)
    return any((x.span.start | x.span.pairs | x.span.size) % 4 for x in binding.tensors) or any(
        y and (isinstance(y.strides[-1], Scalar) or y.base.alignment < 8) for y in moved
    )


def _thread_elements(binding: Any, sums: Sequence[str]) -> int:
    """How many of q's elements a thread can hold without spilling."""
    norm, size = binding.norm, _element_size(binding)
    if _is_misaligned(binding):
        return 16 if binding.sums else 32
    sums_angles = "freqs" in sums or "positions" in sums
    if "sin" in sums or (sums_angles and norm):
        return 128 // size
    if norm and norm.over_token:  # `_registers` has counted all that a head takes
        return (384 if binding.sums else 576) // size
    if binding.sums and norm and (norm.center or any("bias" in field for field in sums)):
        return 96 // size
    if binding.sums or binding.cache or norm:
        is_fp8 = _vector(binding) > 8  # its vectors are twice as long
        return ((256 if norm else 384) if is_fp8 else 192) // size
    return 512 // size


def _lone_elements(binding: Any) -> int:
    """The same for a single wide head. MLA's has no norm, and only has to move."""
    if _is_misaligned(binding):
        return 0
    return (384 if binding.norm or binding.sums else 512) // _element_size(binding)
