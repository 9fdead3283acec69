"""Count the kernels of a call and the bytes that they move, on the CPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rope_triton._core import torch_private

SECTOR = 32  # bytes: the unit in which a GPU moves memory
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh")


class _TorchKernels(TorchDispatchMode):
    """Each op reads its inputs and writes its outputs once."""

    def __init__(self, moved: list[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.moved, self.is_paused = moved, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_kernel = func.namespace == "aten" and not func.__name__.startswith(_NO_KERNEL)
        if is_kernel and not (self.is_paused or func.is_view):
            only_writes = func.__name__.startswith(("copy_", "fill_", "zero", "new_zeros"))
            tensors = tree_leaves((args[only_writes:], kwargs, result))
            self.moved.append(sum(_size(x) for x in tensors if isinstance(x, torch.Tensor)))
        return result


def _size(x: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return x.element_size() * int(np.prod(list(sizes)))


@contextlib.contextmanager
def eager_kernels() -> Iterator[list[int]]:
    """The bytes of each kernel. Triton's are the sectors that they touch in the interpreter."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    moved: list[int] = []
    ops, sectors = _TorchKernels(moved), set[tuple[int, int]]()
    run = GridExecutor.__call__

    def launch(*args: Any, **kwargs: Any) -> None:
        sectors.clear()
        ops.is_paused = True
        run(*args, **kwargs)
        ops.is_paused = False
        moved.append(SECTOR * len(sectors))

    def noting(method: str, mask_at: int) -> Any:
        original = getattr(InterpreterBuilder, method)

        def access(self: Any, *args: Any, **kwargs: Any) -> Any:
            addresses, mask = np.broadcast_arrays(args[0].data, args[mask_at].data.astype(bool))
            sectors.update((mask_at, x) for x in np.unique(addresses[mask] // SECTOR).tolist())
            return original(self, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, method, access)

    with (
        mock.patch.object(GridExecutor, "__call__", launch),
        noting("create_masked_load", 1),
        noting("create_masked_store", 2),
        # Or the library would take the way that it has for tracers.
        mock.patch.object(torch_private, "_dispatch_modes", lambda: 0),
        ops,
    ):
        yield moved


@contextlib.contextmanager
def saved_storages() -> Iterator[dict[int, int]]:
    """The bytes of each storage that autograd saves."""
    sizes = {}

    def pack(x: torch.Tensor) -> torch.Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        yield sizes


class _GeneratedError(Exception):
    """Ends a compilation once its code is generated, since building that takes long."""


def compiled_kernels(call: Callable[[], Any]) -> list[int]:
    """The bytes of each kernel that Inductor makes of a call and its backward pass."""
    from torch._inductor import config

    moved: list[int] = []
    torch.compiler.reset()
    with config.patch(force_pointwise_cat=True):  # as on a GPU
        torch.compile(call, backend=_counting_backend(moved), fullgraph=True)()
    return moved


def _counting_backend(moved: list[int]) -> Callable[..., Any]:
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._inductor import compile_fx, config, ir
    from torch._inductor.graph import GraphLowering

    def count(graph: Any) -> None:
        graph.codegen()
        for node in graph.scheduler.nodes:
            kernel = getattr(node, "node", None)
            if isinstance(kernel, ir.FallbackKernel):  # whose outputs are nodes of their own
                tensors = [*kernel.inputs, *tree_leaves(kernel.outputs)]
                moved.append(sum(_buffer_size(x) for x in tensors if x is not None))
            elif not isinstance(kernel, ir.MultiOutput):
                moved.append(node.get_read_write_buffers_sizes())
        raise _GeneratedError

    def lower(graph: Any, inputs: Any, **options: Any) -> Any:
        with mock.patch.object(GraphLowering, "compile_to_module", count):
            try:
                compile_fx.compile_fx_inner(graph, inputs, **options)
            except Exception as error:
                if not isinstance(getattr(error, "inner_exception", error), _GeneratedError):
                    raise
        return make_boxed_func(graph)

    def backend(graph: Any, inputs: Any) -> Any:
        both_ways = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
        with config.patch(fx_graph_cache=False), torch._functorch.config.patch(both_ways):
            return compile_fx.compile_fx(graph, inputs, inner_compile=lower)

    return backend


def _buffer_size(x: Any) -> int:
    return int(x.get_numel()) * int(x.get_dtype().itemsize)
