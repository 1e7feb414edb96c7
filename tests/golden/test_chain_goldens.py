"""Each file of tests/golden/chains holds a function, some steps, and below a marker what they make of it."""

import re
from functools import partial
from pathlib import Path

import pytest
from support.check_kernel import check_kernel

import looprules as lr

MARKER = "# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----\n"
FILES = sorted((Path(__file__).parent / "chains").glob("*.py"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path, request):
    source, _, golden = path.read_text().partition(MARKER)
    sch = lr.Schedule(func := lr.parse(source))

    def loops(position, *blocks):
        return [sch.get_loops(block)[position] for block in blocks]

    exec("\n".join(re.findall(r"^# step: (.*)$", source, re.MULTILINE)), {"sch": sch, "loops": loops})
    if request.config.getoption("--update-goldens"):
        golden = sch.func.script()
        path.write_text(f"{source.rstrip()}\n\n\n{MARKER}{golden}")

    stored = lr.parse(golden)
    lr.assert_structural_equal(sch.func, stored)
    assert lr.verify(stored).proved
    check_kernel(func, partial(lr.evaluate, stored))
    # Fallback runs the loops as they stand.
    check_kernel(func, lr.build(stored, [lr.rules.Fallback()], "sm_90", "cpu", fast_math=False))
