"""Compile and launch. Every use of Triton's internals is in this file.

`kernel[grid](...)` inspects its arguments on every call, and specialises on any integer that
happens to be 1 or a multiple of 16. Here the placeholders say what to specialise on, and a launch
goes straight to the compiled kernel with a flat tuple of numbers.
"""

import contextlib
import copy
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource, make_backend
from triton.runtime import JITFunction, driver

from rope_triton._core.torch_private import current_cuda_device
from rope_triton._launch.binding import Binding
from rope_triton._launch.placeholders import (
    Launcher,
    Pointer,
    Scalar,
    leaves,
    map_leaves,
    variables,
)
from rope_triton.kernels.backward import rope_backward
from rope_triton.kernels.forward import rope_forward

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
    torch.float8_e4m3fnuz: "fp8e4b8",
    torch.float8_e5m2fnuz: "fp8e5b16",
}
_UNFUSED = {"enable_fp_fusion": False}  # the kernels spell out each fused multiply-add
compiled_kernels: dict[Any, Any] = {}
_lock, _parsing = threading.RLock(), threading.Lock()


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton compiles for, loads on and launches on the current device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def device_name(device: torch.device) -> str:
    if INTERPRETED:
        return "Triton's interpreter"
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
    if INTERPRETED:  # that of Triton 3.6 lists AMD's formats, but lacks them
        return "fnuz" not in str(dtype) or not triton.__version__.startswith("3.6")
    options = make_backend(driver.active.get_current_target()).parse_options(_UNFUSED)
    return _TYPE_NAMES[dtype] in options.supported_fp8_dtypes


def milliseconds(call: Callable[[], None]) -> float:
    """Median device time with a cold cache."""
    times = driver.active.get_benchmarker()(call, quantiles=(0.5, 0.2, 0.8), warmup=2, rep=20)
    return float(times[0])


def values_of(binding: Binding) -> tuple[Any, ...]:
    """What a `Launcher` takes. The interpreter needs tensors, where a GPU needs addresses."""

    def value(leaf: Pointer | Scalar) -> Any:
        if isinstance(leaf, Pointer):
            return leaf.tensor if INTERPRETED else leaf.tensor.data_ptr()
        return float(leaf.value) if leaf.kind == "fp32" else leaf.value

    return tuple(map(value, variables(binding.arguments)))


