"""Computes once, and holds in registers, the values that inlining has left in several blocks of a group.

The CUDA compiler would not: guards and barriers stand between the copies.
"""

from __future__ import annotations

from looprules.primitives.cache.reindex import computed_values
from looprules.primitives.checks import why_not_move_before, why_not_reindex_cache_read
from looprules.rules.engine.inlining import is_costly
from looprules.rules.rows.aligned_group import AlignedGroup
from looprules.rules.rows.plan import RowPlan
from looprules.tir.nodes import Call, Expr, Load
from looprules.tir.visit import subexprs, variables

# Rows that are also summed down their columns have so many passes that even cheap values are worth holding.
MAX_CHEAP_VALUES = 3


def hold_shared_values(rows: AlignedGroup, plan: RowPlan) -> None:
    if plan.hold != "registers" or plan.staged or rows.length is None or rows.scans or len(rows.row) > 1:
        return
    _sum_columns_first(rows)
    # Otherwise there is one, which takes the registers that its inputs did.
    for _ in range(MAX_CHEAP_VALUES if rows.column_sums else 1):
        if not (users := _largest_shared(rows)):
            break
        (first, value), *others = users.items()
        readers = [name for name, _ in others]
        if why_not_reindex_cache_read(rows.sch, first, value, "local", readers):
            break
        rows.sch.reindex_cache_read(first, value, "local", readers)


def _sum_columns_first(rows: AlignedGroup) -> None:
    """What only they need is then dead by the time that a row's threads meet."""
    first = next(
        (step.name for step in rows.steps if step.reduces and step.name not in rows.column_sums), None
    )
    for name in [step.name for step in rows.steps if step.name in rows.column_sums]:
        if first and why_not_move_before(rows.sch, name, first) is None:
            rows.sch.move_before(name, first)


def _largest_shared(rows: AlignedGroup) -> dict[str, Expr]:
    """The value that holds the most work, as each block that computes it writes it."""
    users: dict[Expr, dict[str, Expr]] = {}
    for step in filter(rows.is_full, rows.steps):
        for value in computed_values(step.block):
            common = rows.in_common_terms(step.block, value)
            work = (part for part in subexprs(common) if {*rows.row, rows.column} <= {*variables(part)})
            if any(_is_slow(part) or (rows.column_sums and _is_arithmetic(part)) for part in work):
                users.setdefault(common, {})[step.name] = value
    shared = [common for common, found in users.items() if len(found) > 1]
    return users[max(shared, key=lambda value: value.summary.size)] if shared else {}


def _is_slow(expr: Expr) -> bool:
    """An exact function or quotient. The hardware's approximations cost less than a register."""
    return is_costly(expr) and not (isinstance(expr, Call) and expr.op.startswith("fast_"))


def _is_arithmetic(expr: Expr) -> bool:
    return expr.dtype.is_float and not isinstance(expr, Load)
