"""Proves a function free of the faults that a wrong schedule would bring in, from its text alone.

It walks a function with its own `events`, not with the `accesses` that primitives go by, so that one mistake
cannot both make a wrong schedule and pass it.

Read `report` and `model/`, then the checks: `bounds` with `call_bounds`, `coverage`, `races` and `initialization`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from looprules.analysis.verify.bounds import bounds_claims
from looprules.analysis.verify.coverage import coverage_claims
from looprules.analysis.verify.initialization import gap_in, output_claims, read_claims
from looprules.analysis.verify.model.events import Events
from looprules.analysis.verify.model.single_valued import definitions
from looprules.analysis.verify.races import race_claims
from looprules.analysis.verify.report import Obligation, Report
from looprules.errors import VerifyError
from looprules.tir.nodes import Buffer, PrimFunc
from looprules.tir.parser import Script, one_function

__all__ = ["Obligation", "Report", "verify"]


def verify(func: Script) -> Report:
    """Checks bounds, coverage, races and the reads of temporaries, for all sizes that `func` accepts.

    Raises `VerifyError`, with a witness, at the first claim that is false.
    """
    func = one_function(func)
    return _report(func, _claims(Events(func)))


def verify_threads(func: PrimFunc) -> Report:
    """Only the claims that binding loops to threads can break: races, and reads of local and shared memory."""
    events = Events(func)
    fixed, private = definitions(events), [buffer for buffer in events.by_buffer if buffer.scope != "global"]
    return _report(func, chain(race_claims(events, fixed), read_claims(events, private, fixed)))


def why_partly_written(func: PrimFunc, position: int) -> str | None:
    """None if `func` is proved to write every element of its parameter at `position`."""
    output = func.params[position]
    assert isinstance(output, Buffer)
    if (gap := gap_in(output, Events(func))) is None:
        return None
    return f"{'writes' if gap.status == 'refuted' else 'may write'} only a part of it"


def _claims(events: Events) -> Iterator[Obligation]:
    yield from bounds_claims(events)
    yield from coverage_claims(events)
    fixed = definitions(events)
    yield from race_claims(events, fixed)
    yield from read_claims(events, events.by_buffer, fixed)
    yield from output_claims(events)


def _report(func: PrimFunc, claims: Iterable[Obligation]) -> Report:
    checked = []
    for claim in claims:
        if claim.status == "refuted":
            raise VerifyError(f"in `{func.name}`, it is false that {claim.text}.\n\n{claim.reason}")
        checked.append(claim)
    return Report(func.name, tuple(checked))
