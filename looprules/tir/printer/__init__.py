"""IR to TVMScript, in the 2024 dialect. The text parses back to the same tree.

Read `names`, `expressions` and `statements`, in that order.
"""

from looprules.tir.printer.statements import (
    print_expr,
    print_func,
    print_module,
    print_stmt,
    with_printed_names,
)

__all__ = ["print_expr", "print_func", "print_module", "print_stmt", "with_printed_names"]
