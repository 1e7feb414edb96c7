"""What names mean at a point of a script."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from looprules.tir.limits import MAX_CALL_DEPTH, MAX_EXPANSION
from looprules.tir.nodes import Buffer
from looprules.tir.parser.source import Refusal, Source


class Scope:
    def __init__(self, parent: Scope | None = None, names: Mapping[str, object] | None = None) -> None:
        self.parent = parent
        self.names = dict(names or {})

    def owner(self, name: str) -> Scope | None:
        """The innermost scope that defines `name`."""
        scope: Scope | None = self
        while scope is not None and name not in scope.names:
            scope = scope.parent
        return scope

    def get(self, name: str) -> object:
        owner = self.owner(name)
        return None if owner is None else owner.names[name]


@dataclass(eq=False)
class Deferred:
    """A name from the code around a prim func. It is worked out only if the function uses it."""

    compute: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Mutable:
    """A local that is assigned again later, and so lives in a buffer of rank 0."""

    buffer: Buffer
    is_annotated: bool


@dataclass(frozen=True, eq=False)
class Helper:
    """A `def` or `lambda` that is interpreted. A macro's body is statements of the function that calls it."""

    description = "a function"
    node: ast.FunctionDef | ast.Lambda
    source: Source
    scope: Scope
    is_macro: bool = False
    is_hygienic: bool = True


class Budget:
    """Bounds the work of one parse, so that its time is linear in the length of the text."""

    STEPS_PER_CHARACTER = 4
    STEPS_PER_CALL = 8

    def __init__(self, source: Source) -> None:
        self.steps = MAX_EXPANSION + self.STEPS_PER_CHARACTER * len(source.text)
        self.call_depth = 0

    def spend(self, steps: int = 1) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise Refusal(f"helpers, macros and constants expand past the limit of {MAX_EXPANSION:,} steps")

    def __enter__(self) -> None:
        """Enters a call of a helper or a macro."""
        if self.call_depth >= MAX_CALL_DEPTH:
            raise Refusal(f"helpers and macros call one another past the limit of {MAX_CALL_DEPTH} levels")
        self.spend(self.STEPS_PER_CALL)
        self.call_depth += 1

    def __exit__(self, *error: object) -> None:
        self.call_depth -= 1


def decorator_named(node: ast.FunctionDef | ast.ClassDef, *names: str) -> ast.expr | None:
    """The decorator `@X.name`, `@name` or `@X.name(...)`, whatever `X` is called."""
    for decorator in node.decorator_list:
        callee = decorator.func if isinstance(decorator, ast.Call) else decorator
        if getattr(callee, "attr", getattr(callee, "id", None)) in names:
            return decorator
    return None


def define_helper(node: ast.FunctionDef, source: Source, scope: Scope) -> Helper:
    macro = decorator_named(node, "macro", "inline")
    options = macro.keywords if isinstance(macro, ast.Call) else []
    leaks = any(option.arg == "hygienic" and not getattr(option.value, "value", True) for option in options)
    return Helper(node, source, scope, is_macro=macro is not None, is_hygienic=not leaks)
