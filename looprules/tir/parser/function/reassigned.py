"""Looks ahead for the locals that are assigned again, which must live in buffers."""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Sequence


def reassigned_locals(stmts: Sequence[ast.stmt]) -> set[ast.Name]:
    """The targets that define a name which a later statement, while it is in scope, assigns again."""
    found: set[ast.Name] = set()

    def visit(stmts: Sequence[ast.stmt], visible: ChainMap[str, list[ast.Name]]) -> None:
        for stmt in stmts:
            match stmt:
                case ast.Assign(value=ast.Call(func=ast.Attribute() as callee)) if _makes_no_local(callee):
                    visible.update({name.id: [] for name in _names(stmt.targets)})
                case ast.Assign() | ast.AugAssign():
                    for name in _names(stmt.targets if isinstance(stmt, ast.Assign) else [stmt.target]):
                        # This one defines the local, if the name stood for something else, such as a size.
                        found.update(visible.get(name.id, ()))
                        visible[name.id] = [name]
                case ast.AnnAssign(target=ast.Name() as name):
                    visible[name.id] = [name]
                case ast.For():
                    visit(stmt.body, visible.new_child({name.id: [] for name in _names([stmt.target])}))
                case ast.While() | ast.With() | ast.FunctionDef():
                    visit(stmt.body, visible.new_child())
                case ast.If():
                    # The names of an `if` that is settled while parsing outlive it.
                    arms = [visible.new_child(), visible.new_child()]
                    visit(stmt.body, arms[0])
                    visit(stmt.orelse, arms[1])
                    for arm in arms:
                        for key, names in arm.maps[0].items():
                            visible.maps[0].setdefault(key, [*visible.get(key, [])]).extend(names)

    visit(stmts, ChainMap())
    return found


def _makes_no_local(callee: ast.Attribute) -> bool:
    return callee.attr.endswith(("_buffer", "meta_var")) or getattr(callee.value, "attr", "") == "axis"


def _names(targets: Sequence[ast.expr]) -> list[ast.Name]:
    nodes = (node for target in targets if not isinstance(target, ast.Subscript) for node in ast.walk(target))
    return [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
