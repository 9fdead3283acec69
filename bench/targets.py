"""Each measured ratio beside its target."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bench.cases import CACHE_JOBS, FORMS, Case
from bench.contenders import CONTENDERS, OURS
from bench.host import COMPARISONS
from bench.rows import Row


class Verdict(NamedTuple):
    measure: str
    target: float
    is_ceiling: bool
    values: Sequence[tuple[float, str]]  # each with where it was measured

    def shortfall(self, value: float) -> float:
        """Above 1 where the target is missed."""
        more, less = (value, self.target) if self.is_ceiling else (self.target, value)
        return 1 if more == less else more / less if less > 0 else float("inf")

    @property
    def worst(self) -> tuple[float, str] | None:
        return (max if self.is_ceiling else min)(self.values, default=None)

    @property
    def misses(self) -> list[tuple[float, str]]:
        return [found for found in self.values if not self.shortfall(found[0]) <= 1]


def at_most(measure: str, target: float, values: Sequence[tuple[float, str]]) -> Verdict:
    return Verdict(measure, target, True, values)


def at_least(measure: str, target: float, values: Sequence[tuple[float, str]]) -> Verdict:
    return Verdict(measure, target, False, values)


def case_of(row: Row) -> Case:
    return Case(*(row[name] for name in Case._fields))


def by_case(rows: list[Row], key: str, column: str = "contender") -> dict[Case, dict[str, float]]:
    table: dict[Case, dict[str, float]] = {}
    for row in rows:
        if key in row and column in row:
            table.setdefault(case_of(row), {})[row[column]] = row[key]
    return table


def verdicts(rows: list[Row]) -> dict[str, list[Verdict]]:
    return {
        "On a GPU": list(_gpu(rows)),
        "Counted": [*_counted(rows), *_layer_counts(rows)],
        "Host time": list(_host(rows)),
    }


def _values(
    rows: list[Row], stage: str, key: str, wanted: Callable[[Row], bool] = bool, over: str = ""
) -> list[tuple[float, str]]:
    names = ("job", "form", "model", "memory", "size", "step", "tokens")
    return [
        (
            row[key] / (row[over] if over else 1),
            " ".join(str(row[name]) for name in names if name in row),
        )
        for row in rows
        if row["stage"] == stage and key in row and wanted(row)
    ]


def _counted(rows: list[Row]) -> Iterator[Verdict]:
    def traffic(key: str, wanted: Callable[[Case], bool]) -> list[tuple[float, str]]:
        return _values(rows, "traffic", key, lambda row: wanted(case_of(row)))

    yield at_most("Launches a forward call", 1, traffic("launches", lambda x: x.job != "train"))
    plain = traffic(
        "bytes_over_least", lambda x: x.job not in CACHE_JOBS and not x.backward_reads_inputs
    )
    yield at_most("Bytes over the least", 1.02, plain)
    cached = traffic("bytes_over_least", lambda x: x.job in CACHE_JOBS)
    yield at_most("Bytes over the least, with a cache", 1.03, cached)
    passes = traffic("passes", lambda x: x.backward_reads_inputs)
    yield at_most("Passes over q and k, with a norm's or other gradients", 5.2, passes)
    for measure, target, key in (
        ("Instructions a pair at prefill", 17, "instructions_a_pair"),
        ("fp64 instructions", 0, "fp64"),
        ("Bytes of spills and stack", 0, "stack_bytes"),
        ("Compiles over lengths 1 to 300 and batches 1 to 8", 9, "compiles"),
        ("Tiles timed again after a restart", 0, "retimed"),
    ):
        yield at_most(measure, target, _values(rows, "counts", key))
    for measure, key in (
        ("Narrowest store", "store_bytes"),
        ("Gradients'", "gradient_store_bytes"),
    ):
        widths = _values(rows, "counts", key, over="aligned_bytes")
        name = measure + " stores" * (key != "store_bytes")
        yield at_least(f"{name} over the widest that alignment allows", 1, widths)


def _over_patched(rows: list[Row], measure: str, key: str, way: str) -> list[tuple[float, str]]:
    found = {
        (row["way"], f"{row['model']} {row.get('step', '')}".strip()): row[key]
        for row in rows
        if row.get("measure") == measure and key in row
    }
    return [
        (value / found["patched", where], where)
        for (own_way, where), value in found.items()
        if own_way == way and ("patched", where) in found
    ]


def _layer_counts(rows: list[Row]) -> Iterator[Verdict]:
    def is_patched_qwen(row: Row) -> bool:
        return (row["measure"], row["model"], row["way"]) == ("eager", "Qwen3", "patched")

    for measure, target, key in (
        ("launches forward", 1, "forward_kernels"),
        ("passes", 5.2, "passes"),
    ):
        found = _values(rows, "layer-counts", key, is_patched_qwen)
        yield at_most(f"A patched Qwen3 layer's {measure}", target, found)
    for title, target, measure, way in (
        ("An unpatched layer's passes over a patched one's", 15, "eager", "unpatched"),
        ("A layer's passes with Liger over a patched one's", 1.7, "eager", "Liger"),
        ("A compiled layer's passes, unpatched over patched", 1, "compiled", "unpatched"),
    ):
        yield at_least(title, target, _over_patched(rows, measure, "passes", way))


def _host(rows: list[Row]) -> Iterator[Verdict]:
    for found in (found for group in COMPARISONS.values() for found in group):
        ratios = [
            (row["ratio"], row["size"])
            for row in rows
            if (row.get("interface"), row.get("over")) == (found.title, found.over)
            and "ratio" in row
        ]
        yield at_most(f"{found.title}, over Liger's {found.over}", found.target, ratios)
    layers = _values(rows, "layers", "over_liger")
    yield at_most("patch, a decode layer's prep, over Liger's", 1 / 3, layers)
    for kind, target in (("new", 3), ("seen", 1.5)):
        ratios = _values(
            rows, "lengths", f"{kind}_us", lambda row: row["contender"] == OURS, "repeated_us"
        )
        yield at_most(f"A {kind} length over a repeated one", target, ratios)
    for job, title in (("forward", ""), ("train", ", forward plus backward")):
        ratios = _values([row for row in rows if row.get("job") == job], "cpu", "ratio")
        yield at_most(f"The CPU backend{title}, over transformers", 1, ratios)


def _gpu(rows: list[Row]) -> Iterator[Verdict]:
    def speed(
        rivals: Sequence[str], wanted: Callable[[Case], bool], key: str = "kernel_us"
    ) -> list[tuple[float, str]]:
        """Ours over the fastest of the rivals'."""
        return [
            (
                min(times[name] for name in rivals if name in times) / times[OURS],
                " ".join(map(str, case)),
            )
            for case, times in by_case(rows, key).items()
            if wanted(case) and OURS in times and times.keys() & set(rivals)
        ]

    def is_large(case: Case) -> bool:
        return case.tokens >= 8192

    def is_plain(case: Case) -> bool:
        return case.form == "plain" and case.job in ("forward", "train")

    def trains_a_norm(case: Case) -> bool:
        return case.job == "train" and FORMS[case.form].norm is not None and case.tokens >= 2048

    def decodes_with_norm(case: Case) -> bool:
        return case[:2] == ("paged", "norm") and case.tokens <= 256

    peers = [name for name in CONTENDERS if name != "copy" and not name.startswith(OURS)]
    engines = [name for name in peers if name.startswith(("FlashInfer", "SGLang"))]
    chains = [name for name in engines if "all fused" not in name]
    yield at_least("Bandwidth over a copy's, from 8k tokens", 0.95, speed(["copy"], is_large))
    yield at_least("Speed over the fastest peer, from 8k tokens", 1, speed(peers, is_large))
    yield at_least("Speed over FlashInfer and SGLang, at any size", 1, speed(engines, bool))
    found = speed(engines, bool, "added_us")
    yield at_least("Speed over FlashInfer and SGLang, between two matmuls", 1, found)
    found = speed(chains, decodes_with_norm, "added_us")
    yield at_least("The same with norm and cache write, over their best chain", 2, found)
    found = speed([name for name in peers if name not in engines], decodes_with_norm, "added_us")
    yield at_least("The same, over vLLM, torch.compile and the other peers", 1, found)
    for rival, target in (("Liger", 1.7), ("torch.compile", 1)):
        found = speed([rival], trains_a_norm)
        yield at_least(f"Speed over {rival}, norm and RoPE, forward plus backward", target, found)
    found = _over_patched(rows, "time", "us", "unpatched")
    yield at_least("A patched layer's attention prep, speed over unpatched", 10, found)
    found = speed(["eager"], lambda x: is_large(x) and x[:2] == ("forward", "plain"))
    yield at_least("Speed over eager PyTorch, from 8k tokens", 8, found)
    found = speed(
        ["Liger"],
        lambda x: is_large(x) and x[:2] == ("forward", "plain") and x.memory in ("packed", "bhsd"),
    )
    yield at_least("Speed over Liger, packed qkv and contiguous bhsd", 2, found)
    found = speed(["Liger"], lambda x: is_plain(x) and x.tokens <= 2048, "wall_us")
    yield at_least("Speed over Liger, wall time up to 2k tokens", 2, found)
