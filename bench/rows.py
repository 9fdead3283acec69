"""A measurement is a flat dict, and so is a failure to make one."""

import itertools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

type Row = dict[str, Any]

# A process that only fills the compile caches, beside others that do the same.
WARMING = os.environ.get("BENCH_WARMING") == "1"
# Process i of n makes one of every n attempts: another one each time, since slow ones recur.
_PART, _PARTS = map(int, os.environ.get("BENCH_PART", "0/1").split("/"))
_attempts = itertools.count()


def attempt(label: Row, measure: Callable[..., Row | None], *args: Any) -> Iterator[Row]:
    if sum(divmod(next(_attempts), _PARTS)) % _PARTS != _PART:
        return
    try:
        found = measure(*args)
    except Exception as error:  # one failure must not lose the other measurements
        found = failure(error)
    if found is not None:
        yield label | found


def failure(error: Exception) -> Row:
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").split(".")[0]
        if package not in ("bench", "rope_triton"):
            return {"missing": package}
    traceback.print_exception(error)
    return {"failed": f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]}
