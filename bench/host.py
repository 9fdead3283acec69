"""The host's time for a call through each interface, over Liger's for the same work."""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bench import contenders
from bench import host_calls as calls
from bench.cases import Case
from bench.host_adapters import ADAPTERS, trained
from bench.inputs import Inputs
from bench.recording_driver import real_or_recording
from bench.rows import Row, attempt
from bench.timing import Call
from rope_triton._launch import plans

# No default was tuned to these.
SIZES = {"small": ("Qwen2.5-7B", 3), "large": ("untuned", 2053)}
ROUNDS = 30


class Way(NamedTuple):
    """`build(*arguments, inputs)` gives the forward pass."""

    build: Callable[..., Any]
    arguments: tuple[Any, ...] = ()
    job: str = "forward"
    form: str = "plain"
    memory: str = "projection"

    def call(self, size: str) -> Call:
        model, tokens = SIZES[size]
        x = Inputs(Case(self.job, self.form, model, self.memory, tokens), filled=False)
        return x.whole_call(self.build(*self.arguments, x))


class Comparison(NamedTuple):
    interface: str
    ours: Way
    ligers: Way
    over: str  # what of Liger's
    target: float

    @property
    def title(self) -> str:
        return self.interface + ", forward plus backward" * (self.ours.job == "train")

    @property
    def sizes(self) -> list[str]:
        """On large tensors, a chain's PyTorch kernels would be timed, and not the host."""
        is_light = self.over == "rotation" and self.ours.build is not calls.in_compiled_layers
        return list(SIZES) if is_light else ["small"]


def _rotation(
    name: str, ours: Any, target: float, job: str = "forward", meets: Any = calls.direct
) -> Comparison:
    return Comparison(
        name, Way(meets, (ours,), job), Way(meets, (calls.liger,), job), "rotation", target
    )


def _beside_rotation(name: str, ours: Way) -> Comparison:
    job = "train" if ours.job == "train" else "forward"
    target = 1 / 2 if job == "train" else 1 / 3
    return Comparison(name, ours, Way(calls.direct, (calls.liger,), job), "rotation", target)


def _beside_chain(name: str, ours: Way) -> Comparison:
    ligers = ours._replace(build=contenders.liger, arguments=())
    return Comparison(name, ours, ligers, "whole chain", 1 / 2 if ours.job == "train" else 1 / 3)


def _own_interfaces() -> Iterator[Comparison]:
    yield _rotation("apply_rope_", calls.function_in_place, 1 / 5)
    yield _rotation("apply_rope_, changing offset", calls.changing_offset, 1 / 5)
    yield _rotation("Rope, in place", calls.module_in_place, 1 / 5)
    for job, target in (("forward", 1 / 3), ("train", 1 / 2)):
        yield _rotation("apply_rope", calls.function, target, job)
        yield _rotation("Rope", calls.module, target, job)
        yield _rotation("patch, Llama's apply function", calls.patched, target, job)
        ligers = Way(calls.after_split, (calls.liger,), job, memory="packed")
        for name, build in {
            "apply_rope_qkv": calls.function_qkv,
            "Rope.apply_qkv": calls.module_qkv,
        }.items():
            ours = Way(build, (), job, memory="packed")
            yield Comparison(name, ours, ligers, "split and rotation", target)
    yield _beside_chain("apply_rope_, norm", Way(contenders.ours, form="norm"))
    for form in ("norm", "tied norm"):
        yield _beside_chain(f"apply_rope, {form}", Way(contenders.ours, (), "train", form))

    in_place = functools.partial(_rotation, ours=calls.function_in_place, target=0.65, job="train")
    yield in_place("apply_rope_ on bases", meets=calls.on_bases)
    yield (views := in_place("apply_rope_ on views of projections", meets=calls.on_views))
    ours, ligers = (way._replace(memory="packed") for way in (views.ours, views.ligers))
    yield Comparison("apply_rope_ on views of one qkv", ours, ligers, "slices and rotation", 0.65)

    for job in ("paged", "flat", "contiguous", "fp8"):
        ours = Way(contenders.ours, (), job, "norm", "packed")
        yield _beside_rotation(f"apply_rope_and_cache_, norm, {job}", ours)
    yield _beside_chain("apply_rope_and_cache_, norm, paged", ours._replace(job="paged"))
    yield _beside_rotation(
        "Rope.apply_and_cache_", Way(calls.direct, (calls.module_with_cache,), "paged")
    )
    yield _beside_rotation("shift_cached_keys_", Way(contenders.ours, (), "shift"))


