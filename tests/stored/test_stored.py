"""What users store still opens. The files here are as a release wrote them: add to them, never refresh."""

import json
import pickle
from pathlib import Path

import pytest
from support.check_kernel import check_kernel

import looprules as lr

FILES = sorted(Path(__file__).parent.glob("*.json"))
PICKLES = sorted(Path(__file__).parent.glob("*.pickle"))


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def stored(request):
    return json.loads(request.param.read_text())


def check(stored, scheduled):
    assert scheduled.is_scheduled
    check_kernel(lr.parse(stored["function"]), lr.build(scheduled, target="sm_90", backend="cpu"))


def test_printed_ir_runs(stored):
    check(stored, lr.parse(stored["scheduled"]))


def test_a_trace_replays_from_json_and_from_python(stored):
    from_json, from_python = (lr.Schedule(lr.parse(stored["function"])) for _ in range(2))
    lr.Trace.from_json(stored["trace_json"]).apply_to_schedule(from_json)
    exec(stored["trace_python"], {"sch": from_python})
    lr.assert_structural_equal(from_json.func, from_python.func)
    check(stored, from_json.func)


def test_rules_with_their_plans_schedule(stored):
    rules = eval(stored["rules"], {name: getattr(lr.rules, name) for name in lr.rules.__all__})
    check(stored, lr.schedule(stored["function"], rules, "sm_90"))


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: path.stem)
def test_a_pickled_kernel_runs(path):
    kernel = pickle.loads(path.read_bytes())
    check_kernel(kernel.func, kernel, rows=3, length=77)
    again = pickle.loads(pickle.dumps(kernel))
    check_kernel(again.func, again, rows=3, length=77)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("rounded_terms", "merge_max_sum"),
        ("nan_as_unset", "order_ties"),
        ("compared_quotient", "approximate"),
    ],
)
def test_a_step_that_changes_values_replays_with_a_warning(name, step):
    stored = json.loads((Path(__file__).parent / "changing_values" / f"v1_{name}.json").read_text())
    sch = lr.Schedule(lr.parse(stored["function"]))
    with pytest.warns(UserWarning, match=rf"step \d+ of the trace, `.*sch\.{step}\(") as caught:
        lr.Trace.from_json(stored["trace_json"]).apply_to_schedule(sch)
    assert len(caught) == 1 and lr.verify(sch.func).proved
    check(stored, sch.func)  # on data where the change does not show
