"""What other libraries put into a model: their kernels, which no probe may run, and wrappers."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from rope_triton.patching.probing import UnprovenError

LIGER = "liger_kernel"
# Their norms and rotations are plain PyTorch on a CPU.
_PLAIN = {"torch", "transformers", "diffusers", "numpy", "einops", *sys.stdlib_module_names}
_KERNEL_LIBRARIES = (LIGER, "triton")
_CUSTOM_OPS = ("OpOverload", "OpOverloadPacket", "CustomOpDef")


def is_ligers(function: Any) -> bool:
    """Liger replaces a model's function or norm with its equal, so ours may replace Liger's."""
    return (getattr(function, "__module__", None) or "").startswith(LIGER)


def keeps_its_forward(module: nn.Module) -> bool:
    """Whether a call computes what the class's `forward` does, with the weights in place."""
    state = module.__dict__
    if "forward" not in state:
        return True
    forward = state["forward"]
    if "_hf_hook" in state:  # accelerate's, which without offloading only moves the inputs
        hook, forward = state["_hf_hook"], state["_old_forward"]
        if type(hook).__name__ != "AlignDevicesHook":
            return False
        if hook.offload and (module._parameters or hook.offload_buffers):
            return False
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    # Liger and the kernel hub each put an equal of the class's method in its place.
    function = forward.__func__
    return function is type(module).forward or is_ligers(function) or "_kernel_repo" in state


def runs_a_kernel(module: nn.Module) -> bool:
    """Whether a module that keeps its forward has another library compute it."""
    state = module.__dict__
    forward: Any = state["_old_forward"] if "_hf_hook" in state else module.forward
    return "_kernel_repo" in state or is_ligers(forward.__func__)


def require_plain(code: Any) -> None:
    """Raises `UnprovenError` if a function, or a class's methods, can reach a custom kernel."""
    waiting, seen = [code], set()
    while waiting:
        value = waiting.pop()
        value = getattr(value, "__func__", value)
        if id(value) in seen or not callable(value):
            continue
        seen.add(id(value))
        package = _package_of(value)
        if type(value).__name__ in _CUSTOM_OPS:
            raise _reaches("torch.ops")
        if isinstance(value, functools.partial):
            waiting.append(value.func)
        if package in _PLAIN:
            waiting.append(getattr(value, "__wrapped__", None))  # as by a decorator of torch's
            continue
        if package in _KERNEL_LIBRARIES or isinstance(value, torch.autograd.function.FunctionMeta):
            raise _reaches(package)
        if isinstance(value, FunctionType):
            waiting += _named_by(value)
        elif isinstance(value, type):
            waiting += [*value.__bases__, *vars(value).values()]
        elif inspect.isbuiltin(value):
            raise _reaches(package)
        else:
            waiting.append(type(value))


def _package_of(value: Any) -> str:
    # `functools.wraps` copies `__module__`, but a function's globals tell where it was written.
    scope = value.__globals__ if isinstance(value, FunctionType) else {}
    name = scope.get("__name__") or getattr(value, "__module__", None) or "builtins"
    return str(name).partition(".")[0]


def _reaches(library: str) -> UnprovenError:
    return UnprovenError(f"it may launch a kernel of {library}, which no probe may run")


def _named_by(function: FunctionType) -> list[Any]:
    codes = list(nested_code(function.__code__))
    names = {name for code in codes for name in code.co_names}
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _PLAIN:
            raise _reaches(step.argval)
    found = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    for value in found:  # which grows, by the attributes of modules
        if isinstance(value, ModuleType):
            inside = (vars(value).get(name) for name in names)
            found += [x for x in inside if not any(x is known for known in found)]
    if any(value is torch.ops for value in found):
        raise _reaches("torch.ops")
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
