"""TVMScript to IR. The text is read as a Python syntax tree and interpreted, never executed.

`text` becomes a `source`, whose names live in a `scope`. `expressions/` evaluates an expression there, and
`function/` reads a prim func. `files` with `surroundings` finds those in a file, and `decorators` in a live program.
"""

from looprules.tir.parser.files import Script, one_function, parse

__all__ = ["Script", "one_function", "parse"]
