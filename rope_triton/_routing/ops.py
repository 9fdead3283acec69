"""`torch.library` ops: how compilers, tracers and tensor subclasses see the kernels.

Eager calls on plain tensors never come here, because the dispatcher costs more than they do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rope_triton._autograd.backward import Tape, differentiate
from rope_triton._core import checks, library, modes, results, torch_private, write_rules
from rope_triton._core.call import OPERANDS, OPTIONS, Call, Tensors
from rope_triton._core.library import CALL_SCHEMA, Encoding
from rope_triton._core.windows import Window
from rope_triton._launch import plans
from rope_triton._routing import byte_views, compiled_writes

_BYTE_FORMATS = OPTIONS.index("byte_formats")
_Q_OUT, _K_OUT = OPERANDS.index("q_out"), OPERANDS.index("k_out")


def rotate(tensors: Tensors, encoding: Encoding, offset: int) -> Tensors:
    """Into new tensors."""
    found = _rotate([tensors[i] for i in encoding.read], encoding.text, offset)
    return tuple(found) if len(found) > 1 else (found[0], None)


def write(tensors: Tensors, options: tuple[Any, ...], encoding: Encoding, offset: int) -> Tensors:
    """Into the caller's tensors."""
    written, inputs = ([tensors[i] for i in places] for places in encoding[1:])
    _write(written, inputs, encoding.text, offset)
    if _Q_OUT in encoding.written or _K_OUT in encoding.written:
        return results.with_results(*results.unpacked(Call.unpack(tensors, options, offset)))[1]
    if torch.compiler.is_compiling() and modes.needs_grad(tensors):
        # Dynamo would go on taking a frozen q or k for frozen, though it now has a gradient.
        return tuple(None if x is None else x.view_as(x) for x in tensors[:2])
    return tensors[:2]


def _rotate_anew(call: Call) -> Tensors:
    tensors, options, offset = call.pack()
    return rotate(tensors, library.encode(tensors, options), offset)


def _rotate_a_copy(call: Call) -> Tensors:
    """Inductor would drop a `clone`, and save the very input that its graph then overwrites."""
    copy = Call(q=call.q, k=call.k, layout=call.layout, rotary_start=(0, 0))
    q, k = _rotate_anew(copy)
    return _rotate_anew(call.replace(q=q, k=k))


def _may_be_input(written: list[Tensor]) -> bool:
    """Of a traced graph. The compiler clones those that need gradients before it traces."""
    makers = (torch_private.base_of(x).grad_fn for x in written)
    return any(node is None or node.name().startswith("Clone") for node in makers)


def _launch(inputs: list[Tensor], text: str, offset: int) -> list[Tensor]:
    found = plans.run(*library.decode(inputs, text, offset))
    return [found[0]] if found[1] is None else list(found)


def _new_outputs(inputs: list[Tensor], text: str, offset: int) -> list[Tensor]:
    call = Call.unpack(*library.decode(inputs, text, offset))
    checks.check_packed(call)
    return [x for x in results.with_results(*results.unpacked(call))[1] if x is not None]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    tensors, options, offset = library.decode(*inputs)
    Tape.of(Call.unpack(tensors, options, offset)).save(ctx, tensors, offset)
    ctx.fields = library.read(inputs[1])[0]


def _differentiate(ctx: Any, grads: Sequence[Tensor | None]) -> Tensors:
    found = dict(zip(ctx.rotation[0].wanted, differentiate(ctx, tuple(grads)), strict=True))
    return [found.get(field) for field in ctx.fields], None, None


_rotate = library.define("rotate", f"({CALL_SCHEMA}) -> Tensor[]", _launch, _new_outputs)
torch.library.register_autograd("rope_triton::rotate", _differentiate, setup_context=_remember)


def _write_through_bases(
    written: list[Tensor], inputs: list[Tensor], text: str, offset: int
) -> None:
    """The compiler misplaces or copies views that an op writes, so pass their bases.

    This runs whenever a graph is traced or run, so it also serves an exported program.
    """
    call = Call.unpack(*library.decode([*written, *inputs], text, offset))
    is_traced = compiled_writes.note_writes(written)
    write_rules.check_write(call, is_traced)
    if modes.needs_grad([*written, *inputs]):
        saves_input = is_traced and write_rules.needs_activations(call) and _may_be_input(written)
        write_rules.overwrite(call, _rotate_a_copy if saves_input else _rotate_anew)
        return
    bases: list[Tensor] = []
    windows: list[int] = []
    for x in written:
        base = torch_private.traced_base(x) if is_traced else x
        index = next((i for i, known in enumerate(bases) if known is base), len(bases))
        bases[index : index + 1] = [base]
        windows += (
            [index, -1] if base is x else [index, x.ndim, _start(x, base), *x.shape, *x.stride()]
        )
    _write_windows(bases, inputs, text, offset, windows)


def _start(view: Tensor, base: Tensor) -> Any:
    """Elements from the base's start.

    A graph may read a symbolic offset from the real view as it runs, and yet take the base's for
    the constant that it traced. Moved on by the same symbol, both are read in the same way.
    """
    start, step = Window.of(view, base).start, view.storage_offset()
    if type(start) is int:
        return start
    own, bases = (
        x.as_strided((0, step + 1), (1, 1)).select(1, step).storage_offset() for x in (view, base)
    )
    return own - bases


def _launch_on_windows(
    bases: list[Tensor], inputs: list[Tensor], text: str, offset: int, windows: list[int]
) -> None:
    written, at = [], 0
    while at < len(windows):
        base, rank = bases[windows[at]], windows[at + 1]
        at += 2
        if rank >= 0:
            start, shape, strides = (
                windows[at],
                windows[at + 1 : at + 1 + rank],
                windows[at + 1 + rank : at + 1 + 2 * rank],
            )
            base = base.as_strided(shape, strides, base.storage_offset() + start)
            at += 1 + 2 * rank
        written.append(base)
    if formats := library.read(text)[2][_BYTE_FORMATS]:
        written = byte_views.as_fp8(written, formats)
    plans.run(*library.decode(written + inputs, text, offset))


_write_windows = library.define(
    "write_windows_",
    f"(Tensor(a!)[] bases, {CALL_SCHEMA}, SymInt[] windows) -> ()",
    _launch_on_windows,
    lambda *_: None,
)
torch.library.define(
    "rope_triton::write_",
    f"(Tensor(a!)[] written, {CALL_SCHEMA}) -> ()",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl("rope_triton::write_", "CompositeImplicitAutograd", _write_through_bases)
_write = torch.ops.rope_triton.write_.default
