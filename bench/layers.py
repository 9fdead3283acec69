"""An attention layer's prep, between its projections and attention: unpatched, Liger's, patched.

In Triton's interpreter this stage counts, and otherwise it times. A pass is one read or write of
q and k's bytes. Under `torch.compile`, the counts are of the code that Inductor makes for a CPU.
"""

import contextlib
import importlib.util
import time
from collections.abc import Iterator

import torch

from bench import layer_counts, timing
from bench.cases import DEVICE, DTYPE, INTERPRETED
from bench.layer_cases import IMAGES, LIGER, NO_PREP, PATCHED, TEXT, UNPATCHED, layer
from bench.recording_driver import recording
from bench.rows import Row, attempt

COUNTED_TOKENS, TIMED_TOKENS = 32, 4096


def count(model: str, way: str) -> Row:
    if way == LIGER:  # whose norm calls libdevice, which the interpreter lacks
        import triton.language as tl
        from liger_kernel.ops import rms_norm

        rms_norm.rsqrt = lambda x: tl.rsqrt(x)
    with layer(model, way, COUNTED_TOKENS, DTYPE, "cpu") as prep:
        with layer_counts.eager_kernels() as forward, layer_counts.saved_storages() as saved:
            results = prep()
        gradients = [torch.randn_like(x) for x in results]
        with layer_counts.eager_kernels() as backward:
            prep.backward(results, gradients)
    return {
        "forward_kernels": len(forward),
        "kernels": len(forward + backward),
        "passes": sum(forward + backward) / prep.bytes,
        "saved_bytes": sum(saved.values()),
        "saved_over_qk": sum(saved.values()) / prep.bytes,
    }


def count_compiled(model: str, way: str, training: bool) -> Row:
    with layer(model, way, COUNTED_TOKENS, DTYPE, "cpu") as prep, torch.set_grad_enabled(training):
        moved = layer_counts.compiled_kernels(prep)
    return {"kernels": len(moved), "passes": sum(moved) / prep.bytes}


def time_training(model: str, way: str) -> Row:
    with layer(model, way, TIMED_TOKENS, DTYPE, DEVICE) as prep:
        gradients = [torch.randn_like(x) for x in prep()]
        return {"us": timing.wall_time(lambda: prep.backward(prep(), gradients), seconds=0.1)}


@torch.no_grad()
def time_host(model: str) -> Row:
    """Of one decoded token, less the same layer's time with no prep at all."""
    best: dict[str, float] = {}
    driver = contextlib.nullcontext() if DEVICE.type == "cuda" else recording("sm_90", False)
    with driver:
        for way in (LIGER, PATCHED, NO_PREP) * 5:  # in turns, since the machine's speed drifts
            with layer(model, way, 1, DTYPE, DEVICE) as prep:
                for _ in range(20):
                    start = time.perf_counter()
                    for _ in range(50):
                        prep()
                    spent = (time.perf_counter() - start) / 50 * 1e6
                    best[way] = min(best.get(way, spent), spent)
    ours, ligers = (best[way] - best[NO_PREP] for way in (PATCHED, LIGER))
    return {"us": ours, "liger_us": ligers, "over_liger": ours / ligers}


def run() -> Iterator[Row]:
    has_liger, has_diffusers = map(importlib.util.find_spec, ("liger_kernel", "diffusers"))
    for model in [*TEXT, *(IMAGES if has_diffusers else ())]:
        with_liger = has_liger and model in TEXT
        for way in (UNPATCHED, *[LIGER] * bool(with_liger), PATCHED):
            label = {"model": model, "way": way}
            if INTERPRETED:
                yield from attempt({"measure": "eager", **label}, count, model, way)
            elif DEVICE.type == "cuda":
                yield from attempt({"measure": "time", **label}, time_training, model, way)
            for step in ("training", "inference") if INTERPRETED and way != LIGER else ():
                compiled = {"measure": "compiled", **label, "step": step}
                yield from attempt(compiled, count_compiled, model, way, step == "training")
        if with_liger and not INTERPRETED:
            label = {"measure": "host", "model": model, "way": PATCHED}
            yield from attempt(label, time_host, model)
