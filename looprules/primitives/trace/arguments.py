"""The arguments in a trace, free of any one function's variables and buffers.

A term is a JSON scalar, or a list that starts with a tag. `recorder.py` makes them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, get_args

from looprules.primitives.handles import BlockRef, LoopRef
from looprules.tir.build import binary, cast, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import BinaryOp, Block, Call, Expr, Load, PrimFunc, Select
from looprules.tir.signature import buffers, symbols

Term: TypeAlias = Any

# The operators that expressions overload, by how tightly Python binds them.
PRECEDENCE = {"<": 1, "<=": 1, ">": 1, ">=": 1, "+": 2, "-": 2, "*": 3, "//": 3, "%": 3}

IMPORTS = {
    "binary": "from looprules.tir.build import binary",
    "cast": "from looprules.tir.build import cast",
    "const": "from looprules.tir.build import const",
    "DType": "from looprules.tir.dtypes import DType",
    "Call": "from looprules.tir.nodes import Call",
    "Load": "from looprules.tir.nodes import Load",
    "Select": "from looprules.tir.nodes import Select",
}


class Replayable(Protocol):
    """What a trace needs of a `Schedule`, besides the methods that its steps name."""

    @property
    def func(self) -> PrimFunc: ...
    def get(self, block: BlockRef, /) -> Block: ...
    def copy(self) -> Replayable: ...
    def relax(self, block: str, /) -> None: ...


def decode(
    term: Term, sch: Replayable, handles: Mapping[str, BlockRef | LoopRef], params: Sequence[Expr] = ()
) -> Any:
    """What `term` stands for in `sch`. `params` are the arguments of the index map that it is part of."""

    def get(part: Term) -> Any:
        return decode(part, sch, handles, params)

    match term:
        case ["handle", name]:
            return handles[name]
        case ["list", *items]:
            return [get(item) for item in items]
        case ["dict", items]:
            return {key: get(item) for key, item in items.items()}
        case ["float", text]:
            return float(text)
        case ["size" | "buffer" as kind, name, position]:
            # Printing and parsing may rename a variable or a buffer, but keeps its position.
            known = symbols(sch.func) if kind == "size" else buffers(sch.func)
            return getattr(sch, kind)(name if [item.name for item in known].count(name) == 1 else position)
        case ["loop", loop]:
            return get(loop).var
        case ["iterator", block, position]:
            return sch.get(get(block)).iters[position].var
        case ["map", _, *indices]:
            return lambda *values: [decode(value, sch, handles, values) for value in indices]
        case ["param", position]:
            return params[position]
        case ["const", dtype, value]:
            return const(get(value), DType.named(dtype))
        case ["load", buffer, *indices]:
            return Load(get(buffer), tuple(map(get, indices)))
        case ["binary", op, a, b] if op in get_args(BinaryOp):
            return binary(op, get(a), get(b))
        case ["cast", dtype, value]:
            return cast(DType.named(dtype), get(value))
        case ["select", *operands]:
            return Select(*map(get, operands))
        case ["call", op, dtype, *args]:
            return Call(op, tuple(map(get, args)), DType.named(dtype))
        case list() | dict():
            raise ValueError(f"unknown term {term}")
    return term


def show(term: Term, tightness: int = 0) -> str:
    """Python for `term`, in brackets if it binds less tightly than `tightness`."""
    match term:
        case ["handle", name]:
            return str(name)
        case ["list", *items]:
            return f"[{_join(items)}]"
        case ["dict", items]:
            return "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in items.items()) + "}"
        case ["float", text]:
            return f"float({text!r})"
        case ["size" | "buffer" as kind, name, position]:
            return f"sch.{kind}({position if name is None else name!r})"
        case ["loop", loop]:
            return f"{show(loop)}.var"
        case ["iterator", block, position]:
            return f"sch.get({show(block)}).iters[{position}].var"
        case ["map", count, *indices]:
            return f"lambda {', '.join(f'v{n}' for n in range(count))}".rstrip() + f": [{_join(indices)}]"
        case ["param", position]:
            return f"v{position}"
        case ["const", dtype, value]:
            return f"const({show(value)}, DType.{DType(dtype).name})"
        case ["load", buffer, *indices]:
            return f"Load({show(buffer)}, {_tuple(indices)})"
        case ["binary", op, a, b] if op in PRECEDENCE:
            level = PRECEDENCE[op]
            # An operator turns a bare integer into a literal of the other operand's type.
            bare = (
                x[2] if x[0] == "const" and DType(x[1]).is_index and y[0] != "const" else x
                for x, y in ((a, b), (b, a))
            )
            left, right = bare
            text = f"{show(left, max(level, 2))} {op} {show(right, level + 1)}"
            return f"({text})" if level < tightness else text
        case ["binary", op, a, b]:
            return f"binary({op!r}, {show(a)}, {show(b)})"
        case ["cast", dtype, value]:
            return f"cast(DType.{DType(dtype).name}, {show(value)})"
        case ["select", *operands]:
            return f"Select({_join(operands)})"
        case ["call", op, dtype, *args]:
            return f"Call({op!r}, {_tuple(args)}, DType.{DType(dtype).name})"
        case list() | dict():
            raise ValueError(f"unknown term {term}")
    return repr(term)


def _join(terms: Iterable[Term]) -> str:
    return ", ".join(map(show, terms))


def _tuple(terms: Sequence[Term]) -> str:
    return f"({_join(terms)}{',' * (len(terms) == 1)})"


def imports(terms: Iterable[Term]) -> list[str]:
    """The import statements that the Python for `terms` needs."""
    text = _join(terms)
    return [line for name, line in IMPORTS.items() if re.search(rf"\b{name}[.(]", text)]
