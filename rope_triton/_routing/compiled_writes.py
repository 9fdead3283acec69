"""What it takes for `torch.compile` to write where it should. Eager calls import none of it.

When a graph writes an input that shares a storage with another, the compiler merges the two and
fixes their offsets for good, in its disk cache too. Nor does it notice inputs that start to share
one later. So such a graph is compiled with its inputs apart, and each run checks that they are.
"""

import functools
import itertools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rope_triton._core import modes, overlap, torch_private, write_rules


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
        traced = [
            node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
        ]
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
        # Weights would only make each run's check slow.
        watched = [i for i in tensors if i in written or type(examples[i]) is Tensor]
        with_autograd = self.with_autograd
        groups = _sharing(examples, written, watched)
        compiled = (
            None
            if _are_entangled(examples, groups)
            else self._compile_apart(module, examples, groups)
        )

        def run(*inputs: Any) -> Any:
            if with_autograd:
                _check_autograd([inputs[i] for i in written])
            if compiled is not None and not _are_entangled(
                inputs, _sharing(inputs, written, watched)
            ):
                return compiled(*inputs)
            warnings.warn(
                "a compiled function rotates an input in place that overlaps another input, or "
                "shares its memory and needs a gradient, so it runs uncompiled. Pass their "
                "common base, and take the views inside.",
                stacklevel=2,
            )
            return module(*inputs)

        return run

    def _compile_apart(self, module: Any, examples: list[Any], groups: list[list[int]]) -> Any:
        """None if some other operation's inputs would be merged, which would take ours along."""
        if not groups:
            return self._compile(module, examples)
        merging, ours = torch_private.input_merging(), set(itertools.chain(*groups))
        find_overlapping, others = merging.compute_overlapping_inputs, []

        def find_none(config: Any, inputs: Any, indices: list[int]) -> set[int]:
            if ours.isdisjoint(indices) and len(find_overlapping(config, inputs, indices)) > 1:
                others.append(indices)
                raise NotImplementedError
            return set()

        try:
            with mock.patch.object(merging, "compute_overlapping_inputs", find_none):
                return self._compile(module, examples)
        except Exception:  # the backend may have wrapped ours in one of its own
            if not others:
                raise
            return None


def _check_autograd(written: list[Tensor]) -> None:
    """The compiler guards what happens inside its graph, but an input has a history outside."""
    if write_rules.may_escape_versions():
        write_rules.check_versions(written)
    for x in written:
        if x.requires_grad:
            write_rules.check_mutable("an input of the compiled function", x)


def _sharing(inputs: Sequence[Any], written: list[int], watched: list[int]) -> list[list[int]]:
    """The inputs that share a storage with a written one, storage by storage."""
    storages = [inputs[i].untyped_storage() for i in watched]
    if len(set(storages)) == len(storages):
        return []
    groups = defaultdict(list)
    for i, storage in zip(watched, storages, strict=True):
        groups[storage].append(i)
    return [
        group for group in groups.values() if len(group) > 1 and not set(group).isdisjoint(written)
    ]


def _are_entangled(inputs: Sequence[Any], groups: list[list[int]]) -> bool:
    """Views with gradients share a version counter, which the compiler's late write would trip."""
    for group in groups:
        tensors = [inputs[i] for i in group]
        if modes.needs_grad(tensors) or _overlap(
            tuple(overlap.geometry(x) for x in tensors if x.numel())
        ):
            return True
    return False


@functools.lru_cache(maxsize=256)
def _overlap(geometries: tuple[tuple[Any, ...], ...]) -> bool:
    regions = itertools.starmap(overlap.Region.at, geometries)
    return not all(itertools.starmap(overlap.are_apart, itertools.combinations(regions, 2)))


@functools.cache
def fix_symbolic_offsets() -> None:
    """Inductor reads a view's symbolic storage offset from a fresh tensor, and gets 0.

    This changes its table of lowerings, for the whole process.
    """
    lowerings, current = torch_private.inductor_lowerings()

    def traced_offset(_view: Any) -> Any:
        offset = current.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_offset
