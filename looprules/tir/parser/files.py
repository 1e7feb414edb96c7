"""`parse`: from a file or a string to the function or the module in it."""

from __future__ import annotations

import ast
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias

from looprules.errors import ArgumentError, ParseError
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser.expressions.interpreter import Interpreter
from looprules.tir.parser.expressions.vocabulary import BUILTINS, TIRX
from looprules.tir.parser.scope import Budget, Scope
from looprules.tir.parser.source import Source
from looprules.tir.parser.surroundings import Found, Surroundings
from looprules.tir.parser.text import decode

COMMENTED_TIRX_IMPORT = re.compile(r"^# *from tvm\.script import tirx as T\b", re.MULTILINE)


class HasScript(Protocol):
    """A PrimFunc or an IRModule, ours or TVM's."""

    def script(self) -> str: ...


# TVMScript, or anything that prints as it: our functions and modules, and TVM's.
Script: TypeAlias = str | bytes | HasScript


def parse(text: Script, constants: Mapping[str, object] | None = None) -> PrimFunc | IRModule:
    """Reads TVMScript without executing it: a PrimFunc for one bare function, and otherwise an IRModule.

    `constants` gives values to the names that the functions use and do not define themselves. It takes
    precedence over what the text assigns to them around the functions.
    """
    if isinstance(text, PrimFunc | IRModule):
        return text
    if constants is not None and not isinstance(constants, Mapping):
        raise ParseError(f"`constants` must be a dict from names to values, not a {type(constants).__name__}")
    source = Source(_text_of(text))
    found = _read_file(source, constants or {}) or _read_strings(source, constants or {})
    if not found:
        is_path = len(source.lines) == 1 and source.text.endswith(".py")
        hint = "pass the file's text, not its name" if is_path else "mark each function with @T.prim_func"
        raise ParseError(f"the script has no prim func: {hint}")
    if len(found) == 1 and not found[0].is_in_module:
        return found[0].func
    names = _distinct_names(found)
    return IRModule({name: replace(entry.func, name=name) for name, entry in zip(names, found, strict=True)})


def one_function(source: Script) -> PrimFunc:
    """The function that `source` is, or the only one that it holds."""
    parsed = parse(source)
    if isinstance(parsed, PrimFunc):
        return parsed
    if len(parsed) != 1:
        raise ArgumentError(
            f"expected one function, but the module has {list(parsed)}: pick one, as in module[name]"
        )
    return next(iter(parsed.values()))


def _text_of(text: object) -> str:
    if callable(script := getattr(text, "script", None)) and not isinstance(text, type):
        text = script()
    if isinstance(text, bytes | bytearray):
        return decode(bytes(text))
    if isinstance(text, str):
        return text
    hint = ""
    if isinstance(getattr(text, "func", None), PrimFunc):
        hint = ": pass its `.func`"
    elif isinstance(text, os.PathLike):
        hint = ": pass the file's text"
    elif callable(text):
        hint = ": decorate it with @T.prim_func, or call it if it makes a prim func"
    raise ParseError(f"expected TVMScript text, a PrimFunc or an IRModule, got a {type(text).__name__}{hint}")


def _read_file(source: Source, constants: Mapping[str, object]) -> list[Found]:
    scope = Scope(Scope(names=BUILTINS), {"T": TIRX} if COMMENTED_TIRX_IMPORT.search(source.text) else {})
    scope.names |= constants
    try:
        return list(
            Surroundings(Interpreter(source, scope, Budget(source)), constants).read(source.tree.body)
        )
    except RecursionError:
        raise ParseError("the code around the prim funcs is nested past the limit") from None


def _read_strings(source: Source, constants: Mapping[str, object]) -> list[Found]:
    """The functions of a file that keeps its scripts in strings: `SOURCE = '''@T.prim_func ...'''`."""
    found = []
    for node in source.tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str() as text)):
                if re.search(r"@\w+\.prim_func", text):
                    entries = _read_file(Source(text, first_line=node.value.lineno), constants)
                    found += [replace(entry, path=(name, *entry.path)) for entry in entries]
    return found


def _distinct_names(found: Sequence[Found]) -> list[str]:
    """Each function's own name, behind as many of the names around it as tell it from the others."""
    names = [entry.func.name for entry in found]
    for length in range(2, max(len(entry.path) for entry in found) + 1):
        counts = Counter(names)
        pairs = zip(names, found, strict=True)
        names = ["_".join(entry.path[-length:]) if counts[name] > 1 else name for name, entry in pairs]
    taken, seen = set(names), Counter[str]()
    for position, name in enumerate(names):
        while seen[name] and names[position] in taken:
            names[position] = f"{name}_{seen[name]}"
            seen[name] += 1
        seen[name] = seen[name] or 1
        taken.add(names[position])
    return names
