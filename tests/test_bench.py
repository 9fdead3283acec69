"""The benchmark's own logic, on made-up rows and tiny inputs."""

import contextlib
import json
import sys
import time

import pytest

from bench import (
    contenders,
    gpu_check,
    host,
    host_adapters,
    kernels,
    report,
    runner,
    stages,
    targets,
    tiles,
    timing,
)
from bench.cases import CACHE_JOBS, FORMS, HEADLINE, OTHERS, Case
from bench.contenders import OURS
from bench.rows import attempt
from bench.stages import Job
from rope_triton import compat
from rope_triton._launch import plans

SMALL = Case("forward", "plain", "SmolLM2-135M", "packed", 2)


def test_a_wrong_rival_is_not_timed(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "idle", lambda x: lambda: (x.q, x.k))
    (row,) = attempt({}, kernels.measure, "idle", SMALL)
    assert list(row) == ["failed"]
    assert "wrong result" in row["failed"]


@pytest.mark.parametrize("form", FORMS)
def test_eager_pytorch_does_the_work_of_each_form(form):
    case = SMALL._replace(job="forward" if form == "out=" else "train", form=form)
    assert kernels.measure("eager", case._replace(memory="projection"))["error"] < 0.01


@pytest.mark.parametrize("job", ["train", *CACHE_JOBS])
def test_each_job_runs_the_kernel(job, launches):
    assert kernels.measure(OURS, SMALL._replace(job=job))["error"] < 0.01
    assert launches


def test_a_timed_case_has_every_time(monkeypatch):
    """With timers that make each call once."""

    def run_once(*lists):
        return float(len([call() for calls in lists for call in calls]))

    for name, value in {"ON_GPU": True, "MOST_GRAPH_CALLS": 2, "HIDDEN_SIZE": 8}.items():
        monkeypatch.setattr(kernels, name, value)
    monkeypatch.setattr(timing, "on_capturable_stream", contextlib.nullcontext)
    monkeypatch.setattr(timing, "kernel_time", run_once)
    monkeypatch.setattr(timing, "added_time", run_once)
    row = kernels.measure("eager", SMALL._replace(job="paged", form="norm"))
    assert (row["kernel_us"], row["added_us"]) == (2, 2 * kernels.LAYERS)
    assert row["wall_us"] > 0


def test_the_tile_table_launches_the_tile_that_it_names(launches):
    for tile in tiles.TILES[:2]:
        assert tiles.measure(SMALL, tile)["error"] < 0.01
        assert launches[-1].threads == tile.threads
    plans.known.clear()


def test_every_adapter_has_a_row():
    public = {
        f"{upstream}.{name}"
        for upstream in compat.__all__
        for name, value in vars(getattr(compat, upstream)).items()
        if not name.startswith("_")
        and getattr(value, "__module__", "").startswith(f"rope_triton.compat.{upstream}")
    }
    assert public - host_adapters.ADAPTERS.keys() == {
        "flash_attn.apply_rotary_emb_func",  # another name of apply_rotary_emb
        "llama.precompute_freqs_cis",
        "sglang.FusedSetKVBufferArg",
    }
    assert {f"compat.{name}" for name in host_adapters.ADAPTERS} <= {
        found.interface for found in host.COMPARISONS["eager"]
    }


def test_a_crash_or_a_hang_keeps_the_rows_before_it(tmp_path, monkeypatch):
    def job(name, ending):
        row = """import os; print('{"tokens": 1}', file=open(os.environ["BENCH_ROWS"], "w"))"""
        return Job(name, name, [sys.executable, "-c", f"{row}; {ending}"], {}, 1, runs_alone=False)

    def saved():
        run = json.loads(next(tmp_path.glob("*.json")).read_bytes())
        assert len(run["rows"]) == len(run["jobs"])
        return {job["job"]: job["end"] for job in run["jobs"]}

    monkeypatch.setattr(report, "plot", lambda *_: None)
    jobs = [job("crash", "raise SystemExit(3)"), job("hang", "import time; time.sleep(600)")]
    assert not runner.run_and_save(jobs, time.monotonic() + runner.GRACE + 2, tmp_path)
    assert saved() == {"crash": "exited with 3", "hang": "out of time"}
    assert runner.run_and_save([job("crash", "")], time.monotonic() + 60, tmp_path)
    assert saved() == {"crash": "done", "hang": "out of time"}


def test_the_gpu_check_runs_each_benchmark_stage_once():
    named = [name for jobs in gpu_check.parts().values() for name in {job.stage for job in jobs}]
    assert sorted(name for name in named if name in stages.STAGES) == sorted(stages.STAGES)


def test_the_report_of_a_gpu_run_lists_the_worst_miss_first(tmp_path):
    times = {OURS: 10.0, "copy": 9.8, "eager": 20.0, "Liger": 25.0, "torch.compile": 11.0}
    rows = [
        {"stage": "kernels", "contender": name, **case._asdict(), "kernel_us": us, "wall_us": us}
        for case in HEADLINE + OTHERS
        for name, us in times.items()
    ]
    rows.append({"stage": "tiles", "tile": "3 x 128", **SMALL._asdict(), "kernel_us": 1.0})
    run = {"gpu": "made up", "cpu": "made up", "versions": {}, "rows": rows, "jobs": []}
    worst = {x.measure: x.worst for group in targets.verdicts(rows).values() for x in group}
    assert worst["Bandwidth over a copy's, from 8k tokens"][0] == pytest.approx(0.98)
    assert worst["Speed over the fastest peer, from 8k tokens"][0] == pytest.approx(1.1)
    assert worst["Instructions a pair at prefill"] is None
    assert "Speed over eager PyTorch" in report.misses(rows).splitlines()[2]
    assert "3 x 128" in report.markdown(run)
    report.plot(run, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
