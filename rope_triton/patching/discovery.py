"""Find a model's candidates by name. Whether they are what they seem is up to the probes."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from rope_triton.patching.foreign import nested_code
from rope_triton.patching.replacements import unwrapped

_ROTARY_CLASS = re.compile("Rotary|Rope|RoPE")
APPLY_FUNCTION = re.compile("apply.*_(rotary|rope)")
QK_NORM = re.compile(
    r"((\w+_)?(q|k|qk|query|key)|q_b|kv)_(layer_?|rms_?)?(norm|ln)|norm_(\w+_)?[qk]"
)


class Site(NamedTuple):
    """An apply function, by name so that it can be pickled. A local one's name has dots."""

    module: str
    name: str

    def __str__(self) -> str:
        file = re.sub("^(modeling|transformer)_", "", self.module.rpartition(".")[2])
        return f"{file}.{self.name}"


class Method(NamedTuple):
    """A method of an attention module, or the `__call__` of its diffusers processor."""

    cls: type
    name: str

    @property
    def function(self) -> Any:
        """Beneath its decorators."""
        return inspect.unwrap(vars(self.cls)[self.name])

    def __str__(self) -> str:
        return f"{self.cls.__name__}.{self.name}"


class Helper(NamedTuple):
    """A global function that another calls, such as `rotate_half`."""

    module: ModuleType
    name: str
    function: FunctionType


def rotary_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if _ROTARY_CLASS.search(type(module).__name__) and not any(True for _ in module.children())
    }


def layers(model: nn.Module) -> dict[str, tuple[nn.Module, list[Method]]]:
    """The modules that mention an apply function or a QK-norm, and the methods that do."""
    methods_of: Callable[[type], list[Method]] = functools.cache(lambda cls: list(_methods(cls)))
    found = {}
    for name, module in model.named_modules():
        methods = methods_of(type(module))
        if callable(processor := getattr(module, "processor", None)):
            # Loading an adapter may set another of the module's processors later.
            for cls in (type(processor), *getattr(module, "_available_processors", ())):
                methods = methods + [x for x in methods_of(cls) if x.name == "__call__"]
        if methods := [x for x in dict.fromkeys(methods) if _is_for(x, module)]:
            found[name] = module, methods
    return found


def _is_for(method: Method, module: nn.Module) -> bool:
    """A processor that is itself a module works on the attention module, not on its own norms."""
    return (method.name == "__call__") != isinstance(module, method.cls)


def apply_functions(model: nn.Module) -> list[Site]:
    """The global ones that the model's layers mention."""
    methods = {method for _, methods in layers(model).values() for method in methods}
    return sorted({site for method in methods for site in global_sites(method.function)})


def global_sites(function: FunctionType) -> Iterator[Site]:
    for module, name, value in _globals(function):
        if APPLY_FUNCTION.search(name) and callable(value):
            yield Site(module.__name__, name)


def helpers_of(function: Any) -> Iterator[Helper]:
    """Those that it reaches, through others and through decorators too."""
    reached = [getattr(function, "__func__", function)]
    for caller in reached:  # which grows
        if not isinstance(caller, FunctionType):
            continue
        helpers = [
            Helper(module, name, unwrapped(value))
            for module, name, value in _globals(caller)
            if isinstance(value, FunctionType)
        ]
        yield from helpers
        found: list[Any] = [x.function for x in helpers]
        for cell in caller.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                found.append(cell.cell_contents)
        reached += [x for x in found if isinstance(x, FunctionType) and x not in reached]


def _globals(function: FunctionType) -> Iterator[tuple[ModuleType, str, Any]]:
    scope = function.__globals__
    module = sys.modules.get(scope.get("__name__", ""))
    if module is not None and vars(module) is scope:
        yield from ((module, name, scope[name]) for name in _names(function) if name in scope)


def _methods(cls: type) -> Iterator[Method]:
    for base in (base for base in cls.__mro__ if base not in nn.Module.__mro__):
        for name, value in vars(base).items():
            if name != "__init__" and inspect.isfunction(value):
                method = Method(base, name)
                if inspect.isfunction(function := method.function) and any(
                    APPLY_FUNCTION.search(x) or QK_NORM.fullmatch(x)
                    for x in (*_names(function), *function.__code__.co_varnames)
                ):
                    yield method


def _names(function: FunctionType) -> Iterator[str]:
    return (name for code in nested_code(function.__code__) for name in code.co_names)
