"""Give an attention method a second body, which defers its norms and rotations.

    q = self.q_norm(q).transpose(1, 2)      q = prep.norm(self.q_norm, q).transpose(1, 2)
    k = self.k_norm(k).transpose(1, 2)      k = prep.norm(self.k_norm, k).transpose(1, 2)
    q, k = apply_rope(q, k, cos, sin)       q, k = prep.rotate(site, apply_rope, q, k, cos, sin)
                                            q, k = prep.finish(q, k)
    return attention(q, k, v)               return attention(q, k, v)

A module with a `Prep` runs the right side, and any other the left. The stand-ins are finished
before any use that is not known here, so none reaches other code. That matters: to a custom
autograd function, such as FlashAttention's, a stand-in would be a constant with no gradient.
"""

import ast
import copy
import itertools
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from rope_triton.patching import source
from rope_triton.patching.discovery import QK_NORM, Site
from rope_triton.patching.pending import CASTS, METADATA, VIEWS
from rope_triton.patching.probing import UnprovenError
from rope_triton.patching.syntax import SCOPES, assigned, may_write, reads, sites_in

ATTRIBUTE = "_rope_triton_prep"  # of a patched module, and the local variable that holds it


class Rewritten(NamedTuple):
    code: CodeType
    sites: dict[str, Site]  # by the keys that the code passes to `rotate`
    norms: frozenset[str]  # the attributes that it passes to `norm`


def rewrite(function: FunctionType, owner_at: int) -> Rewritten:
    """`owner_at` is the place of the attention module among the parameters."""
    found = source.source_of(function)
    definition = copy.deepcopy(found.definition)
    parameters = [x.arg for x in (*definition.args.posonlyargs, *definition.args.args)]
    if len(parameters) <= owner_at or {"locals", "vars"} & set(function.__code__.co_names):
        raise UnprovenError("it has no module among its parameters, or reads its own variables")
    rewriter = _Rewriter(function, definition, parameters[owner_at])
    body = rewriter.block(copy.deepcopy(definition.body), set(), set(parameters))
    choice: Any = _parse(
        f"if ({ATTRIBUTE} := getattr({parameters[owner_at]}, {ATTRIBUTE!r}, None)) is not None: 0",
        definition.body[0],
    )
    begin = _parse(f"{ATTRIBUTE} = {ATTRIBUTE}.begin()", choice)
    choice.body, choice.orelse, definition.body = [begin, *body], definition.body, [choice]
    try:
        code = found.compile(definition)
    except SyntaxError as error:  # a `global` statement, for one, may not come twice
        raise UnprovenError(f"it cannot have two bodies: {error.msg}") from None
    return Rewritten(code, rewriter.called, frozenset(rewriter.norms))


def _parse(text: str, like: ast.AST) -> ast.stmt:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, like)
    return statement


def _finishing(pending: list[str], needed: set[str], like: ast.AST) -> list[ast.stmt]:
    names = "".join(f"{name}, " for name in pending if name in needed)
    return [_parse(f"{names} = {ATTRIBUTE}.finish({names})", like)] if names else []


def _prep_call(method: str, args: list[ast.expr], like: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(ATTRIBUTE, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, args, []), like)


