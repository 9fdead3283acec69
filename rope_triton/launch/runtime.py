"""Compile and launch. Every use of Triton's internals is in this file.

`kernel[grid](...)` inspects its arguments on every call, and specialises on any integer that
happens to be 1 or a multiple of 16. Here the placeholders say what to specialise on, and a launch
goes straight to the compiled kernel with a flat list of numbers.
"""

import contextlib
import copy
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend
from triton.runtime import JITFunction, driver

from rope_triton.call import Operands, Tensors
from rope_triton.kernels.backward import rope_backward
from rope_triton.kernels.forward import rope_forward
from rope_triton.launch.binding import Binding
from rope_triton.launch.placeholders import Launcher, Pointer, Scalar

INTERPRETED = not isinstance(rope_forward, JITFunction)

_TYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
}
_UNFUSED = {"enable_fp_fusion": False}  # the kernels spell out each fused multiply-add
_compiled: dict[Any, Any] = {}
_lock = threading.RLock()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton compiles for, loads on and launches on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def device_name(device: torch.device) -> str:
    target = driver.active.get_current_target()
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    return f"{model} ({target.backend} {target.arch})"


def code_version() -> str:
    """Changes whenever the forward kernel's machine code may."""
    return f"{triton.__version__} {rope_forward.cache_key}"


def has_dependent_launch() -> bool:
    if INTERPRETED:
        return False
    target = driver.active.get_current_target()
    return bool(target.backend == "cuda" and target.arch >= 90)


def supports_fp8(dtype: torch.dtype) -> bool:
    if INTERPRETED:
        return True
    options = make_backend(driver.active.get_current_target()).parse_options(_UNFUSED)
    return _TYPE_NAMES[dtype] in options.supported_fp8_dtypes


def milliseconds(call: Callable[[], None]) -> float:
    """Median device time with a cold cache."""
    times = driver.active.get_benchmarker()(call, quantiles=(0.5, 0.2, 0.8), warmup=2, rep=20)
    return float(times[0])


def make_launcher(binding: Binding, ops: Operands) -> Launcher:
    """Call this with the tensors' device current."""
    kernel = rope_backward if binding.backward else rope_forward
    if INTERPRETED:
        return _interpreted_launcher(kernel, binding)

    active, device = driver.active, ops.q.device
    index = active.get_current_device()
    compiled = _compile(kernel, binding, index)
    run, constants, takes_tuple = bare_launcher(
        compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    )
    current_stream, programs, hooks = (
        active.get_current_stream,
        binding.programs,
        triton.knobs.runtime,
    )
    may_switch = device.type == "cuda" and torch.cuda.device_count() > 1

    # A launch picks its arguments from: the addresses, then the fixed scalars, then the offset.
    present = [i for i, tensor in enumerate(ops) if tensor is not None]
    fixed: list[float] = []
    order = []
    for _, leaf in _leaves(binding.arguments):
        if isinstance(leaf, Pointer):
            order.append(present.index(leaf.operand))
        elif isinstance(leaf, Scalar) and leaf.value is None:
            order.append(-1)
        elif isinstance(leaf, Scalar) and leaf.value is not None:
            order.append(len(present) + len(fixed))
            fixed.append(float(leaf.value) if leaf.kind == "fp32" else leaf.value)
    pick = operator.itemgetter(*order)

    def launch(tensors: Tensors, values: list[Any], offset: int) -> None:
        if may_switch and torch._C._cuda_getDevice() != index:
            with torch.cuda.device(index):
                return launch(tensors, values, offset)
        values += fixed
        values.append(offset)
        stream = current_stream(index)
        if getattr(hook := hooks.launch_enter_hook, "calls", hook):  # a profiler
            compiled[programs, 1, 1](*pick(values), stream=stream)
        elif takes_tuple:
            run(programs, 1, 1, stream, *constants, pick(values))
        else:
            run(programs, 1, 1, stream, *constants, *pick(values))
        return None

    return launch


