"""Measure this library beside its peers, and write the results, tables and plot.

Each stage has a process and a share of the time to itself, so a rival that crashes or hangs
loses only its own remaining rows.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench import machine, report
from bench.contenders import CONTENDERS, OURS, is_installed
from bench.rows import Row

COMPILED_ON_CPU = {"TRITON_INTERPRET": "0", "ROPE_TRITON_BACKEND": "triton"}
INTERPRETED = {"TRITON_INTERPRET": "1"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Stage(NamedTuple):
    module: str
    contender: str | None
    weight: int  # its share of the time that is left
    environment: dict[str, str]


def stages() -> list[Stage]:
    gpu = machine.gpu_name() is not None
    device = {} if gpu else INTERPRETED
    weights = {OURS: 16, "torch.compile": 16, "FlashInfer": 12}  # these compile the most
    return [
        *(
            Stage("kernels", name, weights.get(name, 6), device)
            for name in CONTENDERS
            if is_installed(name)
        ),
        Stage("host", None, 12, {} if gpu else COMPILED_ON_CPU),
        Stage("models", None, 4, device),
        Stage("tiles", None, 8, device),
        Stage("counts", None, 4, COMPILED_ON_CPU | NO_GPU),
        Stage("traffic", None, 4, INTERPRETED | NO_GPU),
    ]


def run_stage(stage: Stage, seconds: float) -> list[Row]:
    names = [stage.module, *filter(None, [stage.contender])]
    print(*names, end=": ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (output := Path(folder, "rows")).touch()
        log, command = (
            Path(folder, "log"),
            [sys.executable, "-m", "bench.stage", str(output), *names],
        )
        problem = machine.run_limited(command, stage.environment, seconds, log)
        rows = [json.loads(line) for line in output.read_text().splitlines()]
        if problem:
            rows.append(
                {**({"contender": stage.contender} if stage.contender else {}), "failed": problem}
            )
        failures = sum("failed" in row for row in rows)
        print(f"{len(rows) - failures} rows, {failures} failures")
        if failures:
            print(log.read_text(errors="replace")[-1500:], file=sys.stderr)
    return [{"stage": stage.module, **row} for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=450, help="for all stages together")
    parser.add_argument("--only", nargs="+", choices=sorted({stage.module for stage in stages()}))
    parser.add_argument("--output", type=Path, default=machine.RESULTS, help="a folder")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    path = arguments.output / f"{machine.file_stem()}.json"
    chosen = [stage for stage in stages() if stage.module in (arguments.only or [stage.module])]

    run, deadline = {**machine.describe(), "rows": []}, time.monotonic() + arguments.seconds
    if arguments.only and path.exists():  # keep the other stages' rows
        run["rows"] = [
            row
            for row in json.loads(path.read_bytes())["rows"]
            if row["stage"] not in arguments.only
        ]
    for i, stage in enumerate(chosen):
        share = stage.weight / sum(later.weight for later in chosen[i:])
        run["rows"] += run_stage(stage, share * (deadline - time.monotonic()))
        path.write_text(json.dumps(run, indent=1) + "\n")

    path.with_suffix(".md").write_text(report.markdown(run))
    report.plot(run, path.with_suffix(".png"))
    print(f"\n{report.summary(run['rows'])}\n\nWrote {path}, with its tables and plot.")
    return int(any("failed" in row and row.get("contender", OURS) == OURS for row in run["rows"]))


if __name__ == "__main__":
    sys.exit(main())
