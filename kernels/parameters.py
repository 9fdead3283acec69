"""What the kernels are given.

A field that is None turns its feature off at compile time. `Constant` fields are compiled in;
they follow from the model, never from the batch, so a new length does not recompile.

Triton 3.6 cannot compare a tuple that holds a None with None. So a tuple that may itself be None
has False for what it lacks, and a flag that says so.
"""

from typing import Any, NamedTuple

# Each field is a placeholder on the host and a Triton value on the device.
type Value = Any
type Constant = Any


class Strided(NamedTuple):
    """A tensor in global memory."""

    base: Value
    strides: tuple[Value, ...]


class Factor(NamedTuple):
    value: Strided | Value
    is_tensor: Constant


class Span(NamedTuple):
    """How a head's channels fall into chunks: one for each half of the pairs, then the rest."""

    size: Constant
    start: Constant  # the first channel that turns
    pairs: Constant  # 0 if none does
    pair_block: Constant  # the chunks' widths are powers of two
    rest_block: Constant
    rest_chunks: Constant  # 0 if the rest stays where it is


class Heads(NamedTuple):
    """One of q, k and v, and everywhere that it goes."""

    source: Strided  # [batch, row, head, channel]
    target: Strided | None
    grad: Strided | None  # backward only: the incoming gradient
    weight: Strided | None  # [head, channel], for the norm
    bias: Strided | None
    gain: Factor | None  # [batch, row]
    copy: Strided | None  # a second target: the cache, or q in fp8
    copy_scale: Factor | None  # [head]
    span: Span
    in_place: Constant  # the source is the target
    copy_is_cached: Constant
    passes: Constant  # like v, it only moves
    heads: Constant  # for each row of frequencies
    block: Constant  # heads in one tile row
    padded: Constant  # some tile row's block runs past `heads`
    weight_cell: Constant  # backward only: where its partial sums start, or None
    bias_cell: Constant


class Team(NamedTuple):
    """Tensors that go through the same programs. They part where registers would run out."""

    tensors: tuple[Heads, ...]
    size: Constant  # Triton 3.6 cannot take that tuple's length
    shares: Constant  # how many blocks divide the heads of one row of frequencies
    first_share: Constant  # the earlier teams' shares
    first_program: Constant  # among those of one block of tokens
    programs: Constant


class Batch(NamedTuple):
    """The tokens, counted row by row, and how programs divide them."""

    tokens: Value
    length: Value  # tokens in one row
    cu_seqlens: Strided | None
    sequences: Value
    tile_rows: Constant
    parts: Constant  # tile rows that one token's pairs are folded into
    lanes: Constant  # 1, or `tile_rows` where those all hold one token's heads
    steps: Constant  # backward only: tiles that a program goes through
    freq_rows: Constant
    teams: Constant
    programs: Constant  # for each block of tokens


class Cache(NamedTuple):
    """Each token's place in a cache. Without slots, that is its position in its sequence."""

    has_slots: Constant
    slots: Strided  # [batch, row]
    slot_count: Value  # in one row
    capacity: Value
    block_size: Constant
    holds_source: Constant  # the keys to rotate are in the cache already


class Positions(NamedTuple):
    """The terms that add up to a token's position."""

    given: Strided | None  # [axis, batch, row]
    offsets: Strided | None  # [sequence]
    offset: Value
    counted: Constant  # add the token's index in its sequence
    floating: Constant  # `given` is fp32
    wide: Constant  # some term may fill 64 bits
    axes: Constant  # how many
    axis_masks: tuple[tuple[Constant, ...], ...]  # for each axis, a bit a pair


class Rotation(NamedTuple):
    """By how much the pairs turn."""

    has_tables: Constant
    by_position: Constant  # they hold a row for each position, not for each token
    freqs: Strided  # or the cosines: [batch, row, row of frequencies, pair]
    sin: Strided
    table_rows: Value
    scale: Value
    sign: Value  # -1 for the inverse
    span: Span  # of a table's row
    per_channel: Constant
    table_adjacent: Constant
    transposed: Constant  # each channel takes its partner's sine
    pads: Constant  # outside the table nothing turns, in place of NaN


class Order(NamedTuple):
    """Whether the two channels of a pair are neighbours."""

    reads_adjacent: Constant
    writes_adjacent: Constant


class Norm(NamedTuple):
    eps: Value
    weight_offset: Value
    center: Constant
    over_token: Constant
    after: Constant
    per_head: Constant  # each head has its own weights, or at least its own partial sums


class Sums(NamedTuple):
    """Partial parameter gradients. Every program has its own cells, so no atomics are needed."""

    norm: Strided | None  # [token block, row of frequencies, share, cell]
    freqs: Strided | None  # [token block, row of frequencies, share, pair]
    positions: Strided | None  # [row of frequencies, share, axis, token]
    gain: Strided | None  # [row of frequencies, share, token]
    cos: Strided | None  # [row of frequencies, share, token, entry]
    sin: Strided | None


AXIS_MASK_BITS = 16
