"""What it takes for `torch.compile` to write where it should. Eager calls import none of it.

When a graph writes an input that is a view, the compiler may fix the view's offset for good, in its
disk cache too, or copy the storage around it. Nor does it notice inputs that overlap only in later
runs. So such a graph is compiled for inputs that stand alone, and each run checks that they do not
overlap. Nothing here outlasts the one graph.
"""

import functools
import itertools
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rope_triton._core import modes, overlap, torch_private, write_rules
from rope_triton._routing import byte_views


def note_writes(written: Sequence[Tensor]) -> bool:
    """Whether a compiler is tracing these tensors. If dynamo is, its graph gets the checks."""
    if modes.all_plain(written):
        return False
    if "torch._dynamo" in sys.modules and (graph := torch_private.graph_being_traced()):
        if not torch.compiler.is_exporting():
            if not isinstance(graph.compiler_fn, _Backend):
                graph.compiler_fn = _Backend(graph.compiler_fn)
            graph.compiler_fn.written += [x.untyped_storage() for x in written]
            graph.compiler_fn.with_autograd |= torch.is_grad_enabled()
        return True
    return torch.compiler.is_compiling() or torch_private.is_functional(written[0])


class _Backend:
    """The user's backend, for one graph."""

    def __init__(self, compile_graph: Callable[..., Any]) -> None:
        self._compile = compile_graph
        self.written: list[Any] = []  # storages of the traced tensors
        self.with_autograd = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compile, name)

    def __call__(self, module: torch.fx.GraphModule, examples: list[Any]) -> Any:
        byte_views.write_bytes_instead(module)
        places = module.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in places]
        tensors = [
            i
            for i, x in enumerate(examples)
            if type(x) in modes.PLAIN_TYPES and x.layout == torch.strided
        ]
        written = [
            i for i in tensors if any(traced[i].untyped_storage() is s for s in self.written)
        ]
        if not written:
            return self._compile(module, examples)
        # A module's weights would only make each run's check slow, unless they overlap already.
        watched = sorted(
            {i for i in tensors if i in written or "_parameters_" not in places[i].name}
            | {i for group in _sharing(examples, tensors) if {*group} & {*written} for i in group}
        )
        apart, compiled, with_autograd = set(written), None, self.with_autograd
        groups = _sharing(examples, watched)
        if not any(_is_entangled(examples, group) for group in groups if apart & {*group}):
            # Others' too: a graph with one merge would repeat it on all its inputs as it runs.
            parted = {i for group in groups if not _is_entangled(examples, group) for i in group}
            apart |= parted
            moved = {
                i
                for i in written
                if examples[i].storage_offset() and not modes.needs_grad([examples[i]])
            }
            alone = parted | {i for i in moved if not _is_addressed(module, traced[i])}
            given = [_alone(traced[i]) if i in alone else x for i, x in enumerate(examples)]
            with torch_private.keeping_no_ops():
                compiled = self._compile(module, given)

        new = _new_outputs(module, [traced[i] for i in written])

        def run(*inputs: Any) -> Any:
            _check_autograd([inputs[i] for i in written], with_autograd)
            groups = (group for group in _sharing(inputs, watched) if not apart.isdisjoint(group))
            if compiled is not None and not any(_is_entangled(inputs, group) for group in groups):
                return _unshared(compiled(*inputs), new, [inputs[i] for i in written])
            warnings.warn(
                "a compiled function rotates an input in place that overlaps another input, or "
                "shares its memory and needs a gradient, so it runs uncompiled. Pass their "
                "common base, and take the views inside.",
                stacklevel=2,
            )
            return module(*inputs)

        return run


def _new_outputs(module: torch.fx.GraphModule, written: list[Tensor]) -> list[int]:
    """The places of the results that share no memory with a written input."""
    storages = {x.untyped_storage() for x in written}
    values = (
        getattr(node, "meta", {}).get("example_value")
        for node in module.graph.output_node().args[0]  # type: ignore[union-attr]
    )
    return [
        i
        for i, x in enumerate(values)
        if isinstance(x, Tensor) and x.layout == torch.strided
        if x.untyped_storage() not in storages
    ]


def _unshared(results: Any, new: list[int], written: list[Tensor]) -> Any:
    """Inductor may return a written input itself in place of its copy."""
    storages, results = {x.untyped_storage() for x in written}, list(results)
    for i in new:
        if results[i].untyped_storage() in storages:
            results[i] = results[i].clone()
    return results


def _alone(traced: Tensor) -> Tensor:
    """An example like this one, at the start of a storage of its own."""
    with torch_private.backend_fake_mode():
        return torch.empty_strided(
            traced.shape,
            traced.stride(),
            dtype=traced.dtype,
            device=traced.device,
            requires_grad=traced.requires_grad,
        )


def _is_addressed(module: torch.fx.GraphModule, traced: Tensor) -> bool:
    """Whether another operation may count from the start of this input's storage."""
    for node in module.graph.nodes:
        name = str(node.target)
        is_foreign = bool(re.match(r"(?!aten\.|rope_triton\.)\w+\.\w", name))  # a custom op
        if is_foreign or "as_strided" in name or "storage_offset" in name:
            values = (arg.meta.get("example_value") for arg in node.all_input_nodes)
            if any(
                isinstance(x, Tensor) and x.untyped_storage() is traced.untyped_storage()
                for x in values
            ):
                return True
    return False


def _check_autograd(written: list[Tensor], with_autograd: bool) -> None:
    """The compiler guards what happens inside its graph, but an input has a history outside."""
    if write_rules.may_escape_versions():
        write_rules.check_versions(written, with_autograd)
    for x in written:
        if with_autograd and x.requires_grad:
            write_rules.check_mutable("an input of the compiled function", x)


def _sharing(inputs: Sequence[Any], watched: list[int]) -> list[list[int]]:
    """The inputs that share a storage, storage by storage."""
    storages = [inputs[i].untyped_storage() for i in watched]
    if len(set(storages)) == len(storages):
        return []
    groups = defaultdict(list)
    for i, storage in zip(watched, storages, strict=True):
        groups[storage].append(i)
    return [group for group in groups.values() if len(group) > 1]


def _is_entangled(inputs: Sequence[Any], group: list[int]) -> bool:
    """Views with gradients have one version counter, which the compiler's late write would trip."""
    tensors = [inputs[i] for i in group if inputs[i].numel()]
    return modes.needs_grad(tensors) or _overlap(tuple(map(overlap.geometry, tensors)))


@functools.lru_cache(maxsize=256)
def _overlap(geometries: tuple[tuple[Any, ...], ...]) -> bool:
    regions = itertools.starmap(overlap.Region.at, geometries)
    return not all(itertools.starmap(overlap.are_apart, itertools.combinations(regions, 2)))
