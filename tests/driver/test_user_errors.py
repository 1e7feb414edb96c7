"""A newcomer's slips get an `lr.Error` that says what to do, or simply work."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import looprules as lr
from looprules import ops
from looprules.cli import main
from looprules.rules import ApplyDefaultSchedule, Claim, Fallback, Rule

FILL = """
{around}
@T.prim_func
def fill(Y: T.Buffer(("{extent}",))):
    for i in range(Y.shape[0]):
        Y[i] = Y[i] + 1.0
"""


@pytest.mark.parametrize(
    ("around", "extent", "expected"),
    [("m = np.ones(3)", "m", "m"), ("m = 'text'", "m + 1", "m + 1"), ("", "max", "max"), ("m = 3", "m", "3")],
)
def test_only_an_integer_around_a_function_takes_the_place_of_a_quoted_size(around, extent, expected):
    assert str(lr.parse(FILL.format(around=around, extent=extent)).params[0].shape[0]) == expected


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: lr.build(ops.softmax), "call it"),
        (lambda: lr.verify(lr.build(ops.softmax(), backend="cpu")), "pass its `.func`"),
        (lambda: lr.parse(Path("softmax.py")), "the file's text"),
        (lambda: lr.evaluate(FILL.format(around="", extent="n")), "reads `Y` before it writes it"),
        (lambda: ops.rms_norm(eps=None), "`eps` must be a number"),
        (lambda: ops.masked_softmax(scale="1"), "`scale` must be a number"),
        (lambda: ops.gelu(tanh="none"), "`tanh` must be True or False"),
    ],
)
def test_advice(mistake, advice):
    with pytest.raises(lr.Error, match=advice):
        mistake()


@pytest.mark.parametrize("blocks", ["sum", ("other",)])
def test_a_claim_names_its_blocks(blocks):
    class Careless(Rule):
        def claim(self, sch, anchor, context):
            Fallback().claim(sch, anchor, context)
            return Claim(blocks)

    with pytest.raises(lr.ScheduleError, match="a tuple of its blocks' names"):
        lr.schedule(ops.sum(4, 8), [Careless()])


def test_a_refusal_of_one_line_is_reported_once():
    class Typo(Rule):
        def claim(self, sch, anchor, context):
            sch.get_block("typo")

    assert str(lr.explain(ops.sum(4, 8), [Typo(), Fallback()])).count("has no block") == 1


def test_apply_default_schedule_takes_a_list():
    assert ApplyDefaultSchedule([Fallback()]).rules == ApplyDefaultSchedule(Fallback()).rules == [Fallback()]


def test_a_kernel_that_has_run_can_be_pickled():
    kernel, x = lr.build(ops.sum(dtype="float32"), backend="cpu"), np.ones((3, 5), "float32")
    kernel(x)
    assert pickle.loads(pickle.dumps(kernel))(x).tolist() == [5, 5, 5]


@pytest.mark.parametrize("tolerance", ["nan", "inf", "-1"])
def test_a_tolerance_is_a_finite_number(tolerance, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "any.py", f"--tolerance={tolerance}"])
    assert "finite number" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"looprules {lr.__version__}\n"
