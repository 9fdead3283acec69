"""The tensors of a case."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import rope_triton as rt
from bench.cases import CACHE_JOBS, DEVICE, DTYPE, FORMS, SHAPES, Case

BASE, EPS = 10_000.0, 1e-6
START = 100  # the first position; at 0 a lone token would not turn
BLOCK_SIZE, FP8_SCALE = 16, 0.5

# A forward pass that returns q and k as `[1, H, T, D]`, and v too from a packed leaf.
# With a cache, only its q counts.
type Forward = Callable[[], Sequence[Any]]


class Inputs:
    """The same values each time. q, k and v are `[1, H, T, D]` views of the case's memory.

    Without `filled`, only the indices have values.
    """

    def __init__(self, case: Case, device: torch.device = DEVICE, filled: bool = True) -> None:
        self.case, self.shape, self.form = case, SHAPES[case.model], FORMS[case.form]
        self.device, self.filled = device, filled
        self._generator = torch.Generator(device).manual_seed(0)
        shape, form = self.shape, self.form

        self.counts = [shape.q_heads, shape.k_heads, shape.k_heads]
        self.packed: Any = None
        if case.memory == "packed":
            self.packed = self._heads(sum(self.counts), shape.head_dim)
            self.q, self.k, self.v = self.packed.split(self.counts, 1)
        else:
            self.q = self._heads(shape.q_heads, shape.head_dim)
            self.k = self._heads(shape.k_heads, shape.k_dim)
            self.v = None if shape.mla_key_dim else self._heads(shape.k_heads, shape.k_dim)

        self.freqs = rt.Rope(shape.rotary_dim, base=BASE).frequencies().to(device, copy=True)
        self.positions = torch.arange(START, START + case.tokens, device=device)
        self.cu_seqlens: Tensor | None = None
        self.longest = case.tokens
        if case.memory == "ragged":
            self._cut_into_sequences()
        self.norm: Any = self._norm() if form.norm else None
        self.gain = 1 + self._noise(case.tokens) / 16 if form.has_gain else None
        self.out: Any = None
        if form.has_out:  # the end of a longer sequence, as where two streams join
            longer = (self._noise(1, 7 + case.tokens, *x.shape[1::2]) for x in (self.q, self.k))
            self.out = tuple(x[:, 7:].transpose(1, 2) for x in longer)
        if case.job in CACHE_JOBS:
            self._add_cache()
        if case.job == "train":
            self._add_gradients()

    def _noise(self, *shape: int) -> Tensor:
        x = torch.empty(shape, dtype=DTYPE, device=self.device)
        return x.normal_(generator=self._generator) if self.filled else x

    def _heads(self, count: int, size: int) -> Any:
        if self.case.memory == "bhsd":
            return self._noise(1, count, self.case.tokens, size)
        return self._noise(1, self.case.tokens, count, size).transpose(1, 2)

    def _cut_into_sequences(self) -> None:
        tokens = self.case.tokens
        cuts = torch.randint(tokens, (tokens // 27,), device=self.device, generator=self._generator)
        bounds = torch.cat((cuts.new_tensor([0]), cuts.sort().values, cuts.new_tensor([tokens])))
        self.positions -= bounds[:-1].repeat_interleave(bounds.diff())
        self.cu_seqlens, self.longest = bounds.int(), int(bounds.diff().max())

    def _norm(self) -> rt.QKNorm:
        form, size = self.form, self.shape.head_dim

        def pair(mean: int) -> list[Any]:
            shapes: list[Any] = [(n, size) for n in self.counts[:2]]
            if form.over == "token" or form.weights != "rows":
                shapes = [(n * size if form.weights == "rows" else size,) for n in self.counts[:2]]
            return [mean + self._noise(*shape) / 4 for shape in shapes]

        q_weight, k_weight = pair(1) if form.weights else (None, None)
        q_bias, k_bias = pair(0) if form.norm == "layer" else (None, None)
        return rt.QKNorm(
            q_weight, q_weight if form.weights == "tied" else k_weight, EPS, 0.0, q_bias, k_bias,
            form.norm == "layer", form.over, form.after,
        )  # fmt: skip

    def _add_cache(self) -> None:
        """`pools` are the cache's keys and values as `[slots, Hk, D]`."""
        job, heads, size = self.case.job, self.shape.k_heads, self.shape.k_dim
        blocks = (START + self.case.tokens) // BLOCK_SIZE + 1
        self.pages = torch.randperm(blocks, device=self.device, generator=self._generator)
        block, row = self.positions // BLOCK_SIZE, self.positions % BLOCK_SIZE
        self.slots = self.positions if job == "contiguous" else self.pages[block] * BLOCK_SIZE + row
        dtype, scale = DTYPE, None
        if job == "fp8":
            is_old = self.q.is_cuda and torch.cuda.get_device_capability() < (8, 9)
            dtype = torch.float8_e5m2 if is_old else torch.float8_e4m3fn
            scale = self.freqs.new_full((1,), FP8_SCALE)
            self.q_fp8 = self.q.new_empty(token_major(self.q).shape, dtype=dtype)

        def pool() -> Tensor:
            if job == "shift":
                return self._noise(blocks * BLOCK_SIZE, heads, size)
            make = self.q.new_zeros if self.filled else self.q.new_empty
            if job == "contiguous":
                return token_major(make(1, heads, blocks * BLOCK_SIZE, size))
            return make(blocks * BLOCK_SIZE, heads, size, dtype=dtype)  # type: ignore[no-any-return]

        def as_stored(x: Tensor) -> Tensor:
            if job == "contiguous":
                return head_major(x)
            return x if job == "flat" else x.unflatten(0, (blocks, BLOCK_SIZE))

        self.pools = [pool() for x in (self.k, self.v) if x is not None]
        k, v = map(as_stored, (self.pools[0], self.pools[-1]))
        self.cache: Any = rt.KVCache(k, v, scale, scale)
        if self.v is None:
            self.cache = rt.KVCache(k, None, scale)

    def _add_gradients(self) -> None:
        self.leaves = [self.q, self.k] if self.packed is None else [self.packed]
        self.leaves += dict.fromkeys(x for x in self.norm or () if isinstance(x, Tensor))
        self.leaves += [self.freqs] if self.form.learns_freqs else []
        for leaf in self.leaves:
            leaf.requires_grad_()
        outputs = (self.q, self.k) if self.packed is None else (self.q, self.k, self.v)
        self.grads = [self._heads(*x.shape[1::2]) for x in outputs]

    def tables(self, dtype: torch.dtype = DTYPE, rows: Tensor | None = None) -> list[Tensor]:
        """cos and sin as `[P, R/2]`, by default with a row for each position from 0."""
        if rows is None:
            rows = torch.arange(START + self.case.tokens, device=self.device)
        angles = rows[:, None].double() * self.freqs.double()
        return [angles.cos().to(dtype), angles.sin().to(dtype)]

    def joined_table(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """`[P, R]`, cosines then sines, as the serving engines have it."""
        return torch.cat(self.tables(dtype), 1)

    def token_tables(self) -> list[Tensor]:
        """`[1, T, R]`, as transformers makes them once for all layers."""
        return [x.repeat(1, 1, 2) for x in self.tables(rows=self.positions)]

    def by_token(self) -> list[Any]:
        """q, k and v as `[T, H, D]`."""
        return [None if x is None else token_major(x) for x in (self.q, self.k, self.v)]

    def in_place(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Forward:
        """The forward pass of a call that leaves its results in these tensors."""
        results = (head_major(self.q_fp8),) if self.case.job == "fp8" else (self.q, self.k)

        def run() -> Sequence[Tensor]:
            call(*args, **kwargs)
            return results

        return run

    def whole_call(self, forward: Callable[[], Any]) -> Callable[[], Any]:
        """With the backward pass, if the case has one."""

        def both_passes() -> list[Any]:
            outputs = forward()
            return [*outputs, *torch.autograd.grad(outputs, self.leaves, self.grads)]

        return both_passes if self.case.job == "train" else forward


def token_major(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def head_major(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]
