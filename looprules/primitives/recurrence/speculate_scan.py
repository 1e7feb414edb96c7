"""speculate_scan: a recurrence that stops, as a loop with a `break` does, becomes one that runs to its end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import Facts
from looprules.analysis.patterns.assignments import assign_together, reads_any
from looprules.analysis.patterns.match_scan import Scan, match_scan
from looprules.primitives.indexed.new_stages import NewStages, iteration, store
from looprules.primitives.recurrence.distribute_scan import layers_of
from looprules.primitives.recurrence.scan_stage import given_state, scan_at
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.primitives.support.speculation import is_safe
from looprules.tir.build import all_of, binary, cast, conjuncts, flat_index, in_range, negate, product, select
from looprules.tir.dtypes import DType
from looprules.tir.nests import loop_chain, wrap
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Binary,
    Block,
    Call,
    Const,
    Expr,
    Let,
    Load,
    PrimFunc,
    Select,
    Var,
)
from looprules.tir.visit import (
    buffers_read,
    buffers_written,
    loads,
    rewrite,
    subexprs,
    substitute,
    swap,
    variables,
)

# The ways out of a loop that are looked for.
MAX_ENDS = 4


def speculate_scan(func: PrimFunc, block: str) -> PrimFunc:
    """Scans a copy of the state as if it never stopped, and keeps what the last step before the stop leaves.

    So it is with `if total < bar: total += x`. For `if at < 0 and x > bar: at = j` a minimum finds that step.
    Legal when a test of some state keeps all that state as it is, so that it fails for good, and the skipped steps
    could not have failed.
    """
    site = find_block(func, block)
    with refusing("speculate in the scan of", site):
        scan = scan_at(site)
        if scan.merge or layers_of(scan):
            raise Obstacle("Its state has associative merges as it is.")
        tried = (
            _at_first_end(site, scan, stop) or _speculated(site, scan, stop) for stop in _stops(site, scan)
        )
        if (result := next(filter(None, tried), None)) is None:
            raise Obstacle("No test stops it for good, whose skipped steps are safe and have a merge.")
    return result


@dataclass(frozen=True)
class _Stop:
    """While `goes` holds, the state takes its `steps`. Those are the `quiet` ones too, but where `ends` holds."""

    goes: Expr
    steps: dict[Load, Expr]
    ends: Expr
    quiet: dict[Load, Expr]


def _stops(site: Site[Block], scan: Scan) -> Iterator[_Stop]:
    facts = site.ancestor(0).facts.inside(site.stmt)
    moving = {it.var for it in site.stmt.iters if it.kind == "reduce"}
    updates = scan.steps
    choices = [e for update in scan.updates for e in subexprs(update) if isinstance(e, Select)]
    tests = (test for e in choices for part in conjuncts(e.condition) for test in (part, negate(part)))
    for goes in dict.fromkeys(tests):
        steps = {
            t: _given(new, goes, TRUE)
            for t, new in updates.items()
            if _given(new, goes, FALSE) == _given(t, goes, FALSE)
        }
        tested = [target for target in updates if target in loads(goes)]
        if not tested or not steps.keys() >= {*tested} or moving & {*variables(goes)}:
            continue
        if not all(is_safe(expr, facts) for expr in (goes, *steps.values())):
            continue
        ends: Expr = FALSE
        quiet = steps
        for _ in range(MAX_ENDS):
            if (end := next((e for t in tested for e in _endings(goes, t, quiet[t], facts)), None)) is None:
                break
            ends = end if ends == FALSE else binary("or", ends, end)
            quiet = {target: _given(new, end, FALSE) for target, new in quiet.items()}
        yield _Stop(goes, steps, ends, quiet)


def _endings(goes: Expr, target: Load, update: Expr, facts: Facts) -> Iterator[Expr]:
    """The conditions under which `update` makes `goes` fail."""
    if not isinstance(update, Select):
        if update.dtype is not DType.BOOL or update == target or isinstance(update, Const):
            return
        update = Select(update, TRUE, FALSE)
    for condition, value in ((update.condition, update.then), (negate(update.condition), update.otherwise)):
        if not reads_any(value, loads(goes)) and facts.prove(negate(_given(goes, target, value))):
            yield condition


def _given(expr: Expr, part: Expr, value: Expr) -> Expr:
    """`expr` where `part` has `value`, without the choices that this settles."""

    def folded(e: Expr) -> Expr:
        match e:
            case Select(Const(value=truth), then, otherwise):
                return then if truth else otherwise
            case Call("not", (Const() as operand,)):
                return negate(operand)
            case Binary("and" | "or", a, b) if isinstance(a, Const) or isinstance(b, Const):
                known, other = (a, b) if isinstance(a, Const) else (b, a)
                return other if (known == TRUE) == (e.op == "and") else known
        return e

    opposite = {negate(part): negate(value)} if part.dtype is DType.BOOL else {}
    return rewrite(swap(expr, {**opposite, part: value}), folded)


def _at_first_end(site: Site[Block], scan: Scan, stop: _Stop) -> PrimFunc | None:
    """If only the step that ends it changes the state, a minimum finds that step, and a new stage takes it."""
    old, new = site.stmt, NewStages(site.ancestor(0))
    rows = {it.var: it.extent for it in old.iters if it.kind != "reduce"}
    steps = {it.var: it.extent for it in old.iters if it.kind == "reduce"}
    starts = scan.starts
    last = {target: _given(step, stop.ends, TRUE) for target, step in stop.steps.items()}
    rest = given_state(old.body, {target: target for target in last})
    others = [target for target in scan.targets if target not in last]
    if any(quiet != t and (quiet != starts[t] or loads(quiet)) for t, quiet in stop.quiet.items()):
        return None
    if reads_any(stop.ends, last) or {*last} & {*loads(rest)}:
        return None
    is_steady = not any(set(buffers_read(e)) & set(buffers_written(rest)) for e in last.values())
    if stop.ends == FALSE or not is_steady or not all(new.facts.prove(n >= 0) for n in steps.values()):
        return None

    count = new.facts.simplify_index(product(steps.values()))
    dtype = next(iter(steps)).dtype if len(steps) == 1 else new.facts.index_type(count)
    first = Load(new.temp(f"{old.name}_end", list(rows.values()), dtype), tuple(rows))
    position = select(
        stop.ends, *(cast(first.dtype, n) for n in (flat_index([*steps], [*steps.values()]), count))
    )
    init = {first: count} | {target: starts[target] for target in others if starts[target] != target}
    block = replace(
        old,
        init=assign_together(list(init), list(init.values())),
        body=(store(first, binary("min", first, position)), *rest),
    )
    if others and not ((result := match_scan(block, new.facts)) and layers_of(result)):
        return None
    new.keep(*wrap(loop_chain(site.ancestor(0).stmt)[0], (block,)))
    at, before = Let(Var("step", first.dtype), first), dict[Expr, Expr](starts.items())
    has_ended = all_of((new.facts.simplify(swap(stop.goes, before)), in_range(at.var, count)))
    ended = (substitute(swap(value, before), iteration(steps, at.var)) for value in last.values())
    values = [select(has_ended, value, starts[target]) for target, value in zip(last, ended, strict=True)]
    new.add(f"{old.name}_last", rows, (at, *assign_together(list(last), values)))
    return new.done()


def _speculated(site: Site[Block], scan: Scan, stop: _Stop) -> PrimFunc | None:
    old, new = site.stmt, NewStages(site.ancestor(0))
    rows = {it.var: it.extent for it in old.iters if it.kind != "reduce"}
    starts = scan.starts

    def state(name: str, dtype: DType) -> Load:
        return Load(new.temp(name, list(rows.values()), dtype), tuple(rows))

    # What no quiet step changes needs no copy, and what none reads need not be followed.
    read = [t for t in stop.steps if any(t in loads(e) for e in (stop.goes, *stop.steps.values()))]
    copies: dict[Expr, Expr] = {
        t: starts[t] for t in read if stop.quiet[t] in (t, starts[t]) and not loads(starts[t])
    }
    guesses = {t: state(f"{t.buffer.name}_guess", t.dtype) for t in read if t not in copies}
    copies |= guesses.items()
    going = state(f"{old.name}_going", DType.BOOL)
    goes = all_of((going, new.facts.simplify(swap(stop.goes, copies))))
    updates = {going: all_of((goes, negate(swap(stop.ends, copies))))}
    updates |= {guess: swap(stop.quiet[t], copies) for t, guess in guesses.items() if stop.quiet[t] != t}
    updates |= {t: select(goes, swap(step, copies), t) for t, step in stop.steps.items()}

    first: Mapping[Load, Expr] = {going: TRUE} | {guess: starts[t] for t, guess in guesses.items()}
    apart = {e: start for e, start in first.items() if e not in updates or reads_any(start, scan.targets)}
    if apart:
        new.add(f"{old.name}_start", rows, assign_together(list(apart), list(apart.values())))
    init = {e: start for e, start in first.items() if e not in apart}
    # The new values are named first, since the rest of the body may change state that they read.
    named = [Let(Var(f"new_{e.buffer.name}", e.dtype), value) for e, value in updates.items()]
    rest = given_state(old.body, {target: target for target in stop.steps})
    block = replace(
        old,
        init=(*assign_together(list(init), list(init.values())), *old.init),
        body=(*named, *rest, *assign_together(list(updates), [let.var for let in named])),
    )
    if (result := match_scan(block, new.facts)) is None or not layers_of(result):
        return None
    new.keep(*wrap(loop_chain(site.ancestor(0).stmt)[0], (block,)))
    return new.done()
