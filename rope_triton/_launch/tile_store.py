"""Tuned tiles on disk: one small file each, so processes never have to merge or lock.

The store is only a cache. Whatever cannot be read is tuned again, and what cannot be written
is kept for this process alone.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rope_triton._launch.tiles import Tile


def folder() -> Path:
    if chosen := os.environ.get("ROPE_TRITON_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rope_triton")


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read(key: str, candidates: Sequence[Tile]) -> Tile | None:
    try:
        stored = json.loads(_path(key).read_bytes())["tile"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return next((tile for tile in candidates if tile._asdict() == stored), None)


def write(key: str, tile: Tile) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            draft = Path(scratch, "tile.json")
            draft.write_text(json.dumps({"key": key, "tile": tile._asdict()}), encoding="utf-8")
            draft.replace(_path(key))
