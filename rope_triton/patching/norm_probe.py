"""Run a copy of a norm module to find the `QKNorm` that equals it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rope_triton import reference
from rope_triton._core.validators import MAX_HEAD_DIM, MAX_NORMED_TOKEN
from rope_triton.arguments import QKNorm
from rope_triton.patching import foreign
from rope_triton.patching.launching import split_channels
from rope_triton.patching.probing import UnprovenError, agree, double_of, sandbox, uniform

ATTRIBUTE = "_rope_triton_norm"
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


class NormProof(NamedTuple):
    """An attribute of the module. Its weights are read at each call."""

    forward: Callable[..., Any]  # of its class
    eps: str | float  # the attribute that holds it, unless the code has its own number
    weight_offset: float
    center: bool
    width: int | None  # None where it takes any
    promotes: bool  # whether fp32 weights give an fp32 result
    holds: tuple[bool, bool]  # a weight; a bias

    def __str__(self) -> str:
        return "LayerNorm" if self.center else "RMS norm"


def held(module: nn.Module, name: str) -> Any:
    """What `forward` finds under the name. FSDP1 and DataParallel set plain attributes."""
    for place in (module.__dict__, module._parameters, module._buffers):
        if name in place:
            return place[name]
    return None


def probe_norms(modules: Iterable[nn.Module]) -> Iterator[NormProof | str]:
    """A proof for each, or why there is none. Modules that are alike need only one probe."""
    known: dict[Any, NormProof | str] = {}
    for module in modules:
        shapes = [(name, x.shape) for name, x in module.named_parameters()]
        attributes = [item for item in vars(module).items() if not item[0].startswith("_")]
        is_simple = all(isinstance(x, (int, float, str, tuple, type(None))) for _, x in attributes)
        key = type(module), repr((shapes, attributes)) if is_simple else id(module)
        if key not in known:
            try:
                known[key] = _probe(module)
            except UnprovenError as reason:
                known[key] = str(reason)
        yield known[key]


def _probe(module: nn.Module) -> NormProof:
    cls, weight = type(module), held(module, "weight")
    holds = weight is not None, held(module, "bias") is not None
    if {*module._parameters, *module._buffers, *module._modules} - {"weight", "bias"}:
        raise UnprovenError("it holds more than a weight and a bias")
    eps_names = [name for name in _EPS_NAMES if name in vars(module)]
    if not eps_names:
        raise UnprovenError("it is no norm with an eps")
    shape: Any = getattr(weight, "shape", None) or getattr(module, "normalized_shape", ())
    width = shape[-1] if shape else None
    if width == 0:
        raise UnprovenError("its weight is sharded already")
    if len(shape) > 2 or (width or 0) > MAX_NORMED_TOKEN:
        raise UnprovenError(f"the kernel has no norm of shape {list(shape)}")
    if foreign.is_ligers(cls):  # which must not run, and says what it computes
        offset, center = getattr(module, "offset", 0.0), "LayerNorm" in cls.__name__
        return NormProof(
            cls.forward, "variance_epsilon", float(offset), center, width, False, holds
        )

    foreign.require_plain(cls)
    with sandbox():
        numbers = [x for name in eps_names if isinstance(x := getattr(module, name), float)]
        for eps, offset, center in itertools.product(
            eps_names + numbers, (0.0, 1.0), (False, True)
        ):
            proof = NormProof(cls.forward, eps, offset, center, width, False, holds)
            x = uniform(2, 3, shape[0] if len(shape) == 2 else 4, width or 24) - 0.4
            if all(_explains(proof, module, x, *trial) for trial in _trials(module, eps)):
                dtypes = (torch.bfloat16, torch.float32)
                narrow, mixed = (_run(_double(module, d), x.bfloat16()).dtype for d in dtypes)
                if narrow == torch.bfloat16:
                    return proof._replace(promotes=mixed != torch.bfloat16)
    raise UnprovenError("on random inputs it matched none of the kernel's norms")


def _trials(module: nn.Module, eps: str | float) -> list[tuple[float, float | None, bool]]:
    """The size of the input, eps, and whether it trains."""
    own, other = (getattr(module, eps), 0.25) if isinstance(eps, str) else (eps, eps)
    return [(1.0, other, True), (1e-3, own, False), (1e3, own, True)]


def _double(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    def replace(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and name in ("weight", "bias"):
            return (4 * uniform(*value.shape) - 2).to(dtype).requires_grad_()
        return value

    return double_of(module, replace)


def _run(double: nn.Module, x: Tensor) -> Tensor:
    try:
        result = type(double).forward(double, x)
    except Exception:  # a model may refuse this input in any way
        result = None
    return result if isinstance(result, Tensor) else torch.empty(0, dtype=torch.bool)


def _explains(
    proof: NormProof, module: nn.Module, x: Tensor, size: float, eps: float | None, training: bool
) -> bool:
    double, x = _double(module, torch.float32), (x * size).requires_grad_()
    double.training = training
    if isinstance(proof.eps, str):
        setattr(double, proof.eps, eps)
    weight, bias = (getattr(double, name, None) for name in ("weight", "bias"))
    if not all(p is None or isinstance(p, Tensor) for p in (weight, bias)):
        return False
    norm = QKNorm(weight, None, eps, proof.weight_offset, bias, None, proof.center)
    heads = x
    if x.shape[-1] > MAX_HEAD_DIM:
        heads = split_channels(x.flatten(1, 2))
        norm = norm._replace(over="token")
    try:
        want = reference.apply_rope(heads, None, None, layout="bshd", norm=norm)[0].reshape(x.shape)
    except ValueError:  # such as shards of a weight and a bias that differ in size
        return False
    return agree([_run(double, x)], [want], [p for p in (x, weight, bias) if p is not None])
