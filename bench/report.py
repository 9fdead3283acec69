"""A run's tables and plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from bench import targets
from bench.cases import MAIN, Case
from bench.contenders import CONTENDERS
from bench.rows import Row


def table(rows: list[Row]) -> str:
    return str(tabulate(rows, "keys", "github", floatfmt=".4g"))


def summary(rows: list[Row]) -> str:
    verdicts = targets.verdicts(rows)
    lines = [
        {
            "measure": v.measure,
            "target": f"{'at most' if v.is_ceiling else 'at least'} {v.target:.3g}",
            "worst": "unmeasured"
            if v.worst is None
            else f"{v.worst:.3g}"
            if v.worst >= 10
            else f"{v.worst:.4g}"[:5],
            "met": "" if v.worst is None else "yes" if v.shortfall <= 1 else "NO",
            "where": v.where,
        }
        for v in verdicts
    ]
    worst = max(verdicts, key=lambda verdict: verdict.shortfall)
    ending = "No measured target is missed."
    if worst.shortfall > 1:
        ending = f"Worst gap: {worst.measure} ({worst.where}), {worst.shortfall:.2f}x off."
    return f"{tabulate(lines, 'keys', 'github', disable_numparse=True)}\n\n{ending}"


def markdown(run: dict[str, Any]) -> str:
    rows: list[Row] = run["rows"]

    def plain(stage: str) -> list[Row]:
        return [
            {name: value for name, value in row.items() if name != "stage"}
            for row in rows
            if row["stage"] == stage and "failed" not in row
        ]

    def side_by_side(key: str, column: str = "contender") -> list[Row]:
        return [
            case._asdict() | found
            for case, found in sorted(targets.by_case(rows, key, column).items())
        ]

    sections = {
        "Kernel time, microseconds": side_by_side("kernel_us"),
        "Wall time a call, microseconds": side_by_side("wall_us"),
        "Kernel time by tile (heads x threads), microseconds": side_by_side("kernel_us", "tile"),
        "Whole models": plain("models"),
        "Host time and the CPU backend, microseconds": plain("host"),
        "Launches and bytes, counted in the interpreter": plain("traffic"),
        "Machine code for sm_90": plain("counts"),
        "Relative error against the reference": side_by_side("error"),
        "Not measured": [
            {
                "what": " ".join(str(value) for name, value in row.items() if name != "failed"),
                "why": row["failed"].replace("|", "\\|"),
            }
            for row in rows
            if "failed" in row
        ],
    }
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    machine = f"GPU: {run['gpu'] or 'none, so no time below is a GPU time'}. CPU: {run['cpu']}."
    parts = ["# Benchmark results", f"From `make bench`. {machine}\n{versions}.", summary(rows)]
    parts += [f"## {title}\n\n{table(found)}" for title, found in sections.items() if found]
    return "\n\n".join(parts) + "\n"


def plot(run: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(15 if run["gpu"] else 6, 4.2), layout="constrained")
    *curves, bars = figure.subplots(1, 3 if run["gpu"] else 1, squeeze=False)[0]
    for panel, key, title in zip(
        curves, ("kernel_us", "wall_us"), ("Kernel", "Wall"), strict=False
    ):
        found = sorted(targets.by_case(run["rows"], key).items())
        for name in CONTENDERS:
            points = [
                (case.tokens, times[name])
                for case, times in found
                if case == Case("forward", MAIN, "projection", case.tokens) and name in times
            ]
            if points:
                panel.loglog(*zip(*points, strict=True), ".-", label=name)
                panel.legend()
        panel.set(title=f"{title} time, {MAIN} forward", xlabel="tokens", ylabel="microseconds")
    host = [row for row in run["rows"] if row.get("group") == "decode"]
    colours = ["grey" if row["contender"] == "Liger" else "C0" for row in host]
    bars.bar_label(
        bars.barh([row["contender"] for row in host], [row["us"] for row in host], color=colours),
        fmt="%.1f",
        padding=2,
    )
    bars.invert_yaxis()
    bars.margins(x=0.1)
    bars.set(title="Host time of a decode call", xlabel="microseconds")
    figure.suptitle(run["gpu"] or "No GPU: Python time up to Triton's launcher", parse_math=False)
    figure.savefig(path, dpi=90)
