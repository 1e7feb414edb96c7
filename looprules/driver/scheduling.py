"""`schedule` and `emit_cuda`."""

from __future__ import annotations

import gc
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import overload

from looprules.analysis.patterns.stage import is_bound
from looprules.analysis.verify import verify_threads
from looprules.cuda_emit.emit import emit_program
from looprules.cuda_emit.program import Program
from looprules.driver.options import Rules, TargetName, context_for
from looprules.driver.program_cache import ProgramCache
from looprules.rules.defaults import is_for_the_host, rule_list
from looprules.rules.engine.apply import apply_rules
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser import Script, one_function, parse

# The latest results of `schedule`, whose every binding was proved as it was made.
_made_by_rules: deque[PrimFunc] = deque(maxlen=16)


@overload
def schedule(
    func: PrimFunc,
    rules: Rules = ...,
    target: TargetName = ...,
    fast_math: bool | None = ...,
    *,
    tf32: bool = ...,
) -> PrimFunc: ...
@overload
def schedule(
    func: Script,
    rules: Rules = ...,
    target: TargetName = ...,
    fast_math: bool | None = ...,
    *,
    tf32: bool = ...,
) -> PrimFunc | IRModule: ...
def schedule(
    func: Script,
    rules: Rules = None,
    target: TargetName = None,
    fast_math: bool | None = None,
    *,
    tf32: bool = False,
) -> PrimFunc | IRModule:
    """Schedules a function, or each function of a module, for all values of its sizes.

    With no `rules` this always succeeds. With a list, a block that none takes is an error.
    """
    parsed, listed, context = parse(func), rule_list(rules), context_for(target, fast_math, tf32)

    def scheduled(one: PrimFunc) -> PrimFunc:
        with collector_paused():
            result = apply_rules(one, listed, context)[0].func
        if not any(map(is_bound, one.body)):
            _made_by_rules.append(result)
        return result

    if isinstance(parsed, PrimFunc):
        return scheduled(parsed)
    return IRModule({name: one if is_for_the_host(one) else scheduled(one) for name, one in parsed.items()})


def emit_cuda(func: Script, target: TargetName = None) -> Program:
    """The CUDA for a scheduled function. What is not scheduled yet gets the default rules."""
    one, context = one_function(func), context_for(target, None)
    check_hand_schedule(one)
    with collector_paused():
        return emit_program(apply_rules(one, rule_list(None), context)[0].func, context.target)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many small nodes and few cycles, so collecting meanwhile would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_hand_schedule(func: PrimFunc) -> None:
    """Looks for races among threads that arrive already bound, since no primitive may have checked them."""
    if any(map(is_bound, func.body)) and not any(func is made for made in tuple(_made_by_rules)):
        doubts = lambda: [str(claim) for claim in verify_threads(func).unknown if claim.kind == "races"]
        for doubt in ProgramCache(func).get(("races",), doubts):
            warnings.warn(f"`{func.name}` may be wrong on a GPU. It is {doubt}", stacklevel=3)
