"""Each file of tests/golden/ir holds a function and, below a marker, what some rules make of it."""

import re
from functools import partial
from pathlib import Path

import pytest
from support.check_kernel import check_kernel

import looprules as lr

MARKER = "# ---- scheduled; refresh with `pytest tests/golden --update-goldens` ----\n"
FILES = sorted((Path(__file__).parent / "ir").glob("*.py"))
GRADIENT_MARKER = MARKER.replace("scheduled", "backward")
GRADIENTS = sorted((Path(__file__).parent / "gradients").glob("*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path, request):
    source, _, golden = path.read_text().partition(MARKER)
    options = dict(re.findall(r"^# (rules|target|sizes|unproved): (.*)$", source, re.MULTILINE))
    rules, target = eval(options["rules"], dict(vars(lr.rules))), options.get("target", "sm_90")
    sizes = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", options.get("sizes", ""))}
    func = lr.parse(source)
    scheduled = lr.schedule(func, rules, target)
    if request.config.getoption("--update-goldens"):
        golden = scheduled.script()
        path.write_text(f"{source.rstrip()}\n\n\n{MARKER}{golden}")

    stored = lr.parse(golden)
    lr.assert_structural_equal(scheduled, stored)
    reason = options.get("unproved")  # what the claims that loaded values decide must say
    assert all(reason and reason in claim.reason for claim in lr.verify(stored).unknown)
    check_kernel(func, partial(lr.evaluate, stored), **sizes)
    check_kernel(func, lr.build(stored, target=target, backend="cpu"), **sizes)


@pytest.mark.parametrize("path", GRADIENTS, ids=lambda path: path.stem)
def test_golden_gradient(path, request):
    source, _, golden = path.read_text().partition(GRADIENT_MARKER)
    backward = lr.grad(source)
    if request.config.getoption("--update-goldens"):
        golden = backward.script()
        path.write_text(f"{source.rstrip()}\n\n\n{GRADIENT_MARKER}{golden}")
    lr.assert_structural_equal(backward, lr.parse(golden))
