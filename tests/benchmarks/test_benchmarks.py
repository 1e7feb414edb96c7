"""The benchmark's references agree with its prim funcs, and its harness survives and reports failures."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import report, results
from looprules.tir.evaluator import evaluate

# A fresh process, because the harness forks.
FAULTY_RUN = """
import os
from benchmarks import harness, memory
from benchmarks.contenders import COPY, EAGER, Contender

def faulty(name, launch):
    return Contender(name, lambda case, device: lambda inputs, outputs: lambda: launch(outputs))

contenders = [
    faulty("dies", lambda outputs: os._exit(1)),
    faulty("raises", lambda outputs: 1 / 0),
    faulty("idle", lambda outputs: outputs),
    EAGER,
    *COPY,
]
options = harness.option_parser("", budget=600).parse_args()
harness.run("memory", harness.select(memory.CASES, options), lambda case: contenders, options)
"""


def test_each_case_computes_what_its_reference_does():
    pytest.importorskip("torch")
    from benchmarks import convolutions, memory, one_pass
    from benchmarks.case import poison
    from benchmarks.contenders import kernel_argument

    tiny = {"batch": 2, "side": 6, "channels": 3, "filters": 2, "groups": 2}
    layers = [replace(case, sizes=tiny) for case in convolutions.CASES[::7]]
    for case in (case.shrunk() for case in (*memory.CASES, *one_pass.CASES[::3], *layers)):
        inputs, outputs = case.inputs("cpu"), case.outputs("cpu")
        poison(outputs)
        assert case.mismatch(inputs, outputs), case.name
        evaluate(case.func, *map(kernel_argument, [*inputs, *outputs]))
        assert case.mismatch(inputs, outputs) is None, case.name


def test_a_failure_costs_only_its_own_trial(tmp_path):
    pytest.importorskip("torch")
    options = ["--device=cpu", "--jobs=1", "--only=^rms_norm 8x", f"--json={tmp_path / 'run.json'}"]
    subprocess.run([sys.executable, "-c", FAULTY_RUN, *options], check=True, cwd=Path(__file__).parents[2])
    record = json.loads((tmp_path / "run.json").read_text())
    assert [line.split(": ", 1)[1] for line in results.problems(record)] == [
        "the process died",
        "ZeroDivisionError: division by zero",
        "72 of 72 elements of Y are wrong",
    ]
    assert all(results.best(row, name) for row in record["cases"] for name in ("eager", "copy"))


def row(name, tags, **times):
    measured = {key.replace("_", "/"): {"us": us, "bytes": 2**28} for key, us in times.items()}
    return {"name": name, "tags": tags, "bytes": 2**28, "results": measured}


def test_the_summary_takes_the_best_right_peer():
    a = row("a", ["reference"], looprules=10, copy=9, eager=50, compile_default=60, compile_max=40, dlight=1)
    a["results"]["dlight"]["wrong"] = "all of it"
    b = row("b", ["reference"], looprules=10, copy=7, eager=10, dlight=30)
    summary, table = report.memory_report([a, b, row("c", ["reference"], copy=9)])
    assert table[1] == ["a", "268.4", "10.0", "9.0", "50.0", "40.0", "wrong", "90%", "4.00"]
    assert (
        summary[1][2]
        == "2.00\N{MULTIPLICATION SIGN} by geometric mean, 1.00\N{MULTIPLICATION SIGN} at worst, with 2 of 3 measured"
    )
    assert summary[-1][2] == "80% at the median, 70% at worst, with 2 of 3 measured"


def test_the_sweep_is_summarised_and_plotted(tmp_path):
    pytest.importorskip("matplotlib")
    cases = [
        row("softmax 4096", ["softmax", "long"], looprules=10, copy=1, compile_max=20),
        row("softmax 1", ["softmax"], looprules=10, copy=8),
        row("softmax 1 symbolic", ["softmax", "symbolic"], looprules=16, copy=8),
    ]
    record = {"card": "A card", "cases": cases}
    summary, table = report.sweep_report(cases)
    assert table[1:] == [["1", "10.0", "80%", "50%", "-"], ["4096", "10.0", "10%", "-", "2.00"]]
    assert summary[1] == ["Softmax", "80%", "50%", "10%", "-"]
    report.plot_sweep(record, tmp_path / "sweep.svg")
    assert "A card" in (tmp_path / "sweep.svg").read_text()
