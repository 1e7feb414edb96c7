"""The command line: in this process for what it says, and as a program for pipes and terminals."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

import looprules as lr
from looprules import ops
from looprules.cli import main
from looprules.cli.inputs import choose_values, evaluated_arguments
from looprules.cuda_emit.emit import emit_program

SCALE = """
from looprules.script import tir as T

WIDTH, dtype = 8, "float32"
raise SystemExit("a script is read, not run")

@T.prim_func
def scale(x: T.handle, factor: T.float32, y: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n, WIDTH), dtype)
    Y = T.match_buffer(y, (n, WIDTH), dtype)
    for i, j in T.grid(n, WIDTH):
        with T.block("größer"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] * T.Cast(dtype, factor) + 7
"""
SOFTMAX = ops.softmax().script()
BOTH = lr.IRModule({"softmax": ops.softmax(2, 8), "gelu": ops.gelu(2, 8)}).script()
PROGRAM = [sys.executable, "-m", "looprules"]


def gather(value, index="int32"):
    return f"""
@T.prim_func
def gather(X: T.Buffer((5, 7)), At: T.Buffer((40,), "{index}"), Y: T.Buffer((40,))):
    Row = T.alloc_buffer((40,), "{index}")
    for i in range(40):
        Row[i] = At[i]
    for i in range(40):
        at = Row[i]
        Y[i] = {value}
