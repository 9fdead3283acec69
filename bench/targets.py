"""Each measured ratio beside its target."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bench.cases import CACHE_JOBS, Case
from bench.contenders import OURS, PEERS
from bench.rows import Row


class Verdict(NamedTuple):
    measure: str
    target: float
    is_ceiling: bool
    worst: float | None  # None: not measured
    where: str

    @property
    def shortfall(self) -> float:
        """Above 1 where the target is missed."""
        if self.worst is None or self.worst == self.target:
            return 0 if self.worst is None else 1
        more, less = (self.worst, self.target) if self.is_ceiling else (self.target, self.worst)
        return more / less if less else float("inf")


Values = Sequence[tuple[float, str]]


def at_most(measure: str, target: float, values: Values) -> Verdict:
    return Verdict(measure, target, True, *(max(values) if values else (None, "")))


def at_least(measure: str, target: float, values: Values) -> Verdict:
    return Verdict(measure, target, False, *(min(values) if values else (None, "")))


def by_case(rows: list[Row], key: str, column: str = "contender") -> dict[Case, dict[str, float]]:
    table: dict[Case, dict[str, float]] = {}
    for row in rows:
        if key in row and column in row:
            table.setdefault(Case(*(row[name] for name in Case._fields)), {})[row[column]] = row[
                key
            ]
    return table


def verdicts(rows: list[Row]) -> list[Verdict]:
    return [*_counted(rows), *_host(rows), *_gpu(rows)]


def _counted(rows: list[Row]) -> Iterator[Verdict]:
    def values(stage: str, key: str, *jobs: str) -> Values:
        return [
            (row[key], " ".join(row[name] for name in ("model", "job", "memory") if name in row))
            for row in rows
            if row["stage"] == stage and key in row and (not jobs or row["job"] in jobs)
        ]

    yield at_most(
        "Launches a forward call", 1, values("traffic", "launches", "forward", *CACHE_JOBS)
    )
    yield at_most(
        "Bytes over the least, rotation",
        1.02,
        values("traffic", "bytes_over_least", "forward", "train"),
    )
    yield at_most(
        "Bytes over the least, cache call", 1.03, values("traffic", "bytes_over_least", *CACHE_JOBS)
    )
    with_gradients = [
        (5 * value, where)
        for value, where in values("traffic", "bytes_over_least", "norm", "learnable")
    ]
    yield at_most("Passes over q and k, with parameter gradients", 5.2, with_gradients)
    yield at_most("Instructions a pair", 16, values("counts", "instructions_a_pair"))
    yield at_most("Bytes of spills and stack", 0, values("counts", "stack_bytes"))
    yield at_most(
        "Compiles over lengths 1 to 300 and batches 1 to 8", 9, values("counts", "compiles")
    )
    yield at_most("Tiles timed again after a restart", 0, values("counts", "retimed"))


def _host(rows: list[Row]) -> Iterator[Verdict]:
    times = {
        (row["group"], row["contender"], row.get("tokens")): row["us"]
        for row in rows
        if "us" in row
    }

    def shares(group: str, rival: str, *names: str) -> Values:
        return [
            (time / times[group, rival, tokens], name if tokens is None else f"{tokens} tokens")
            for (own_group, name, tokens), time in times.items()
            if own_group == group and name in names and (group, rival, tokens) in times
        ]

    functions = shares("decode", "Liger", "apply_rope_", "apply_rope_, changing offset")
    yield at_most("Host time over Liger's, in-place decode", 1 / 5, functions)
    yield at_most("The same through `Rope`", 1 / 5, shares("decode", "Liger", "Rope, in place"))
    yield at_most(
        "Host time over Liger's, patched layer", 1 / 3, shares("decode", "Liger", "patch")
    )
    training = shares("forward and backward", "Liger", "apply_rope", "Rope")
    yield at_most("Host time over Liger's, forward and backward", 1 / 2, training)
    yield at_most("CPU backend's time over eager transformers'", 1, shares("cpu", "eager", OURS))


def _gpu(rows: list[Row]) -> Iterator[Verdict]:
    def speedups(
        rivals: Sequence[str], wanted: Callable[[Case], bool], key: str = "kernel_us"
    ) -> Values:
        return [
            (
                min(times[name] for name in rivals if name in times) / times[OURS],
                " ".join(map(str, case)),
            )
            for case, times in by_case(rows, key).items()
            if wanted(case) and OURS in times and times.keys() & set(rivals)
        ]

    def is_large(case: Case) -> bool:
        return case.job == "forward" and case.tokens >= 8192

    def is_decode(case: Case) -> bool:
        return case.job == "serve" and case.tokens <= 256

    yield at_least(
        "Share of a copy's bandwidth, from 8k tokens", 0.95, speedups(["copy"], is_large)
    )
    yield at_least("Speed over the fastest peer, from 8k tokens", 1, speedups(PEERS, is_large))
    yield at_least(
        "Speed over eager transformers, from 8k tokens", 8, speedups(["eager"], is_large)
    )
    awkward = speedups(["Liger"], lambda case: is_large(case) and case.memory in ("packed", "bhsd"))
    yield at_least("Speed over Liger, packed qkv and contiguous bhsd", 2, awkward)
    short = speedups(
        ["Liger"], lambda case: case.job in ("forward", "train") and case.tokens <= 2048, "wall_us"
    )
    yield at_least("Speed over Liger, wall time up to 2k tokens", 2, short)
    normed = speedups(["Liger"], lambda case: case.job == "norm" and case.tokens >= 8192)
    yield at_least("Speed over Liger, QK-norm forward and backward", 1.7, normed)
    chains = speedups(["eager", "Liger", "flash-attn", "FlashInfer", "vLLM"], is_decode)
    yield at_least("Cache call's speed over the best unfused chain, decode", 2, chains)
    fused = speedups(["vLLM (norm fused)", "vLLM (all fused)"], is_decode)
    yield at_least("Cache call's speed over vLLM's fused kernels, decode", 1, fused)
    yield at_least(
        "Cache call's speed over torch.compile, decode", 1, speedups(["torch.compile"], is_decode)
    )
    prefill = speedups(["copy"], lambda case: case.job == "serve" and case.tokens >= 8192)
    yield at_least("Cache call's share of a copy's bandwidth, 8k tokens", 0.9, prefill)
