"""The benchmark's own logic, on made-up rows and tiny inputs."""

import sys

import pytest

from bench import contenders, gpu_check, kernels, machine, report, targets, tiles
from bench.__main__ import stages
from bench.cases import MAIN, Case, all_cases
from bench.rows import attempt
from rope_triton._launch import plans

SMALL = Case("forward", MAIN, "packed", 3)


def test_a_wrong_rival_is_not_timed(monkeypatch):
    monkeypatch.setitem(contenders.CONTENDERS, "idle", (lambda x: lambda: (x.q, x.k), "torch"))
    (row,) = attempt({}, kernels.measure, "idle", SMALL)
    assert list(row) == ["failed"]
    assert "wrong result" in row["failed"]


@pytest.mark.parametrize("name", [contenders.OURS, "eager"])
@pytest.mark.parametrize("job", ["forward", "serve", "train"])
def test_right_contenders_pass_the_check(name, job):
    assert kernels.measure(name, SMALL._replace(job=job))["error"] < 0.01


@pytest.mark.parametrize("job", ["fp8", "shift"])
def test_the_cases_without_rivals(job, launches):
    assert kernels.measure("eager", SMALL._replace(job=job)) is None
    assert kernels.measure(contenders.OURS, SMALL._replace(job=job))["error"] < 0.01
    assert launches


def test_the_tile_table_launches_the_tile_that_it_names(launches):
    for tile in tiles.TILES[:2]:
        assert tiles.measure(SMALL, tile)["error"] < 0.01
        assert launches[-1].threads == tile.threads
    plans.known.clear()


def test_a_crash_or_a_hang_is_reported(tmp_path):
    def outcome(program, seconds):
        return machine.run_limited([sys.executable, "-c", program], {}, seconds, tmp_path / "log")

    assert outcome("raise SystemExit(3)", 60) == "exited with 3"
    assert outcome("import time; time.sleep(600)", 1) == "stopped after its 1 s"
    assert outcome("", 60) is None


def test_the_gpu_check_runs_each_benchmark_stage_once(tmp_path):
    commands = [command for command in gpu_check.commands(tmp_path).values() if "--only" in command]
    named = [name for command in commands for name in command[command.index("--only") + 1 :]]
    assert sorted(named) == sorted({stage.module for stage in stages()})


def test_the_report_of_a_gpu_run_names_the_worst_gap(tmp_path):
    times = {
        contenders.OURS: 10.0,
        "copy": 9.8,
        "eager": 20.0,
        "Liger": 25.0,
        "torch.compile": 11.0,
    }
    rows = [
        {
            "stage": "kernels",
            "contender": name,
            **case._asdict(),
            "kernel_us": time,
            "wall_us": time,
        }
        for case in all_cases()
        for name, time in times.items()
    ]
    rows.append({"stage": "tiles", "tile": "3 x 128", **SMALL._asdict(), "kernel_us": 1.0})
    run = {"gpu": "made up", "cpu": "made up", "versions": {}, "rows": rows}
    worst = {verdict.measure: verdict.worst for verdict in targets.verdicts(rows)}
    assert worst["Share of a copy's bandwidth, from 8k tokens"] == pytest.approx(0.98)
    assert worst["Speed over the fastest peer, from 8k tokens"] == pytest.approx(1.1)
    assert worst["Instructions a pair"] is None
    assert "Worst gap: Speed over eager transformers" in report.markdown(run)
    assert "3 x 128" in report.markdown(run)
    report.plot(run, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
