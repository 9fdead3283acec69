"""Integers that write down what is asked of them.

A plan runs the checks once, on symbols in place of sizes, strides and addresses. Each branch that
they take leaves a line of Python, so a later call with other sizes makes the same comparisons and
nothing else. The helpers here take plain ints too, so the checks need not know which they have.
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any


class Script:
    """The body of a function that returns None unless the call is like the one it came from."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._variables: dict[str, str] = {}
        self.constants: dict[str, Any] = {}

    def add(self, line: str) -> None:
        self._lines[line] = None

    def require(self, condition: str) -> None:
        self.add(f"if not {condition}: return None")

    def assign(self, code: str) -> str:
        self.add(f"{(name := f'x{len(self._lines)}')} = {code}")
        return name

    def variable(self, code: str) -> str:
        """`assign`, for code that gives the same each time."""
        if code not in self._variables:
            self._variables[code] = self.assign(code)
        return self._variables[code]

    def constant(self, value: Any) -> str:
        name = next((name for name, known in self.constants.items() if known is value), None)
        self.constants[name := name or f"c{len(self.constants)}"] = value
        return name

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        body = f"return {result}"
        unneeded = {f"{name} = {code}": name for code, name in self._variables.items()}
        for line in reversed(self._lines):
            if line not in unneeded or re.search(rf"\b{unneeded[line]}\b", body):
                body = f"{line}\n    {body}"
        source = f"def run({parameters}):\n    {body}"
        namespace = dict(self.constants)
        exec(compile(source, "<rope_triton plan>", "exec"), namespace)
        namespace["run"].__doc__ = source
        return namespace["run"]  # type: ignore[no-any-return]


def _operator(sign: str, compute: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Symbol", other: Any) -> Any:
        if not isinstance(other, (int, Symbol)):
            return NotImplemented
        a, b = map(settled, (other, self) if reflected else (self, other))
        value = compute(peek(a), peek(b))
        if not (isinstance(a, Symbol) or isinstance(b, Symbol)):
            return value
        if sign in ("==", "!=", "<", "<=", ">", ">=") and code_of(a) == code_of(b):
            return value
        for symbol, number in ((a, b), (b, a)):
            if isinstance(number, int) and (simple := _simplified(sign, symbol, number, b)):
                return simple[0]
        text = {"&": "and", "|": "or"}.get(sign, sign) if isinstance(value, bool) else sign
        multiple = multiple_of(a) * multiple_of(b) if sign == "*" else 1
        result = Symbol(self.script, f"({code_of(a)} {text} {code_of(b)})", value, multiple)
        if sign == ("==" if value else "!="):
            result.equates = a, b
        return result

    return method


def _simplified(sign: str, symbol: Any, number: int, right: Any) -> tuple[Any] | None:
    if isinstance(number, bool) and sign in "&|":
        return (symbol if number == (sign == "&") else number,)
    if sign == "*" and number == 0:
        return (0,)
    neutral = {"+": 0, "|": 0, "*": 1, **({"-": 0, "//": 1} if number is right else {})}
    return (symbol,) if neutral.get(sign) == number else None


class Symbol:
    """An int or a bool: its value in the call at hand, and the code that finds it in any other."""

    def __init__(self, script: Script, code: str, value: Any, multiple: int = 1) -> None:
        self.script, self.code, self.value, self.multiple = script, code, value, multiple
        self.equates: tuple[Any, Any] | None = None  # what is equal, once this is asked
        self.same_as: Any = None

    def __bool__(self) -> bool:
        if isinstance(known := settled(self), Symbol):
            self.script.require(known.code if self.value else f"(not {known.code})")
        if self.equates:  # later code then uses one name for both, and repeats no comparison
            a, b = sorted(map(settled, self.equates), key=lambda x: not isinstance(x, Symbol))
            if isinstance(a, Symbol) and a is not b:
                a.same_as = b
        return bool(self.value)

    def __index__(self) -> int:
        """Whatever needs a plain int ties the plan to this value."""
        bool(self == self.value)
        return int(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)

    __add__, __radd__ = _operator("+", operator.add), _operator("+", operator.add, True)
    __sub__, __rsub__ = _operator("-", operator.sub), _operator("-", operator.sub, True)
    __mul__, __rmul__ = _operator("*", operator.mul), _operator("*", operator.mul, True)
    __and__, __rand__ = _operator("&", operator.and_), _operator("&", operator.and_, True)
    __or__, __ror__ = _operator("|", operator.or_), _operator("|", operator.or_, True)
    __floordiv__ = _operator("//", operator.floordiv)
    __mod__, __rmod__ = _operator("%", operator.mod), _operator("%", operator.mod, True)
    __eq__, __ne__ = _operator("==", operator.eq), _operator("!=", operator.ne)
    __lt__, __le__ = _operator("<", operator.lt), _operator("<=", operator.le)
    __gt__, __ge__ = _operator(">", operator.gt), _operator(">=", operator.ge)


def settled(x: Any) -> Any:
    while isinstance(x, Symbol) and x.same_as is not None:
        x = x.same_as
    return x


def peek(x: Any) -> Any:
    """The value at hand. Use it only to choose among ways that are all right."""
    return x.value if isinstance(x, Symbol) else x


def code_of(x: Any) -> str:
    if isinstance(x, (tuple, list)):
        return f"({''.join(f'{code_of(item)}, ' for item in x)})"
    return x.code if hasattr(x := settled(x), "code") else repr(x)


def multiple_of(x: Any) -> int:
    """What x is known to be a multiple of."""
    return x.multiple if isinstance(x := settled(x), Symbol) else abs(x)  # type: ignore[no-any-return]


def named(x: Any) -> Any:
    """x, computed once however often it is used."""
    if not isinstance(x := settled(x), Symbol) or x.code.isidentifier():
        return x
    return Symbol(x.script, x.script.variable(x.code), x.value, x.multiple)


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, for either outcome."""
    if not isinstance(condition, Symbol):
        return yes if condition else no
    code = f"({code_of(yes)} if {condition.code} else {code_of(no)})"
    multiple = math.gcd(multiple_of(yes), multiple_of(no))
    return Symbol(condition.script, code, peek(yes if condition.value else no), multiple)


def apply(function: Callable[..., Any], *arguments: Any) -> Any:
    """A function of ints and of tuples of them, which every call runs again."""
    flat = [y for x in arguments for y in (x if isinstance(x, tuple) else (x,))]
    value = function(*(tuple(map(peek, x)) if isinstance(x, tuple) else peek(x) for x in arguments))
    script = next((x.script for x in flat if isinstance(x, Symbol)), None)
    if script is None:
        return value
    return Symbol(script, f"{script.constant(function)}{code_of(arguments)}", value)