def make_launcher(binding: Binding, device: torch.device) -> Launcher:
    """Call this with the device current."""
    (per_token, per_block), programs = binding.block_rows, binding.batch.programs
    if INTERPRETED:
        interpret = _interpreter(binding)
        return lambda tokens, values: interpret(
            -(-tokens * per_token // per_block) * programs, values
        )

    index, current_stream = driver.active.get_current_device(), driver.active.get_current_stream
    may_switch = device.type == "cuda" and torch.cuda.device_count() > 1
    knobs, compilation = triton.knobs.runtime, triton.knobs.compilation
    debug, instrumentation = knobs.debug, compilation.instrumentation_mode
    compiled = _load(binding)
    run, before, after, takes_tuple = bare_launcher(
        compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    )

    def launch(tokens: int, values: tuple[Any, ...]) -> None:
        if may_switch and current_cuda_device() != index:
            with torch.cuda.device(index):
                return launch(tokens, values)
        grid = -(-tokens * per_token // per_block) * programs
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if (
            getattr(enter, "calls", enter)
            or getattr(leave, "calls", leave)
            or knobs.debug != debug
            or compilation.instrumentation_mode != instrumentation
        ):  # a profiler or a debugger
            _load(binding)[grid, 1, 1](*values, stream=current_stream(index))
        elif takes_tuple:
            run(*before, grid, 1, 1, current_stream(index), *after, values)
        else:
            run(*before, grid, 1, 1, current_stream(index), *after, *values)
        return None

    return launch


def bare_launcher(launcher: Any, constants: tuple[Any, ...]) -> tuple[Any, Any, Any, bool]:
    """The C function inside Triton's launcher, its constants before the grid and after the stream,
    and whether it takes the kernel's arguments as a tuple.

    The Python around it costs a tenth of a decode call, and what it adds differs in each release
    and backend. So watch two calls. Unless it adds the very same things to both, keep the launcher.
    """
    whole = launcher, (), constants, False
    needs_more = ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    if not hasattr(launcher, "launch") or any(getattr(launcher, name, 0) for name in needs_more):
        return whole
    calls: list[tuple[Any, ...]] = []
    watched, marker = copy.copy(launcher), object()
    watched.launch = lambda *args: calls.append(args)
    for programs in (2, 3):
        watched(programs, 1, 1, 0, *constants, marker)
    first, second = calls
    differ = [i for i, same in enumerate(map(operator.is_, first[:-1], second[:-1])) if not same]
    if (
        len(differ) != 1
        or first[differ[0] :][:4] != (2, 1, 1, 0)
        or first[-1] not in (marker, (marker,))
    ):
        return whole
    return launcher.launch, first[: differ[0]], first[differ[0] + 4 : -1], first[-1] is not marker


def _type_name(leaf: Any) -> str:
    if isinstance(leaf, Pointer):
        return "*" + _TYPE_NAMES[leaf.tensor.dtype]
    return leaf.kind if isinstance(leaf, Scalar) else "constexpr"


def _specialisation(binding: Binding) -> tuple[dict[Any, Any], dict[Any, int], list[str]]:
    """The constants and the divisors by their place, and the other arguments' types."""
    constants, divisors, types = {}, {}, []
    for path, leaf in leaves(binding.arguments):
        if isinstance(leaf, (Pointer, Scalar)):
            divisors[path] = leaf.alignment if isinstance(leaf, Pointer) else leaf.divisor
            types.append(_type_name(leaf))
        else:
            constants[path] = leaf
    return constants, divisors, types


def _tool_options() -> dict[str, Any]:
    """What `kernel[grid](...)` would add for `TRITON_DEBUG` and for Proton."""
    knobs = triton.knobs
    return {
        "debug": knobs.runtime.debug,
        "instrumentation_mode": knobs.compilation.instrumentation_mode,
    }


class _Source(ASTSource):  # type: ignore[misc]
    """One thread at a time reads the source: `ast.parse` can race before Python 3.12.2."""

    def make_ir(self, *args: Any) -> Any:
        with _parsing:
            return super().make_ir(*args)


def compiler() -> Callable[[Binding], Any]:
    """Compiles for the current device, from any thread, and leaves the binary in Triton's cache."""
    target = driver.active.get_current_target()

    def compile_kernel(binding: Binding) -> Any:
        kernel = rope_backward if binding.sums else rope_forward
        constants, divisors, _ = _specialisation(binding)
        signature = dict(
            zip(kernel.arg_names, map_leaves(_type_name, binding.arguments), strict=True)
        )
        attributes = {path: [["tt.divisibility", n]] for path, n in divisors.items() if n > 1}
        options = {
            "num_warps": max(1, binding.threads // target.warp_size),
            **_UNFUSED,
            **_tool_options(),
            **({"launch_pdl": True} if binding.dependent_launch else {}),
        }
        source = _Source(kernel, signature, constants, attributes)
        return triton.compile(source, target=target, options=options)

    return compile_kernel


def _load(binding: Binding) -> Any:
    constants, divisors, types = _specialisation(binding)
    variant = (*constants.items(), *divisors.items(), *types, *_tool_options().values())
    key = (driver.active, driver.active.get_current_device(), binding.threads, variant)
    with _lock:
        if key not in compiled_kernels:
            compiled = compiler()(binding)
            # The launcher is built from `src`. The binary's parameters are the leaves in order,
            # so a flat signature spares each launch the tuples and the constants.
            compiled.src = ASTSource(compiled.src.fn, {f"arg{i}": x for i, x in enumerate(types)})
            compiled._init_handles()
            compiled_kernels[key] = compiled
        return compiled_kernels[key]


def _interpreter(binding: Binding) -> Callable[[int, tuple[Any, ...]], None]:
    import numpy as np
    from triton.runtime.interpreter import TensorHandle

    kernel = rope_backward if binding.sums else rope_forward
    kinds = {
        "i32": (np.int32, tl.int32),
        "i64": (np.int64, tl.int64),
        "fp32": (np.float32, tl.float32),
    }

    def interpret(programs: int, values: tuple[Any, ...]) -> None:
        remaining = iter(values)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Pointer):
                # The interpreter copies each storage back, which autograd would see as a write.
                return next(remaining).data
            if isinstance(leaf, Scalar):  # typed here, or a small stride would become 32-bit
                array_type, dtype = kinds[leaf.kind]
                return tl.tensor(
                    TensorHandle(np.array([next(remaining)], array_type), dtype), dtype
                )
            return None if leaf is None else tl.constexpr(leaf)

        arguments = map_leaves(fill, binding.arguments)
        with _lock, np.errstate(all="ignore"):  # the interpreter keeps global state
            kernel[(programs,)](*arguments)

    return interpret