"""


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, capsys):
    def run(command, script, *options):
        path = tmp_path / "script.py"
        path.write_bytes(script if isinstance(script, bytes) else script.encode())
        try:
            status = main([command, str(path), *options])
        except SystemExit as stop:
            status = stop.code
        return Run(status, *capsys.readouterr())

    return run


def test_schedule_prints_what_the_library_gives(cli):
    run = cli("schedule", SOFTMAX, "--target", "sm_80", "--rule", "GeneralReduction(classic=True)")
    expected = lr.schedule(SOFTMAX, [lr.rules.GeneralReduction(classic=True)], "sm_80")
    assert (run.status, run.out.strip(), run.err) == (0, expected.script().strip(), "")


def test_a_size_plans_for_its_class_and_leaves_the_others_free(cli):
    out = cli("schedule", SOFTMAX, "--size", "length=4096").out
    assert "T.assume(length <= 4096)" in out and "T.assume(rows" not in out


def test_a_printed_schedule_is_input_to_the_other_commands(cli, monkeypatch, capsys):
    scheduled = cli("schedule", SOFTMAX, "--size", "rows=3,length=1000").out
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(scheduled.encode())))
    assert main(["run", "-", "--backend", "cpu"]) == 0
    assert "Y: ok" in capsys.readouterr().out
    assert "assumes length" in cli("emit", scheduled, "--size", "length=8").err


def test_emit(cli):
    source = cli("emit", SCALE).out
    assert source.strip() == lr.emit_cuda(SCALE).source.strip()
    record = cli("emit", SOFTMAX, "--json", "--size", "rows=5000", "--size", "length=4096").json
    assert record["launches"][0]["grid"] == [5000, 1, 1]
    assert record["launches"][0]["name"] in record["source"]


def test_explain(cli):
    assert cli("explain", SOFTMAX).out.strip() == str(lr.explain(SOFTMAX))
    record = cli(
        "explain", SOFTMAX, "--json", "--size", "rows=10,length=64", "--target", "nvidia/nvidia-a100"
    ).json
    (kernel,) = record["kernels"]
    assert (record["target"], kernel["rule"], kernel["bytes_read"]) == ("sm_80", "WarpSoftmax", 1280)
    assert kernel["plan"]["vector"] == 8 and kernel["declined"][0]["reason"]


def test_rules_are_read_as_tune_prints_them(cli):
    rules = "[GEMV(), ForBlock('größer', Elementwise(plan=RowPlan(rows=32))), Fallback()]"
    assert cli("explain", SCALE, "--json", "--rule", rules).json["kernels"][0]["plan"]["rows"] == 32
    assert (
        cli("explain", SCALE, "--json", "--rule", "GEMV", "--rule", "Fallback").json["kernels"][0]["rule"]
        == "Fallback"
    )


def test_fast_math(cli):
    wide = ops.softmax(2, 8, "float32").script()
    assert "fast_exp" in cli("schedule", wide, "--fast-math").out
    assert "fast_exp" not in cli("schedule", wide).out + cli("schedule", SOFTMAX, "--no-fast-math").out


def test_constants(cli):
    assert (
        '(n, 12), "float16"' in cli("schedule", SCALE, "--const", "dtype=float16", "--size", "WIDTH=12").out
    )
    undefined = SCALE.replace('WIDTH, dtype = 8, "float32"', 'dtype = "float32"')
    assert "(n, 12)" in cli("schedule", undefined, "--size", "WIDTH=12,n=4").out


def test_a_file_with_several_functions(cli):
    assert list(lr.parse(cli("schedule", BOTH).out)) == ["softmax", "gelu"]
    lines = cli("explain", BOTH, "--json").out.splitlines()
    assert [json.loads(line)["function"] for line in lines] == ["softmax", "gelu"]
    assert "gelu_kernel" in cli("emit", BOTH, "--func", "gelu").out


def test_verify_checks_the_loops_and_their_schedule(cli):
    record = cli("verify", SCALE, "--json").json
    assert record["proved"] and {claim["form"] for claim in record["claims"]} == {"written", "scheduled"}


def test_verify_refutes_at_the_sizes_given(cli):
    stray = SCALE.replace("X[vi, vj]", "X[2, vj]")
    run = cli("verify", stray)
    assert run.status == 1 and "it is false that" in run.err
    assert [cli("verify", stray, "--size", f"n={n}").status for n in (2, 3)] == [1, 0]


def test_verify_fails_on_an_unknown_claim_only_if_strict(cli):
    assert not cli("verify", gather("X[at, 0]"), "--json").json["proved"]
    assert cli("verify", gather("X[at, 0]"), "--strict").status == 1


def test_run(cli, backend):
    record = cli("run", SCALE, "--json", "--size", "n=5,factor=1.5", "--backend", backend.name).json
    assert record["ok"] and record["backend"] == backend.name
    assert record["sizes"] == {"n": 5, "factor": 1.5}
    assert [(output["name"], output["ok"]) for output in record["outputs"]] == [("Y", True)]


def test_run_catches_a_wrong_kernel(cli, monkeypatch):
    def miscompile(func, target):
        program = emit_program(func, target)
        return replace(program, source=program.source.replace("7.0f", "7.01f"))

    monkeypatch.setattr("looprules.driver.building.emit_program", miscompile)
    run = cli("run", SCALE, "--size", "n=5")
    assert run.status == 1 and "Y: wrong" in run.out
    assert cli("run", SCALE, "--size", "n=5", "--tolerance", "0.01").status == 0


@pytest.mark.parametrize(
    "func", [ops.cross_entropy(), ops.embedding(), ops.rms_norm_int8()], ids=lambda f: f.name
)
def test_run_chooses_sizes_and_makes_indices(cli, func):
    assert cli("run", func.script(), "--json").json["ok"]


@pytest.mark.parametrize(
    ("value", "index", "count"),
    [
        ("X[at, 0]", "int64", 5),
        ("X[0, at]", "uint8", 7),
        ("X[at, at]", "int32", 5),
        ("X[0, at + 4]", "int32", 3),
    ],
)
def test_indices_fill_the_range_that_is_safe(value, index, count):
    args, _ = evaluated_arguments(lr.parse(gather(value, index)), {}, seed=0)
    assert set(args[1].tolist()) == set(range(count))


def test_floats_are_positive_where_negative_ones_give_nan():
    _, after = evaluated_arguments(lr.parse(gather("T.log(X[at, 0])")), {}, seed=0)
    assert (after[2] < 0).all()


def test_chosen_sizes_meet_the_assumptions():
    func = lr.parse(SCALE.replace("    for i, j", "    T.assume(n % 7 == 3 and n > 500)\n    for i, j"))
    assert {var.name: value for var, value in choose_values(func, {}).items()} == {"n": 507, "factor": 0.5}


def test_bench(cli, backend):
    record = cli("bench", SCALE, "--json", "--size", "n=5", "--tune", "--backend", backend.name).json
    assert record["bytes"] == 2 * 5 * 8 * 4 and record["microseconds"] > 0
    assert cli("explain", SCALE, "--size", "n=5", "--rule", record["tuned"]["rules"]).status == 0
    assert (
        "simulates" in cli("bench", SCALE, "--size", "n=5", "--backend", backend.name).out
    ) != backend.on_gpu


@pytest.mark.parametrize(
    ("command", "script", "options", "status", "message"),
    [
        ("run", "def f(:", [], 1, "script.py: line 1"),
        ("run", "", [], 1, "no prim func"),
        ("run", b"\x80\x81\x00\xff", [], 1, "script.py: "),
        ("run", SCALE, ["--size", "m=4"], 1, "no such size; it has n, factor"),
        ("run", SCALE, ["--size", "X=4"], 1, "no such size"),
        ("run", SCALE, ["--size", "n=-1"], 1, "must be an integer from 0"),
        ("emit", SCALE, ["--size", "n=2.5"], 1, "must be an integer"),
        ("run", SCALE, ["--size", "n=many"], 2, "must be a finite number"),
        ("run", SCALE, ["--size", "4096"], 2, "expected NAME=VALUE"),
        ("run", SCALE, ["--seed", "-1"], 2, "an integer from 0"),
        ("run", SCALE, ["--const", "HEIGHT=4"], 1, "does not use that name"),
        ("run", SCALE, ["--backend", "tpu"], 1, "unknown back end"),
        ("run", gather("X[at + 9, 0]"), [], 1, "fails on every random input"),
        ("emit", SCALE, ["--target", "sm_1"], 1, "unknown target"),
        ("emit", SCALE, ["--rule", "Fastest"], 2, "there is no rule Fastest: use"),
        ("emit", SCALE, ["--rule", "RowPlan()"], 2, "is no rule"),
        ("emit", SCALE, ["--rule", "GEMV(speed=11)"], 2, "speed"),
        ("emit", SCALE, ["--rule", "GEMV(plan=os.getcwd())"], 2, "no rule, plan or literal"),
        ("emit", SCALE, ["--rule", "Matmul"], 1, "no rule takes block"),
        ("emit", BOTH, [], 1, "pick a function with --func: softmax, gelu"),
        ("emit", BOTH, ["--func", "relu"], 1, "has only softmax, gelu"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mistakes(cli, command, script, options, status, message):
    run = cli(command, script, *options)
    assert (run.status, run.out) == (status, "")
    assert message in run.err and "internal error" not in run.err


def test_a_file_that_cannot_be_read(tmp_path, capsys):
    assert main(["run", str(tmp_path / "absent.py")]) == main(["run", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("cannot read") == 2


def test_a_bug_shows_its_traceback_only_on_request(cli, monkeypatch):
    monkeypatch.setattr(lr, "explain", lambda *_, **__: 1 / 0)
    assert "internal error: ZeroDivisionError" in cli("explain", SCALE).err
    with pytest.raises(ZeroDivisionError):
        cli("explain", SCALE, "--traceback")


def test_a_pipe_gets_plain_utf8_in_any_locale():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    run = subprocess.run(
        [*PROGRAM, "schedule", "-"], input=SCALE.encode(), capture_output=True, env=environment
    )
    assert run.returncode == 0 and "größer" in run.stdout.decode() and b"\x1b" not in run.stdout


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run([*PROGRAM, "emit", "-"], input=SCALE.encode(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


@pytest.mark.parametrize(("no_colour", "highlighted"), [("", True), ("1", False)])
@pytest.mark.parametrize("command", ["schedule", "emit", "explain"])
def test_a_terminal_is_highlighted(cli, monkeypatch, command, no_colour, highlighted):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_colour)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert ("\x1b[" in cli(command, SCALE).out) == highlighted
