"""Run one module's measurements, appending each row to a file as soon as it is known."""

import importlib
import json
import os
import sys
from collections.abc import Iterator

from bench import quick_interpreter
from bench.rows import Row, failure


def rows_of(module: str, *arguments: str) -> Iterator[Row]:
    try:
        yield from importlib.import_module(f"bench.{module}").run(*arguments)
    except Exception as error:
        yield failure(error)


if __name__ == "__main__":
    quick_interpreter.install()
    with open(os.environ["BENCH_ROWS"], "a", encoding="utf-8") as file:
        for row in rows_of(*sys.argv[1:]):
            print(json.dumps(row), file=file, flush=True)
