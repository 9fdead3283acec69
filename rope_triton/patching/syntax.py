"""Questions about the statements of a method."""

import ast
import importlib.util
from collections.abc import Iterator
from types import FunctionType

from rope_triton.patching.discovery import APPLY_FUNCTION, Site, global_sites
from rope_triton.patching.foreign import nested_code
from rope_triton.patching.pending import METADATA

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_STRAIGHT = (ast.Assign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Import, ast.ImportFrom, *SCOPES)


def sites_in(function: FunctionType, definition: ast.FunctionDef) -> Iterator[tuple[str, Site]]:
    """The apply functions, by what the method calls them: global, imported or defined in it."""
    scope, code = function.__globals__, function.__code__
    yield from ((site.name, site) for site in global_sites(function))
    nodes = list(ast.walk(definition))
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, scope.get("__package__"))
            names = [x for x in node.names if APPLY_FUNCTION.search(x.name)]
            yield from ((x.asname or x.name, Site(module, x.name)) for x in names)
    inner = list(nested_code(code))[1:]
    stored = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    for node in nodes[1:]:
        if isinstance(node, ast.FunctionDef) and APPLY_FUNCTION.search(name := node.name):
            own, *others = (x for x in inner if x.co_name == name)
            if not (others or own.co_freevars or node.decorator_list or name in stored):
                yield name, Site(scope["__name__"], f"{code.co_qualname}.{name}")


def reads(*nodes: ast.AST) -> set[str]:
    """The variables of which more is used than a stand-in can answer."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names |= set() if isinstance(node.ctx, ast.Store) else {node.id}
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names |= {node.target.id} | reads(node.value)
        elif not (
            isinstance(node, ast.Attribute)
            and node.attr in METADATA
            and isinstance(node.value, ast.Name)
        ):
            names |= reads(*ast.iter_child_nodes(node))
    return names


def assigned(statement: ast.stmt) -> set[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    nodes = (node for target in targets for node in ast.walk(target))
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}


def may_write(node: ast.AST) -> bool:
    """Whether it may edit a tensor, or change a mode, that deferred work has yet to read."""
    match node:
        case ast.FunctionDef() | ast.Lambda():
            return False
        case ast.stmt() if not isinstance(node, _STRAIGHT):
            return True
        case ast.Subscript(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.NamedExpr():
            return True
        case ast.keyword("out" | "inplace") | ast.Yield() | ast.YieldFrom():
            return True
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)) if name.endswith("_"):
            return True
    return any(map(may_write, ast.iter_child_nodes(node)))
