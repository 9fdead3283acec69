"""Triton's interpreter patches `triton.language` again at each call of a helper, which takes most
of its time. Once a launch is enough.
"""

import functools
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def install() -> None:
    run, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[tuple[bool, bool]] = set()

    def launch(*args: Any, **kwargs: Any) -> None:
        patched.clear()
        run(*args, **kwargs)

    def patch_once(function: Any) -> Any:
        if (languages := _languages_seen_by(function)) in patched:
            return None
        patched.add(languages)
        return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once


@functools.cache
def _languages_seen_by(function: Any) -> tuple[bool, bool]:
    visible = set(map(id, function.__globals__.values()))
    return id(tl) in visible, id(tl.core) in visible
