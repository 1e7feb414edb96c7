"""Damages the default rules' schedules in every small way. What the verifier still proves has to be right."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from looprules import ops
from looprules.analysis.verify import verify
from looprules.driver.building import build
from looprules.driver.scheduling import schedule
from looprules.errors import EmitError, VerifyError
from looprules.primitives.support.sites import find_block, find_loop
from looprules.tir.build import all_of, as_int, conjuncts
from looprules.tir.evaluator import evaluate
from looprules.tir.host import shape_of
from looprules.tir.nodes import Block, Loop
from looprules.tir.signature import buffer_params, outputs
from looprules.tir.visit import replace_buffers, statements

FUNCTIONS = {
    "short rows": lambda: ops.softmax(5, 7, "float32"),
    "rows of an odd length": lambda: ops.rms_norm(3, 301, "float32"),
    "argmax": lambda: ops.argmax(3, 200, "float32"),
    "transpose": lambda: ops.transpose(37, 70, "float32"),
}


def changes(stmt):
    if isinstance(stmt, Loop):
        yield "shorter loop", replace(stmt, extent=stmt.extent - 1)
        yield "longer loop", replace(stmt, extent=stmt.extent + 1)
        if as_int(stmt.extent) == 1:
            return
        if stmt.thread is None:
            yield "bound loop", replace(stmt, kind="thread_binding", thread="threadIdx.z")
        elif stmt.thread.startswith("threadIdx"):
            yield "rebound loop", replace(stmt, thread="blockIdx.z")
    elif isinstance(stmt, Block):
        parts = conjuncts(stmt.predicate)
        for part in parts:
            others = [other for other in parts if other is not part]
            yield "dropped predicate", replace(stmt, predicate=all_of(others))
            yield "shifted bound", replace(stmt, predicate=all_of([*others, replace(part, b=part.b - 1)]))
        if stmt.init:
            yield "dropped init", replace(stmt, init=())
        *outer, last = stmt.iters
        yield "shifted binding", replace(stmt, iters=(*outer, replace(last, value=last.value + 1)))


def mutants(func):
    for stmt in statements(func.body):
        if not isinstance(stmt, Loop | Block):
            continue
        site = find_loop(func, stmt.var) if isinstance(stmt, Loop) else find_block(func, stmt.name)
        for name, new in changes(site.stmt):
            yield name, site.replace(new)
        if site.position:
            *before, previous = site.siblings[: site.position]
            after = site.siblings[site.position + 1 :]
            yield "swapped statements", site.with_siblings((*before, site.stmt, previous, *after))
    for temp in (temp for temp in func.temps if temp.scope != "local"):
        local = replace(temp, scope="local")
        temps = tuple(local if other is temp else other for other in func.temps)
        yield "narrowed scope", replace(func, temps=temps, body=replace_buffers(func.body, {temp: local}))


def results(func, run):
    rng = np.random.default_rng(0)
    params = buffer_params(func)
    arrays = [rng.standard_normal(shape_of(param, {})).astype(param.dtype.numpy) for param in params]
    run(*arrays)
    return [array for array, param in zip(arrays, params, strict=True) if param in outputs(func)]


def assert_still_right(kind, mutant, expected):
    runs = [lambda *arrays: evaluate(mutant, *arrays)]
    if kind in ("bound loop", "rebound loop", "narrowed scope"):  # these mean nothing to the evaluator
        with suppress(EmitError):
            runs.append(build(mutant, target="sm_90", backend="cpu"))
    for run in runs:
        for got, want in zip(results(mutant, run), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6, err_msg=f"{kind}:\n{mutant}")


@pytest.mark.parametrize("case", FUNCTIONS)
def test_a_mutant_is_refuted_or_harmless(case):
    good = schedule(FUNCTIONS[case](), target="sm_90")
    assert verify(good).proved
    expected = results(good, lambda *arrays: evaluate(good, *arrays))
    refuted = set()
    for kind, mutant in mutants(good):
        try:
            report = verify(mutant)
        except VerifyError:
            refuted.add(kind)
        else:
            # A reduction without an init adds onto what its output holds, which is another valid program.
            if report.proved and kind != "dropped init":
                assert_still_right(kind, mutant, expected)
    assert refuted >= {"shorter loop", "dropped predicate", "shifted bound", "shifted binding"}