def _adapters() -> Iterator[Comparison]:
    fused = {  # their job and form
        "flashinfer.rope_quantize_fp8": ("fp8", "plain"),
        "flashinfer.mla_rope_quantize_fp8": ("fp8", "plain"),
        "sglang.apply_rope_with_cos_sin_cache_inplace, fused_args": ("flat", "plain"),
        "vllm.concat_and_cache_mla_rope_fused": ("paged", "plain"),
        "vllm.fused_qk_norm_rope": ("forward", "norm"),
        "vllm.fused_qknorm_rope_cache": ("paged", "norm"),
    }
    for name, build in sorted(ADAPTERS.items()):
        ours = Way(build, (), *fused.get(name, ("forward", "plain")), "packed")
        yield _beside_rotation(f"compat.{name}", ours)
        if name in fused:
            yield _beside_chain(f"compat.{name}", ours)
    for upstream in ("hf", "llama", "diffusers", "flash_attn"):
        name = f"{upstream}.apply_rotary_{'pos_emb' if upstream == 'hf' else 'emb'}"
        yield _beside_rotation(f"compat.{name}", Way(trained, (name,), "train"))


def _compiled() -> Iterator[Comparison]:
    for name, ours, job in (
        ("Rope", calls.module, "forward"),
        ("Rope", calls.module, "train"),
        ("Rope, in place", calls.module_in_place, "forward"),
        ("Rope.apply_and_cache_", calls.module_with_cache, "paged"),
    ):
        yield Comparison(
            f"{name}, {calls.LAYERS} compiled layers",
            Way(calls.in_compiled_layers, (ours,), job),
            Way(calls.in_layers, (calls.liger,), job.replace("paged", "forward")),
            "rotation",
            1,
        )


COMPARISONS = {"eager": [*_own_interfaces(), *_adapters()], "compiled": list(_compiled())}


def run(group: str) -> Iterator[Row]:
    from bench.in_turns import best_times

    os.environ["ROPE_TRITON_AUTOTUNE"] = "0"  # a tile costs the host the same as any other
    wanted = [(found, size) for found in COMPARISONS[group] for size in found.sizes]
    labels: dict[tuple[Way, str], Row] = {}
    for found, size in wanted:
        labels.setdefault((found.ours, size), {"interface": found.title, "size": size})
        labels.setdefault((found.ligers, size), {"contender": "Liger", "size": size})
    ready, own_plans = {}, {}

    def prepare(way: Way, size: str) -> None:
        plans.known.clear()
        (call := way.call(size))()
        ready[way, size], own_plans[way, size] = call, dict(plans.known)

    def restore_plans(key: tuple[Way, str]) -> None:
        """As in a program that runs one model. Else a call would first try all the others'."""
        plans.known.clear()
        plans.known.update(own_plans[key])

    with real_or_recording():
        for key, label in labels.items():
            yield from attempt(label, prepare, *key)
        times = best_times(ready, ROUNDS, before_turn=restore_plans)
    for found, size in wanted:
        if (us := times.get((found.ours, size))) is not None:
            row = {"interface": found.title, "size": size, "us": us, "over": found.over}
            ligers = times.get((found.ligers, size))
            yield row | ({"liger_us": ligers, "ratio": us / ligers} if ligers else {})
