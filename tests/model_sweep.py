"""Patch a tiny model of every transformers type and diffusers class that has RoPE, and run it.

python -m tests.model_sweep                                # all of them; writes docs/models.md
python -m tests.model_sweep llama FluxTransformer2DModel   # only these; writes nothing
"""

import contextlib
import inspect
import os
import re
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs fetch a backbone

# First, since it chooses the interpreter before anything imports Triton.
from tests.conftest import LAUNCHES  # isort: skip

import torch
import transformers
from torch.utils import _pytree

import rope_triton as rt
from rope_triton.patching import discovery
from rope_triton.patching.report import EXACT, FUSED, NORMS, ROTATIONS, TABLES
from tests import tiny_models

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
LEAST_PATCHED, LEAST_FUSED = 150, 50
ANGLES = {EXACT: "exact angles", TABLES: "the model's tables"}
TOLERANCE = 1e-4  # of the largest value, in fp32
PATCHED, PARTLY, LEFT_ALONE, NOT_RUN, WRONG = STATUSES = (
    "patched",
    "partly patched",
    "left alone",
    "not run",
    "wrong",
)


class Outcome(NamedTuple):
    status: str
    detail: str
    calls: int = 0  # of the model's apply functions, in the forward pass
    launches: int = 0
    norms: int = 0  # calls of its QK-norms
    fused: int = 0  # those of them that took the kernel
    with_images: bool = False


class Run(NamedTuple):
    attended: list  # q and k as attention got them, or else its scores
    launches: int
    outputs: list
    gradients: list


def floats(tree):
    return [x for x in _pytree.tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()]


@contextlib.contextmanager
def watching_attention():
    seen = []

    def watch(name, *parameters):
        function = getattr(torch.nn.functional, name)

        def watched(*args, **kwargs):
            given = dict(zip(parameters, args, strict=False)) | kwargs
            tensors = [given[x].detach() for x in parameters]
            seen.extend(x.masked_fill(x < -1e9, 0) for x in tensors)  # less a mask's entries
            return function(*args, **kwargs)

        return mock.patch.object(torch.nn.functional, name, watched)

    with watch("scaled_dot_product_attention", "query", "key"), watch("softmax", "input"):
        yield seen


def run_once(model, calls):
    torch.manual_seed(0)
    before = len(LAUNCHES)
    with watching_attention() as attended:
        outputs = floats([module(**inputs) for module, inputs in calls])
    launches, gradients = len(LAUNCHES) - before, []
    terms = [(x * torch.randn_like(x)).sum() for x in outputs if x.requires_grad]
    weights = [x for x in model.parameters() if x.requires_grad]
    if terms:
        gradients = list(torch.autograd.grad(sum(terms), weights, materialize_grads=True))
    return Run(attended, launches, [x.detach().nan_to_num(0, 0, 0) for x in outputs], gradients)


def difference(got, want):
    """The largest gap: of any tensor that attention got, of the outputs, or of any gradient."""
    gaps = [gap([a], [b]) for a, b in zip(got.attended, want.attended, strict=True)]
    gaps.append(gap(got.outputs, want.outputs))
    # A gradient that should cancel out is all rounding, so it is held against a larger one.
    floor = [max(x.abs().max() for x in want.gradients if x.numel()) / 10] if want.gradients else []
    pairs = zip(got.gradients, want.gradients, strict=True)
    return torch.tensor(gaps + [gap([a, *floor], [b, *floor]) for a, b in pairs]).max().item()


def gap(got, want):
    """The largest difference between two lists of tensors, over the largest value."""
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in want]:
        return float("inf")
    pairs = [(a, b) for a, b in zip(got, want, strict=True) if b.numel()]
    if not pairs:
        return 0.0
    largest = torch.stack([b.abs().max() for _, b in pairs]).max().clamp(min=1e-30)
    return (torch.stack([(a - b).abs().max() for a, b in pairs]).max() / largest).item()


def runnable_calls(model):
    """The model on its main input, and those of its image towers that take ours."""
    calls = [(model, tiny_models.example_inputs(model))]
    for tower in tiny_models.image_towers(model):
        with contextlib.suppress(Exception), torch.no_grad():
            inputs = tiny_models.example_inputs(tower)
            tower(**inputs)
            calls.append((tower, inputs))
    return calls


def is_diffusers(name):
    return name[0].isupper() and name not in transformers.CONFIG_MAPPING


def prepare(name, **changes):
    """A tiny model, and the calls that run it."""
    torch.manual_seed(0)
    if not is_diffusers(name):
        model = tiny_models.build(name, **changes)
        return model, runnable_calls(model)
    from tests import tiny_diffusers

    model = tiny_diffusers.build(name, **changes)
    return model, [(model, tiny_diffusers.example_inputs(model))]