def bare_launcher(launcher: Any, constants: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], bool]:
    """The C function inside Triton's launcher, its constants, and if it takes arguments as a tuple.

    The Python around it costs a tenth of a decode call, and what it adds differs in each release.
    So watch two calls. Unless it adds the very same things to both, keep the launcher as it is.
    """
    if not hasattr(launcher, "launch"):
        return launcher, constants, False
    calls: list[tuple[Any, ...]] = []
    watched, marker = copy.copy(launcher), object()
    watched.launch = lambda *args: calls.append(args)
    for programs in (2, 3):
        watched(programs, 1, 1, 0, *constants, marker)
    first, second = calls
    if (
        (first[:4], second[:4]) == ((2, 1, 1, 0), (3, 1, 1, 0))
        and all(map(operator.is_, first[4:-1], second[4:-1]))
        and first[-1] in (marker, (marker,))
    ):
        return launcher.launch, first[4:-1], first[-1] is not marker
    return launcher, constants, False


def _leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    for i, branch in enumerate(tree):
        if isinstance(branch, tuple):
            yield from _leaves(branch, (*path, i))
        else:
            yield (*path, i), branch


def _map(change: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return change(tree)
    branches = [_map(change, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


def _type_name(leaf: Any) -> str:
    if isinstance(leaf, Pointer):
        return "*" + _TYPE_NAMES[leaf.dtype]
    return leaf.kind if isinstance(leaf, Scalar) else "constexpr"


def _compile(kernel: Any, binding: Binding, device_index: int) -> Any:
    constants, divisors, flat_types = {}, {}, []
    for path, leaf in _leaves(binding.arguments):
        if isinstance(leaf, (Pointer, Scalar)):
            divisors[path] = leaf.alignment if isinstance(leaf, Pointer) else leaf.divisor
            flat_types.append(_type_name(leaf))
        else:
            constants[path] = leaf
    variant = (*constants.items(), *divisors.items(), *flat_types, binding.threads)
    key = (driver.active, device_index, binding.backward, variant)
    with _lock:
        if key not in _compiled:
            signature = dict(
                zip(kernel.arg_names, _map(_type_name, binding.arguments), strict=True)
            )
            attributes = {path: [["tt.divisibility", n]] for path, n in divisors.items() if n > 1}
            target = driver.active.get_current_target()
            options = {
                "num_warps": max(1, binding.threads // target.warp_size),
                **_UNFUSED,
                **({"launch_pdl": True} if binding.dependent_launch else {}),
            }
            source = ASTSource(kernel, signature, constants, attributes)
            compiled = triton.compile(source, target=target, options=options)
            # The launcher is built from `src`. The binary's parameters are the leaves in order,
            # so a flat signature spares each launch the tuples and the constants.
            compiled.src = ASTSource(kernel, {f"arg{i}": kind for i, kind in enumerate(flat_types)})
            compiled._init_handles()
            _compiled[key] = compiled
        return _compiled[key]


def _interpreted_launcher(kernel: Any, binding: Binding) -> Launcher:
    import numpy as np
    from triton.runtime.interpreter import TensorHandle

    kinds = {
        "i32": (np.int32, tl.int32),
        "i64": (np.int64, tl.int64),
        "fp32": (np.float32, tl.float32),
    }

    def launch(tensors: Tensors, _addresses: list[Any], offset: int) -> None:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Pointer):
                # The interpreter copies each storage back, which autograd would see as a write.
                return tensors[leaf.operand].data
            if isinstance(leaf, Scalar):  # typed here, or a small stride would become 32-bit
                array_type, dtype = kinds[leaf.kind]
                value = np.array([offset if leaf.value is None else leaf.value], array_type)
                return tl.tensor(TensorHandle(value, dtype), dtype)
            return None if leaf is None else tl.constexpr(leaf)

        arguments = _map(fill, binding.arguments)
        with _lock, np.errstate(all="ignore"):  # the interpreter keeps global state
            kernel[(binding.programs,)](*arguments)

    return launch
