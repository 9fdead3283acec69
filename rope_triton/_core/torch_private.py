"""Every private name of torch that the library uses. None of them can break the import.

Where a name that only buys speed is missing, a public way runs. Where a safety probe is missing,
the calls that need it refuse.
"""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from rope_triton._core.validators import is_strided


def _find(path: str) -> Any:
    """From "module:attribute.attribute"; None if it is gone."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


def _refuse(path: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"this call cannot be proven safe, since torch {torch.__version__} has no "
        f"{path.replace(':', '.')}. Nothing was written. Use apply_rope (or inplace=False)."
    )


def _probe(path: str) -> Any:
    return _find(path) or functools.partial(_refuse, path)


def _require(path: str) -> Any:
    """For the compiler's modules, which take a second to import."""
    found = _find(path)
    return _refuse(path) if found is None else found


# Names that buy speed.

_TensorGuards = _find("torch:_C._dynamo.guards.TensorGuards")
_ALLOCATORS = {x: _find(f"torch:_C._dynamo.guards._empty_strided_{x}") for x in ("cpu", "cuda")}
_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack")
_functorch_is_active = _find("torch:_C._are_functorch_transforms_active")
_has_key = _find("torch:_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find("torch:_C.DispatchKey.PreDispatch")
_SEES_TRANSFORMS = _functorch_is_active is not None and hasattr(forward_ad, "_current_level")
_SEES_ALL = _SEES_TRANSFORMS and all(
    x is not None for x in (_dispatch_modes, _has_key, _PRE_DISPATCH)
)
current_cuda_device = _find("torch:_C._cuda_getDevice") or torch.cuda.current_device


def is_watched() -> bool:
    """Whether a launch on raw pointers might go behind the back of a transform or a tracer."""
    return (
        not _SEES_ALL
        or torch.compiler.is_compiling()
        or _dispatch_modes() > 0
        or transforms_active(())
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or _has_key(_PRE_DISPATCH)
    )


def _is_watched_past_guards() -> bool:
    return is_dynamo_compiling() or _dispatch_modes() > 0 or forward_ad._current_level >= 0


# The part of `is_watched` that `tensor_guard` can miss, selective checkpointing included.
is_watched_past_guards = _is_watched_past_guards if _SEES_ALL and _TensorGuards else is_watched


def transforms_active(tensors: Sequence[Any]) -> bool:
    """`torch.func` or forward-mode AD, under which a custom op would give a zero tangent."""
    if _SEES_TRANSFORMS:
        return _functorch_is_active() or forward_ad._current_level >= 0  # type: ignore[no-any-return]
    return any(
        torch.func.debug_unwrap(x) is not x or forward_ad.unpack_dual(x).tangent is not None
        for x in tensors
        if x is not None
    )


def tensor_guard(
    tensors: Sequence[Tensor], shapes: list[list[int | None]], strides: list[list[int | None]]
) -> Callable[..., bool]:
    """Compares all but the tensors' values and the None sizes, in one call to C++.

    That covers the dispatch keys of the tensors and of the thread. No tensor may come twice.
    """
    if _TensorGuards:
        return _TensorGuards(  # type: ignore[no-any-return]
            *tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides
        ).check
    sizes = [shape + steps for shape, steps in zip(shapes, strides, strict=True)]
    traits = list(map(_traits, tensors))

    def matches(*given: Any) -> bool:
        return list(map(_traits, given)) == traits and all(
            size is None or size == own
            for x, known in zip(given, sizes, strict=True)
            for size, own in zip(known, (*x.shape, *x.stride()), strict=True)
        )

    return matches


def _traits(x: Any) -> Any:
    if not is_strided(x):
        return None
    return type(x), x.dtype, x.device, x.ndim, x.requires_grad, x.is_neg(), has_memory(x)


def has_memory(x: Tensor) -> bool:
    """Not so the gradients of `is_grads_batched=True`, whose vmap is older than `torch.func`."""
    try:
        x.untyped_storage()
    except RuntimeError:
        return False
    return True


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """Takes a shape, strides and a dtype. The direct ones skip the dispatcher."""

    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    direct, index = _ALLOCATORS.get(device.type) or anywhere, device.index
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return direct
    return lambda *args: (direct if current_cuda_device() == index else anywhere)(*args)


def bare_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` adds only `torch.func`'s needs, at a twentieth of a training call."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)  # type: ignore[no-any-return]


def environment_reader(name: str) -> Callable[[], Any]:
    """`os.environ.get` would cost a tenth of a decode call; the dict behind it costs nothing."""
    if not hasattr(os.environ, "_data"):
        return functools.partial(os.environ.get, name)
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))


def constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


_GLOBAL_HOOKS = tuple(
    _find(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
_SEES_GLOBAL_HOOKS = None not in _GLOBAL_HOOKS


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module might run more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or not _SEES_GLOBAL_HOOKS
        or any(_GLOBAL_HOOKS)
    )


def is_first_forward_hook(module: torch.nn.Module, hook: Any) -> bool:
    """Whether the hook gets what `forward` returned, which no other can have changed."""
    first = next(iter(module._forward_hooks.values()), None)
    return first is hook and _SEES_GLOBAL_HOOKS and not _GLOBAL_HOOKS[0]


@constant_result
def inductor_fuses_cat(device: torch.device) -> bool:
    """Into the kernels around it. Without that, a model's own rotation takes several passes."""
    return device.type != "cpu" or bool(_find("torch._inductor.config:force_pointwise_cat"))


# Safety probes of calls that write. Every one asks the first two, so no Python wraps those.

saved_tensor_hooks = functools.partial(
    _probe("torch:_C._autograd._top_saved_tensors_default_hooks"), True
)
backward_pass_id = _probe("torch:_C._current_graph_task_id")  # -1 outside one
_creation_meta = _probe("torch:_C._autograd._get_creation_meta")


def base_of(x: Tensor) -> Tensor:
    base = x._base
    return x if base is None else base


def is_restricted_view(x: Tensor) -> bool:
    """A view that autograd forbids changing: one of several, or made with autograd off."""
    return int(_creation_meta(x)) != 0


def producer_saved_through_hooks(x: Tensor) -> bool:
    saved = getattr(x.grad_fn, "_raw_saved_result", None)
    return getattr(saved, "unpack_hook", None) is not None


# What compiled calls that write need.


def is_functional(x: Tensor) -> bool:
    return isinstance(x, _require("torch._subclasses.functional_tensor:FunctionalTensor"))


def traced_base(x: Tensor) -> Tensor:
    """The tensor that the compiler takes x to be a view of, also in inference mode."""
    if not is_functional(x):
        return x
    base = _require("torch._higher_order_ops.auto_functionalize:get_base")(x)
    return x if base is None else base


def graph_being_traced() -> Any:
    """Dynamo's graph, while its tracing has yet to end; else None."""
    translator = _require("torch._dynamo.symbolic_convert:InstructionTranslator")
    try:
        graph = translator.current_tx().output
    except AttributeError:  # this thread has traced nothing
        return None
    if not hasattr(graph, "compiler_fn"):
        _refuse("torch._dynamo.output_graph:OutputGraph.compiler_fn")
    return graph


def backend_fake_mode() -> Any:
    """In which a backend may be given examples that are fake already."""
    return _require("torch._guards:TracingContext.get")().fake_mode


def keeping_no_ops() -> Any:
    """Inductor would return a written input itself for `x * 1`, and may then write to a copy."""
    return _require("torch._inductor.config:patch")(joint_graph_constant_folding=False)