def check(name, **changes):
    """None if the model has no RoPE. A failure after `patch` is ours, and raises."""
    try:
        model, calls = prepare(name, **changes)
        has_rope = discovery.rotary_modules(model) or discovery.apply_functions(model)
        if not (has_rope or is_diffusers(name)):
            return None
        want = run_once(model, calls)
    except Exception as error:
        return Outcome(NOT_RUN, " ".join(repr(error).split())[:120])
    if not all(x.isfinite().all() for x in want.gradients):
        return Outcome(NOT_RUN, "its own gradients are not finite")
    try:
        report = rt.patch(model)
    except ValueError as error:
        reasons = re.findall(r"^  .*?: (.*)", str(error), re.MULTILINE)
        return Outcome(LEFT_ALONE, next(iter(reasons), "no apply function was found"))
    got = run_once(model, calls)
    rt.unpatch(model)

    rotations, norms = (
        Counter({outcome: n for (own, outcome), n in report.calls.items() if own == kind})
        for kind in (ROTATIONS, NORMS)
    )
    taken = rotations[EXACT] + rotations[TABLES]
    counts = rotations.total(), got.launches, norms.total(), norms[FUSED], len(calls) > 1
    if not (error := difference(got, want)) <= TOLERANCE:
        return Outcome(WRONG, f"differs by {error:.1e}", *counts)
    if bool(got.launches) != bool(report.kernel_calls):
        return Outcome(WRONG, "the report is not true", *counts)
    if not rotations:
        return Outcome(NOT_RUN, "the example inputs reach no rotation")
    if not taken:
        return Outcome(LEFT_ALONE, next(iter(rotations)), *counts)
    angles = ", ".join(text for outcome, text in ANGLES.items() if rotations[outcome])
    return Outcome(PATCHED if taken == rotations.total() else PARTLY, angles, *counts)


def types_with_rope():
    for model_type in sorted(transformers.CONFIG_MAPPING):
        cls = tiny_models.model_class(model_type)
        if cls is None or (module := sys.modules.get(cls.__module__)) is None:
            continue
        settings = ""
        with contextlib.suppress(Exception):  # a few configs have no defaults
            settings = str(transformers.CONFIG_MAPPING[model_type]().to_dict())
        if "'rope_parameters'" in settings or "Rotary" in inspect.getsource(module):
            yield model_type
    from tests import tiny_diffusers

    yield from tiny_diffusers.classes_with_rope()


def section(library, outcomes):
    def having(*statuses):
        return {name: x for name, x in outcomes.items() if x.status in statuses}

    def fused(x):
        return "" if not x.norms else "yes" if x.fused == x.norms else f"{x.fused} of {x.norms}"

    return [
        f"## {library}",
        "",
        "| Model | Rotations | Launches | Fused norm | Angles | Notes |",
        "|---|---|---|---|---|---|",
        *(
            f"| {name} | {x.calls} | {x.launches} | {fused(x)} | {x.detail} | "
            f"{PARTLY if x.status == PARTLY else 'with an image' * x.with_images} |"
            for name, x in having(PATCHED, PARTLY).items()
        ),
        "",
        *(["| Left alone | Why |", "|---|---|"] if having(LEFT_ALONE) else []),
        *(f"| {name} | {x.detail} |" for name, x in having(LEFT_ALONE).items()),
        *([""] if having(LEFT_ALONE) else []),
        f"Not run: {', '.join(having(NOT_RUN))}.",
        "",
    ]


def page(outcomes):
    libraries = {
        library: {name: x for name, x in outcomes.items() if is_diffusers(name) == wanted}
        for library, wanted in (("transformers", False), ("diffusers", True))
    }

    def count(has):
        return " | ".join(str(sum(map(has, found.values()))) for found in libraries.values())

    meanings = {
        PATCHED: "Each call of an apply function took the kernel.",
        PARTLY: "Some calls ran the model's own code.",
        LEFT_ALONE: "No rotation took the kernel.",
        NOT_RUN: "The sweep has no tiny config or no inputs for it. `patch` may still work.",
    }
    versions = ", ".join(f"{name} {sys.modules[name].__version__}" for name in libraries)
    lines = [
        "# Supported models",
        "",
        f"Written by `python -m tests.model_sweep`, with {versions} "
        f"and torch {torch.__version__.partition('+')[0]}, on "
        f"{'a GPU' if torch.cuda.is_available() else 'the Triton interpreter'}.",
        "It runs a tiny random model of each kind before and after [`patch`](transformers.md), and",
        "requires attention's inputs, the outputs and the gradients to agree to "
        f"{TOLERANCE:g} of their largest value in fp32.",
        "",
        "| Result | transformers | diffusers | Meaning |",
        "|---|---|---|---|",
        *(
            f"| {status.capitalize()} | {count(lambda x, own=status: x.status == own)} | {text} |"
            for status, text in meanings.items()
        ),
        f"| Fused norm | {count(lambda x: x.fused > 0)} | The kernel ran its QK-norm. |",
        "",
        "Rotations are the calls of an apply function in one forward pass. A layer without RoPE",
        "launches for its norm alone, and two calls that rotate q and k may be one launch.",
        "Multimodal models run on text, and on an image too where the notes say so.",
        "",
        *(line for library, found in libraries.items() for line in section(library, found)),
    ]
    return "\n".join(lines)


def main(chosen):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    outcomes = {}
    for model_type in chosen or types_with_rope():
        if (outcome := check(model_type)) is not None:
            outcomes[model_type] = outcome
            status, detail, calls, launches, norms, fused, _ = outcome
            counted = f"{launches} launches, {calls} rotations, {fused} of {norms} norms"
            print(f"{model_type}: {status}, {counted}; {detail}", flush=True)
        LAUNCHES.clear()
    counts = Counter(x.status for x in outcomes.values())
    print(", ".join(f"{counts[status]} {status}" for status in STATUSES))
    fused = sum(x.fused > 0 for name, x in outcomes.items() if not is_diffusers(name))
    if counts[WRONG] or (not chosen and (counts[PATCHED] < LEAST_PATCHED or fused < LEAST_FUSED)):
        return 1
    if not chosen:
        PAGE.write_text(page(outcomes))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
