"""`looprules run` on a user's own arrays."""

import numpy as np
import pytest

from looprules.cli import main
from looprules.tir.dtypes import DType

SCRIPT = """
@T.prim_func
def take(X: T.Buffer(("n",), "bfloat16"), At: T.Buffer(("m",), "int32"), scale: T.float32,
         file: T.Buffer(("m",), "bfloat16"), Twice: T.Buffer(("m",), "int32")):
    for i in range(At.shape[0]):
        file[i] = X[At[i]] * scale
        Twice[i] = 2 * At[i]
"""
X, AT = np.array([1, 2, 3], DType.BFLOAT16.numpy), np.array([2, 0, 2, 1])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "take.py").write_text(SCRIPT)
    (tmp_path / "text.npy").write_text("1, 2, 3")
    np.save("x.npy", X)
    np.save("at.npy", AT.astype(">i8"))
    np.savez("named.npz", At=AT, X=X.astype("float64"), scale=2.0, notes=0)
    np.savez_compressed("ordered.npz", X, AT)
    np.save("tenths.npy", np.array([0.1]))
    np.save("objects.npy", np.array([None]))
    np.save("far.npy", AT + 5)
    np.save("square.npy", np.zeros((2, 2)))
    return lambda options: (
        main(["run", "take.py", "--backend", "cpu", *options.split()]),
        capsys.readouterr(),
    )


@pytest.mark.parametrize(
    "inputs",
    [
        "--input named.npz",
        "--input ordered.npz --size scale=2",
        "--input at.npy --input X=x.npy --size scale=2",
        "--input X=named.npz --input At=named.npz --size scale=2",
    ],
)
def test_inputs_are_read_and_outputs_saved(run, inputs):
    status, said = run(f"{inputs} --save all.npz --save Twice=twice.npy")
    assert status == 0 and "n=3" in said.out and "m=4" in said.out and "random" not in said.err
    assert np.load("all.npz")["file"].tolist() == [6, 2, 6, 4]
    assert np.load("all.npz")["Twice"].tolist() == np.load("twice.npy").tolist() == [4, 0, 4, 2]


def test_an_input_that_is_left_out_is_random(run):
    status, said = run("--input X=x.npy --size m=4")
    assert status == 0 and "no --input gives At" in said.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input text.npy", "no whole .npy or .npz file"),
        ("--input objects.npy", "no whole .npy or .npz file"),
        ("--input absent.npy", "No such file"),
        ("--input tenths.npy", "`X` must be bfloat16, which cannot hold the float64 values"),
        ("--input square.npy", "must have rank 1"),
        ("--input Z=x.npy", "the parameters of `take` are X, At"),
        ("--input named.npz --input X=x.npy", "`X` is given twice"),
        ("--input named.npz --size n=9", "must have shape"),
        ("--input x.npy --input far.npy", "fails on these inputs"),
        ("--input x.npy --save Twice=x.npy", "would overwrite an input"),
        ("--save one.npy", "holds one array"),
        ("--save X=one.npy", "the outputs of `take` are file, Twice"),
        ("--save absent/out.npz", "a folder that exists"),
    ],
)
def test_mistakes(run, options, message):
    status, said = run(options)
    assert status == 1 and message in said.err
