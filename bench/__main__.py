"""Measure this library beside its peers, and write the results, tables and plot."""

import argparse
import sys
from pathlib import Path

from bench import STARTED, machine, runner, stages


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=470, help="for all stages together")
    parser.add_argument("--only", nargs="+", choices=stages.STAGES, default=stages.STAGES)
    parser.add_argument("--output", type=Path, default=machine.RESULTS, help="a folder")
    arguments = parser.parse_args()
    jobs = list(stages.jobs(arguments.only))
    return int(not runner.run_and_save(jobs, STARTED + arguments.seconds, arguments.output))


if __name__ == "__main__":
    sys.exit(main())
