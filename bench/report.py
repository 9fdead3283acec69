"""A run's tables and plot. `python -m bench.report FILE.json` writes them again."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Any

from bench import targets
from bench.cases import MAIN
from bench.contenders import CONTENDERS
from bench.rows import Row
from bench.targets import Verdict


def table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else str(value).replace("|", "\\|")

    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[cell(row.get(name, "")) for name in columns] for row in rows]
    if importlib.util.find_spec("tabulate") is None:
        return "\n".join(" | ".join(["", *x, ""]) for x in (columns, ["-"] * len(columns), *cells))
    from tabulate import tabulate

    return str(tabulate(cells, columns, "github", disable_numparse=True))


def _line(verdict: Verdict, value: Any, where: str) -> Row:
    return {
        "measure": verdict.measure,
        "target": f"{'at most' if verdict.is_ceiling else 'at least'} {verdict.target:.3g}",
        "value": value,
        "where": where,
    }


def misses(rows: list[Row]) -> str:
    """Every measurement that misses its target, the furthest first."""
    verdicts = [verdict for group in targets.verdicts(rows).values() for verdict in group]
    missed = [(verdict, *found) for verdict in verdicts for found in verdict.misses]
    missed.sort(key=lambda x: -x[0].shortfall(x[1]))
    failed = sum(bool(verdict.misses) for verdict in verdicts)
    unmeasured = sum(not verdict.values for verdict in verdicts)
    counts = (
        f"Of {len(verdicts)} targets, {len(verdicts) - failed - unmeasured} are met, "
        f"{failed} are missed and {unmeasured} are unmeasured."
    )
    return f"{table([_line(*x) for x in missed])}\n\n{counts}" if missed else counts


def _summary(verdicts: list[Verdict]) -> list[Row]:
    """With each target's worst value."""
    return [
        _line(verdict, *(verdict.worst or ("unmeasured", "")))
        | {"met": "NO" if verdict.misses else "yes" if verdict.values else ""}
        for verdict in verdicts
    ]


def _details(rows: list[Row]) -> dict[str, list[Row]]:
    def plain(*stages: str) -> list[Row]:
        return [
            {name: value for name, value in row.items() if name != "stage"}
            for row in rows
            if row["stage"] in stages and not row.keys() & {"failed", "missing"}
        ]

    def in_order(stage: str) -> list[Row]:
        """Whichever process finished first."""
        return sorted(plain(stage), key=lambda row: [x for x in row.values() if isinstance(x, str)])

    def side_by_side(key: str, column: str = "contender") -> list[Row]:
        found = sorted(targets.by_case(rows, key, column).items())
        return [case._asdict() | values for case, values in found]

    return {
        "Kernel time, microseconds": side_by_side("kernel_us"),
        "Time added between two matmuls in a CUDA graph, microseconds": side_by_side("added_us"),
        "Wall time a call, microseconds": side_by_side("wall_us"),
        "Kernel time by tile (heads x threads), microseconds": side_by_side("kernel_us", "tile"),
        "Host time a call": plain("host", "host-compiled"),
        "Host time with changing lengths": plain("lengths"),
        "The first call, with empty caches": plain("first-call"),
        "The CPU backend, on one thread": plain("cpu"),
        "A layer's attention prep, timed": plain("layers"),
        "A layer's attention prep, counted": in_order("layer-counts"),
        "Whole models": in_order("models"),
        "Launches and bytes, counted in the interpreter": in_order("traffic"),
        "Machine code for sm_90": in_order("counts"),
        "Relative error against the reference": side_by_side("error"),
    }


def _lost(rows: list[Row]) -> list[Row]:
    lost: dict[tuple[str, str], None] = {}
    for row in rows:
        if "missing" in row:
            lost[row["stage"], f"{row['missing']} is not installed"] = None
        elif "failed" in row:
            lost[" ".join(str(x) for key, x in row.items() if key != "failed"), row["failed"]] = (
                None
            )
    return [{"what": what, "why": why} for what, why in lost]


def markdown(run: dict[str, Any]) -> str:
    rows: list[Row] = run["rows"]
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    about = f"GPU: {run['gpu']}. Host times include Triton's launcher and the driver."
    if run["gpu"] is None:
        about = "No GPU, so no time below is a GPU time. Host times leave out Triton's launcher."
    parts = ["# Benchmark results", f"From `make bench`. {about}\nCPU: {run['cpu']}. {versions}."]
    sections = {
        **{f"Targets: {name}": _summary(x) for name, x in targets.verdicts(rows).items()},
        "Not measured": _lost(rows),
        **_details(rows),
        "Jobs": run["jobs"],
    }
    parts += [f"## Misses\n\n{misses(rows)}"]
    parts += [f"## {title}\n\n{table(found)}" for title, found in sections.items() if found]
    return "\n\n".join(parts) + "\n"


def plot(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(16 if run["gpu"] else 7, 4.2), layout="constrained")
    *curves, bars = figure.subplots(1, 3 if run["gpu"] else 1, squeeze=False)[0]
    for panel, title in zip(curves, ("Kernel", "Wall"), strict=False):
        found = sorted(targets.by_case(run["rows"], f"{title.lower()}_us").items())
        for name in CONTENDERS:
            points = [
                (case.tokens, times[name])
                for case, times in found
                if case[:4] == ("forward", "plain", MAIN, "projection") and name in times
            ]
            if points:
                panel.loglog(*zip(*points, strict=True), ".-", label=name)
                panel.legend()
        panel.set(title=f"{title} time, {MAIN} forward", xlabel="tokens", ylabel="microseconds")
    ratios = {
        row["interface"]: row["ratio"]
        for row in run["rows"]
        if (row["stage"], row.get("size"), row.get("over")) == ("host", "small", "rotation")
        and "ratio" in row
        and not row["interface"].startswith(("compat", "shift"))
        and "backward" not in row["interface"]
    }
    bars.bar_label(bars.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=2)
    bars.invert_yaxis()
    bars.set(title="Host time of a decode call", xlabel="over Liger's rotation", xlim=(0, 1))
    figure.suptitle(run["gpu"] or "No GPU: Python time up to Triton's launcher", parse_math=False)
    figure.savefig(path, dpi=90)


def write(path: Path) -> None:
    run = json.loads(path.read_bytes())
    path.with_suffix(".md").write_text(markdown(run))
    print(f"\n{misses(run['rows'])}\nThe tables are in {path.with_suffix('.md')}.", flush=True)
    if importlib.util.find_spec("matplotlib"):
        plot(run, path.with_suffix(".png"))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
