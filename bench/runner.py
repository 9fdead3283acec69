"""Run jobs before a deadline, and save their rows as each one ends.

A job has a process to itself, so a rival that crashes or hangs loses only its own remaining rows.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import machine, report
from bench.contenders import OURS
from bench.rows import Row
from bench.stages import Job

GRACE = 3  # seconds for an interrupted pytest to list its failures


class Outcome(NamedTuple):
    job: Job
    seconds: float
    problem: str | None
    rows: list[Row]
    log: str

    @property
    def is_our_failure(self) -> bool:
        failed = [row for row in self.rows if "failed" in row]
        is_ours = any(row.get("contender", OURS).startswith(OURS) for row in failed)
        return bool(self.problem or is_ours) and not (self.job.is_rival or self.job.is_warming)


class Process:
    def __init__(self, job: Job) -> None:
        self.job, self.start, self.folder = job, time.monotonic(), tempfile.TemporaryDirectory()
        self.rows, self.log = Path(self.folder.name, "rows"), Path(self.folder.name, "log")
        self.rows.touch()
        # Each tunes afresh: tiles that were timed beside other jobs must not be kept.
        own = {"BENCH_ROWS": str(self.rows), "ROPE_TRITON_CACHE_DIR": self.folder.name}
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(
                ["env", *job.command],  # which turns a missing program into an exit status
                cwd=machine.ROOT,
                env={**os.environ, **own, "PYTHONUNBUFFERED": "1", **job.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)  # its workers too

    def finish(self, is_late: bool = False) -> Outcome:
        self.signal(signal.SIGKILL)
        status, seconds = self.popen.wait(), time.monotonic() - self.start
        problem = "out of time" if is_late else f"exited with {status}" if status else None
        with self.folder:
            lines = self.rows.read_text().split("\n")[:-1]  # the last may be cut short
            rows = [] if self.job.is_warming else list(map(json.loads, lines))
            return Outcome(self.job, seconds, problem, rows, self.log.read_text(errors="replace"))


def run_together(jobs: Sequence[Job], deadline: float) -> Iterator[Outcome]:
    """One for each core at a time."""
    waiting, running = list(jobs), list[Process]()
    try:
        while (waiting or running) and time.monotonic() < deadline - GRACE:
            while waiting and len(running) < machine.CORES:
                running.append(Process(waiting.pop(0)))
            time.sleep(0.1)
            for process in [x for x in running if x.popen.poll() is not None]:
                running.remove(process)
                yield process.finish()
        for process in running:
            process.signal(signal.SIGINT)
        while time.monotonic() < deadline and any(x.popen.poll() is None for x in running):
            time.sleep(0.1)
        while running:
            yield running.pop().finish(is_late=True)
    finally:
        for process in running:
            process.finish()
    yield from (Outcome(job, 0, "out of time", [], "") for job in waiting)


def run_all(jobs: Sequence[Job], deadline: float) -> Iterator[Outcome]:
    """First those that may run side by side, longest first; then each of the others alone."""
    pooled = sorted((job for job in jobs if not job.runs_alone), key=lambda job: -job.seconds)
    steps = [step for step in (pooled, *([job] for job in jobs if job.runs_alone)) if step]
    expected = [
        max(step[0].seconds, sum(x.seconds for x in step) / machine.CORES) for step in steps
    ]
    for i, step in enumerate(steps):
        left, later = deadline - time.monotonic(), sum(expected[i + 1 :])
        # All that the later steps can spare; or, if time is short, a part in proportion.
        allowed = max(left - later, left * expected[i] / (expected[i] + later))
        yield from run_together(step, time.monotonic() + allowed)


def run_and_save(jobs: Sequence[Job], deadline: float, folder: Path) -> bool:
    """Replaces the saved results of the jobs' stages. Returns whether all of our own went well."""
    folder.mkdir(parents=True, exist_ok=True)
    path, stages = folder / f"{machine.file_stem()}.json", {job.stage for job in jobs}
    saved = json.loads(path.read_bytes()) if path.exists() else {}
    run = {**machine.describe(), "jobs": [], "rows": []}
    for key in ("jobs", "rows") if "jobs" in saved else ():  # older files have other rows
        run[key] = [entry for entry in saved[key] if entry["stage"] not in stages]

    went_well = True
    for outcome in run_all(jobs, deadline):
        job, failures = outcome.job, sum("failed" in row for row in outcome.rows)
        ending = outcome.problem or (f"{failures} measurements failed" if failures else "done")
        run["rows"] += [{"stage": job.stage, **row} for row in outcome.rows]
        run["jobs"].append(
            {"stage": job.stage, "job": job.name, "seconds": round(outcome.seconds), "end": ending}
        )
        path.with_suffix(".new").write_text(json.dumps(run, indent=1) + "\n")
        path.with_suffix(".new").replace(path)
        with path.with_suffix(".log").open("a") as log:
            print(f"== {job.name}: {ending}\n{outcome.log}", file=log)
        print(f"{job.name}: {ending} ({outcome.seconds:.0f} s)", flush=True)
        if outcome.is_our_failure:
            print(outcome.log[-1500:], flush=True)
            went_well = False
    report.write(path)
    return went_well
