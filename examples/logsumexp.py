"""From loops to a checked kernel: the log-sum-exp of each row of a matrix."""

import numpy as np

import looprules as lr
from looprules.script import tir as T


@T.prim_func
def logsumexp(x: T.handle, out: T.handle):
    rows, length = T.int32(), T.int32()
    X = T.match_buffer(x, (rows, length), "float32")
    Out = T.match_buffer(out, (rows,), "float32")
    Top = T.alloc_buffer((rows,), "float32")
    Total = T.alloc_buffer((rows,), "float32")

    for i, k in T.grid(rows, length):
        with T.block("top"):
            row, column = T.axis.remap("SR", [i, k])
            with T.init():
                Top[row] = T.min_value("float32")
            Top[row] = T.max(Top[row], X[row, column])

    for i, k in T.grid(rows, length):
        with T.block("total"):
            row, column = T.axis.remap("SR", [i, k])
            with T.init():
                Total[row] = 0.0
            Total[row] += T.exp(X[row, column] - Top[row])

    for i in range(rows):
        with T.block("log"):
            row = T.axis.spatial(rows, i)
            Out[row] = Top[row] + T.log(Total[row])


def show(title: str, text: object) -> None:
    print(f"\n===== {title} =====\n\n{str(text).strip()}")


def main() -> None:
    x = np.random.default_rng(0).normal(scale=10, size=(1024, 4096)).astype("float32")
    kernel = lr.build(logsumexp)
    # `build` plans for the class of sizes that it is called with; the IR states that class in T.assume.
    program = kernel.compile_for(x)

    show("The loops as written", logsumexp.script())
    show("The scheduled IR", program.func.script())
    show("The CUDA", program.source)

    out = kernel(x)
    expected = np.logaddexp.reduce(x.astype("float64"), axis=1)
    np.testing.assert_allclose(out, expected, rtol=1e-5)

    if kernel.backend.on_gpu:
        device = f"the GPU ({program.target.arch}, {kernel.backend.name}) in {kernel.time(x) * 1e6:.1f} us"
    else:
        device = "the CPU, which simulates that CUDA where there is no GPU to use"
    show("The run", f"{x.shape} -> {out.shape} ran on {device}.")
    print(f"It matches NumPy in float64: the largest error is {np.abs(out - expected).max():.1e}.")


if __name__ == "__main__":
    main()
