"""What the probes have in common."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

# Where a table keeps the entry of pair i of n: at i and n + i; at 2i and 2i + 1; at i alone;
# or at i in one complex table. Only a function, never a rotary module, has the last two: it reads
# cos at 2i and sin at 2i + 1, or it reads an entry for each channel.
Form = Literal["halves", "neighbours", "single", "complex", "staggered", "channels"]


class UnprovenError(Exception):
    """A probe could not show equality. The message completes "left alone, because ..."."""


@contextlib.contextmanager
def sandbox() -> Iterator[None]:
    """Run a model's code on the CPU, with seeded random numbers and none of the caller's modes."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` would seed the GPUs too
        yield


def uniform(*shape: int) -> Tensor:
    """fp32 from 0.1 to 1, whatever the default dtype."""
    return torch.empty(shape, dtype=torch.float32).uniform_(0.1, 1)


def double_of(module: nn.Module, replace: Callable[[str, Any], Any]) -> nn.Module:
    """A copy to experiment on, with `replace(name, value)` for each attribute."""
    double = copy.copy(module)
    state = vars(double)
    for name, value in state.items():
        if isinstance(value, dict):  # buffers, parameters and the module's own caches
            state[name] = {key: replace(str(key), item) for key, item in value.items()}
        else:
            state[name] = replace(name, value)
    return double


def agree(got: Sequence[Tensor], want: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether two lists of results have the same values, and give the inputs the same gradients."""
    if not all(map(_close, got, want)) or not all(x.requires_grad for x in got):
        return False
    weights = [uniform(*x.shape) for x in want]
    gradients = (
        torch.autograd.grad(outputs, inputs, weights, retain_graph=True, materialize_grads=True)
        for outputs in (got, want)
    )
    return all(map(_close, *gradients))


def _close(a: Tensor, b: Tensor) -> bool:
    same_kind = a.dtype == b.dtype and a.shape == b.shape
    return same_kind and bool((a - b).abs().max() <= 4e-6 * b.abs().max())


def widen(cos: Tensor, sin: Tensor, form: Form) -> tuple[Tensor, Tensor]:
    """Tables with one entry a pair, as a model holds them in halves or in neighbours."""
    if form == "halves":
        return torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
    return cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1)


def narrow(tables: Sequence[Tensor], form: Form) -> tuple[Tensor, Tensor]:
    """The entries that count in tables of this form, as views."""
    if form == "complex":
        return tables[0].real, tables[0].imag
    cos, sin = tables
    if form in ("single", "channels"):
        return cos, sin
    if form == "halves":
        return cos[..., : cos.shape[-1] // 2], sin[..., : cos.shape[-1] // 2]
    return cos[..., ::2], sin[..., int(form == "staggered") :: 2]
