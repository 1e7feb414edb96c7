"""TVMScript to IR. The text is read as a Python syntax tree and interpreted, never executed.

From the outside in: `files` and `surroundings` find the prim funcs of a `source`, `function` reads a
signature, `statements` and `assignments` a body, and `interpreter` an expression. What `T.name` means is
in `vocabulary`.
"""

from looprules.tir.parser.files import Script, one_function, parse

__all__ = ["Script", "one_function", "parse"]