class _Rewriter(ast.NodeTransformer):
    """Visiting an expression gives one whose value is no stand-in; `deferred` allows one."""

    def __init__(self, function: FunctionType, definition: ast.FunctionDef, owner: str) -> None:
        self.owner, self.sites = owner, dict(sites_in(function, definition))
        self.captured = set(function.__code__.co_cellvars)  # closures could read these at any time
        self.torch_names = {name for name, x in function.__globals__.items() if x is torch}
        self.pending: list[str] = []  # the variables that may hold stand-ins
        self.turned: set[str] = set()  # those of them that may have a rotation
        self.escapes = False  # whether the latest statement needs the tensor of any of them
        self.called: dict[str, Site] = {}
        self.norms: set[str] = set()

    def block(self, statements: list[ast.stmt], later: set[str], bound: set[str]) -> list[ast.stmt]:
        """`later` has the variables that are read after the block; `bound`, those sure to exist."""
        result: list[ast.stmt] = []
        for i, statement in enumerate(statements):
            after = later | reads(*statements[i + 1 :])
            head = statement.test if isinstance(statement, ast.If) else statement
            # A stand-in that is used now and again later would be computed twice.
            reused = reads(head) & after - assigned(statement)
            self.escapes = may_write(head) or bool(reused & set(self.pending))
            self.statement(copy.deepcopy(head))
            if self.escapes:
                result += _finishing(self.pending, after | reads(statement), statement)
                self.pending, self.turned = [], set()
            if isinstance(statement, ast.If):
                statement.test = self.visit(statement.test)
                self.branches(statement, after, bound)
                result.append(statement)
                continue
            turns = reads(statement) & {*self.sites, *self.turned.intersection(self.pending)}
            rewritten, now_pending = self.statement(statement)
            self.turned.update(now_pending if turns else ())
            result.append(rewritten)
            bound |= assigned(statement)
            bound -= reads(statement) if isinstance(statement, ast.Delete) else set()
            self.pending = [x for x in self.pending if x not in assigned(statement)] + now_pending
        return result

    def branches(self, choice: ast.If, later: set[str], bound: set[str]) -> None:
        before, turned = self.pending, self.turned
        pending_after, turned_after, bound_after = [], set(), []
        for body in (choice.body, choice.orelse):
            self.pending, self.turned = list(before), set(turned)
            bound_after.append(set(bound))
            body[:] = self.block(body, later, bound_after[-1])
            pending_after.append(self.pending)
            turned_after |= self.turned
        bound.clear()
        bound.update(set.intersection(*bound_after))
        # A variable that only one branch sets cannot be named after both.
        for body, pending in zip((choice.body, choice.orelse), pending_after, strict=True):
            body += _finishing([x for x in pending if x not in bound], later, choice)
        self.pending = [x for x in dict.fromkeys(itertools.chain(*pending_after)) if x in bound]
        self.turned = turned_after

    def statement(self, node: Any) -> tuple[Any, list[str]]:
        """The node rewritten, and the variables in which it may put stand-ins."""
        if not (isinstance(node, ast.Assign) and len(node.targets) == 1) or may_write(node):
            return self.visit(node), []
        target = node.targets[0]
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        names = [x.id for x in targets if isinstance(x, ast.Name) and x.id not in self.captured]
        is_pair = isinstance(node.value, ast.Tuple) or self.site_of(node.value) is not None
        can_hold = len(names) == len(targets) and (is_pair or not isinstance(target, ast.Tuple))
        if not (can_hold and self.defers(node.value)):
            return self.visit(node), []
        node.value = self.deferred(node.value)
        return node, names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, SCOPES):
            return node
        if (
            isinstance(node, ast.Attribute)
            and node.attr in METADATA
            and self.is_pending(node.value)
        ):
            return node
        if not (isinstance(node, ast.expr) and self.defers(node)):
            return self.generic_visit(node)
        self.escapes |= bool(reads(node) & set(self.pending))
        finished = _prep_call("finish", [self.deferred(node)], node)
        return ast.copy_location(ast.Subscript(finished, ast.Constant(0), ast.Load()), node)

    def defers(self, node: ast.expr) -> bool:
        is_ours = self.is_pending(node) or self.is_norm(node) or self.site_of(node) is not None
        return is_ours or any(self.defers(part) for part in self.carried_by(node))

    def deferred(self, node: Any) -> Any:
        """An expression whose value may be a stand-in."""
        if not self.defers(node):
            return self.visit(node)
        carried, site, is_norm = self.carried_by(node), self.site_of(node), self.is_norm(node)
        is_cat = self.is_cat(node)
        self.descend(node, carried)
        if is_norm:
            self.norms.add(node.func.attr)
            return _prep_call("norm", [node.func, *node.args], node)
        if site is not None:
            self.called[key := ".".join(site)] = site
            call = _prep_call("rotate", [ast.Constant(key), node.func, *node.args], node)
        elif is_cat:
            call = _prep_call("join", node.args, node)
        else:
            return node
        call.keywords = node.keywords
        return call

    def descend(self, node: ast.AST, carried: Sequence[ast.expr]) -> ast.AST:
        def rewritten(child: Any) -> Any:
            if any(child is x for x in carried):
                return self.deferred(child)
            if any(x is y for x in ast.iter_child_nodes(child) for y in carried):
                return self.descend(child, carried)  # a method, or the list that `cat` takes
            return self.visit(child)

        for name, value in ast.iter_fields(node):
            if isinstance(value, list):
                value[:] = map(rewritten, value)
            elif isinstance(value, ast.AST):
                setattr(node, name, rewritten(value))
        return node

    def carried_by(self, node: ast.expr) -> list[ast.expr]:
        """The parts of an expression that may be stand-ins."""
        parts: list[ast.expr] = []
        match node:
            case ast.Call(args=args) if self.is_norm(node) or self.site_of(node):
                parts = args[:2]
            case ast.Call(args=[ast.List(elts) | ast.Tuple(elts), *_]) if self.is_cat(node):
                parts = elts
            case ast.Call(ast.Attribute(value, method), keywords=[]) if method in VIEWS:
                parts = [value] if method in CASTS or not self.is_turned(value) else []
            case ast.Subscript(value, ast.Tuple(elts), ast.Load()) if not self.is_turned(value):
                parts = [value] if all(isinstance(x, ast.Slice) for x in elts) else []
            case ast.Tuple(elts, ast.Load()):
                parts = elts
            case ast.IfExp(body=body, orelse=orelse):
                parts = [body, orelse]
        return [part for part in parts if not isinstance(part, ast.Starred)]

    def is_pending(self, node: ast.AST) -> bool:
        is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        return is_read and node.id in self.pending  # type: ignore[attr-defined]

    def is_turned(self, node: ast.AST) -> bool:
        """A view would finish such a stand-in alone; a statement finishes q and k together."""
        return isinstance(node, ast.Name) and node.id in self.turned

    def is_norm(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(ast.Name(self.owner), name), [x], []):
                return QK_NORM.fullmatch(name) is not None and not isinstance(x, ast.Starred)
        return False

    def is_cat(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(ast.Attribute(ast.Name(module), "cat"), [ast.List() | ast.Tuple(), *_]):
                dims = [*node.args[1:], *(x.value for x in node.keywords if x.arg == "dim")]
                if len(dims) != len(node.args) + len(node.keywords) - 1:
                    return False
                joins_channels = [ast.unparse(dim) for dim in dims] == ["-1"]
                return module in self.torch_names and not joins_channels
        return False

    def site_of(self, node: ast.AST) -> Site | None:
        match node:
            case ast.Call(ast.Name(name)):
                return self.sites.get(name)
        return None
