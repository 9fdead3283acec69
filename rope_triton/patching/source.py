"""Read a model's functions from their source files, and compile them again."""

import ast
import copy
import functools
import linecache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from rope_triton.patching.foreign import nested_code
from rope_triton.patching.probing import UnprovenError


class Source(NamedTuple):
    """A function's definition, with as much of its file as decides how it compiles."""

    file: str
    imports: list[ast.stmt]
    enclosing: list[ast.ClassDef]
    definition: ast.FunctionDef

    def compile(self, definition: ast.FunctionDef) -> CodeType:
        """The code that another definition would have in this one's place. Runs nothing."""
        statement: ast.stmt = definition
        for cls in reversed(self.enclosing):
            outer = copy.copy(cls)
            outer.body, statement = [statement], outer
        tree = ast.fix_missing_locations(ast.Module([*self.imports, statement], []))
        module = compile(tree, self.file, "exec", dont_inherit=True)
        return next(x for x in nested_code(module) if x.co_name == definition.name)

    def function(self, scope: dict[str, Any]) -> FunctionType:
        """As a global function, without its decorators."""
        try:
            defaults = tuple(map(ast.literal_eval, self.definition.args.defaults))
        except ValueError:
            raise UnprovenError("its defaults are not constants") from None
        code = self._replace(enclosing=[]).compile(self.definition)
        return FunctionType(code, scope, argdefs=defaults)


def source_of(function: FunctionType) -> Source:
    """Raises `UnprovenError`."""
    code = function.__code__
    source = find(code.co_filename, code.co_qualname)
    # The file may have changed since the import, or an import hook may have changed the code.
    if source.compile(source.definition) != code:
        raise UnprovenError("its source is not the code that runs")
    return source


def find(file: str, qualified_name: str) -> Source:
    """Raises `UnprovenError`."""
    linecache.checkcache(file)
    scope: Any = _parse("".join(linecache.getlines(file)))
    imports, path = _imports(scope), []
    for name in qualified_name.split("."):
        kinds = (ast.ClassDef, ast.FunctionDef)
        inside = ast.walk(scope) if isinstance(scope, ast.FunctionDef) else scope.body
        named = [x for x in inside if isinstance(x, kinds) and x.name == name]
        if not named:
            raise UnprovenError("its source cannot be found")
        path.append(scope := named[-1])
    return Source(file, imports, path[:-1], scope)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:
        raise UnprovenError("its source is not the code that runs") from None


def _imports(node: ast.AST) -> list[ast.stmt]:
    """Python compiles `name.method()` in another way where the file imports that name."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [node]
    if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.expr)):
        return []
    return [x for child in ast.iter_child_nodes(node) for x in _imports(child)]
