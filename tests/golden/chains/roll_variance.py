# step: sch.roll(loops(-1, "total", "squares"), 4)
@T.prim_func
def main(
    X: T.Buffer((6, 10), "float32"),
    Total: T.Buffer((6,), "float32"),
    Squares: T.Buffer((6,), "float32"),
):
    for li, lj in T.grid(6, 10):
        with T.block("total"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Total[i] = 0.0
            Total[i] = Total[i] + X[i, j]
    for li, lj in T.grid(6, 10):
        with T.block("squares"):
            i, j = T.axis.remap("SR", [li, lj])
            with T.init():
                Squares[i] = 0.0
            Squares[i] = Squares[i] + (X[i, j] - Total[i] / 10.0) * (X[i, j] - Total[i] / 10.0)


# ---- after the steps; refresh with `pytest tests/golden --update-goldens` ----
@T.prim_func
def main(
    X: T.Buffer((6, 10), "float32"),
    Total: T.Buffer((6,), "float32"),
    Squares: T.Buffer((6,), "float32"),
):
    Total_operand = T.alloc_buffer((3, 6, 4), "float32")
    Total_step = T.alloc_buffer((3, 6), "float32")
    Total_shift = T.alloc_buffer((6,), "float32")
    Total_repair = T.alloc_buffer((3, 6), "float32")
    Total_repair_1 = T.alloc_buffer((3, 6), "float32")
    Squares_basis = T.alloc_buffer((6,), "float32")
    Squares_basis_1 = T.alloc_buffer((6,), "float32")
    Squares_step = T.alloc_buffer((3, 6), "float32")
    Squares_step_1 = T.alloc_buffer((3, 6), "float32")
    Squares_step_2 = T.alloc_buffer((3, 6), "float32")
    for i in range(6):
        with T.block("total_init"):
            i_1 = T.axis.spatial(6, i)
            Total_shift[i_1] = 0.0
            Total[i_1] = 0.0
    for i in range(6):
        with T.block("squares_init"):
            i_1 = T.axis.spatial(6, i)
            Squares[i_1] = 0.0
            Squares_basis[i_1] = 0.0
            Squares_basis_1[i_1] = 0.0
    for step in range(3):
        for i, j in T.grid(6, 4):
            with T.block("total_operand"):
                vstep, i_1, vj = T.axis.remap("SSS", [step, i, j])
                Total_operand[vstep, i_1, vj] = T.if_then_else(
                    vstep * 4 + vj < 10, X[i_1, vstep * 4 + vj], 0.0
                )
        for i, j in T.grid(6, 4):
            with T.block("total"):
                vstep, i_1, vj = T.axis.remap("SSR", [step, i, j])
                with T.init():
                    Total_step[vstep, i_1] = 0.0
                Total_step[vstep, i_1] = Total_step[vstep, i_1] + Total_operand[vstep, i_1, vj]
        for i in range(6):
            with T.block("total_repair"):
                vstep, i_1 = T.axis.remap("SS", [step, i])
                Total_repair[vstep, i_1] = (Total[i_1] + Total_step[vstep, i_1]) * (
                    10.0 / T.Cast("float32", T.min(vstep * 4 + 4, 10))
                ) / 10.0 + -1.0 * Total_shift[i_1]
                Total_repair_1[vstep, i_1] = 0.5 * (
                    (
                        (Total[i_1] + Total_step[vstep, i_1])
                        * (10.0 / T.Cast("float32", T.min(vstep * 4 + 4, 10)))
                        / 10.0
                        + -1.0 * Total_shift[i_1]
                    )
                    * (
                        (Total[i_1] + Total_step[vstep, i_1])
                        * (10.0 / T.Cast("float32", T.min(vstep * 4 + 4, 10)))
                        / 10.0
                        + -1.0 * Total_shift[i_1]
                    )
                )
                Total_shift[i_1] = (
                    (Total[i_1] + Total_step[vstep, i_1])
                    * (10.0 / T.Cast("float32", T.min(vstep * 4 + 4, 10)))
                    / 10.0
                )
                Total[i_1] = Total[i_1] + Total_step[vstep, i_1]
        for i, j in T.grid(6, 4):
            with T.block("squares"):
                vstep, i_1, vj = T.axis.remap("SSR", [step, i, j])
                with T.init():
                    Squares_step[vstep, i_1] = 0.0
                    Squares_step_1[vstep, i_1] = 0.0
                    Squares_step_2[vstep, i_1] = 0.0
                Squares_step[vstep, i_1] = Squares_step[vstep, i_1] + T.if_then_else(
                    vstep * 4 + vj < 10,
                    (Total_operand[vstep, i_1, vj] - Total_shift[i_1])
                    * (Total_operand[vstep, i_1, vj] - Total_shift[i_1]),
                    0.0,
                )
                Squares_step_1[vstep, i_1] = Squares_step_1[vstep, i_1] + T.if_then_else(
                    vstep * 4 + vj < 10, -2.0 * (Total_operand[vstep, i_1, vj] + -1.0 * Total_shift[i_1]), 0.0
                )
                Squares_step_2[vstep, i_1] = Squares_step_2[vstep, i_1] + T.if_then_else(
                    vstep * 4 + vj < 10, 2.0, 0.0
                )
        for i in range(6):
            with T.block("squares_carry"):
                vstep, i_1 = T.axis.remap("RS", [step, i])
                Squares[i_1] = (
                    Squares[i_1]
                    + Squares_basis[i_1] * Total_repair[vstep, i_1]
                    + Squares_basis_1[i_1] * Total_repair_1[vstep, i_1]
                    + Squares_step[vstep, i_1]
                )
                Squares_basis[i_1] = (
                    Squares_basis[i_1]
                    + Squares_basis_1[i_1] * Total_repair[vstep, i_1]
                    + Squares_step_1[vstep, i_1]
                )
                Squares_basis_1[i_1] = Squares_basis_1[i_1] + Squares_step_2[vstep, i_1]
