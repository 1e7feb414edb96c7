"""The recurrences and selections that `looprules.ops` lacks, as a user would write them."""

# TVMScript is not typed Python.
# mypy: disable-error-code="valid-type, no-untyped-def"

from looprules.script import tir as T
from looprules.tir.nodes import PrimFunc


def column_cumsum(length: int, columns: int) -> PrimFunc:
    @T.prim_func
    def column_cumsum(X: T.Buffer((length, columns)), Y: T.Buffer((length, columns))):
        for j in range(columns):
            Y[0, j] = X[0, j]
            for i in range(1, length):
                Y[i, j] = Y[i - 1, j] + X[i, j]

    return column_cumsum


def sample(rows: int, length: int) -> PrimFunc:
    @T.prim_func
    def sample(X: T.Buffer((rows, length)), U: T.Buffer((rows,)), Token: T.Buffer((rows,), "int64")):
        for i in range(rows):
            top = T.float32("-inf")
            for j in range(length):
                top = T.max(top, X[i, j])
            total = 0.0
            for j in range(length):
                total += T.exp(X[i, j] - top)
            mass = 0.0
            below = 0
            for j in range(length):
                mass += T.exp(X[i, j] - top) / total
                if mass < U[i]:
                    below += 1
            Token[i] = below

    return sample


def gated_recurrence(batch: int, length: int, width: int) -> PrimFunc:
    shape = (batch, length, width)

    @T.prim_func
    def gated_recurrence(Gate: T.Buffer(shape), X: T.Buffer(shape), Y: T.Buffer(shape)):
        for b, d in T.grid(batch, width):
            h = 0.0
            for t in range(length):
                h = Gate[b, t, d] * h + X[b, t, d]
                Y[b, t, d] = h

    return gated_recurrence


def selective_scan(batch: int, length: int, width: int, state: int) -> PrimFunc:
    wide, narrow = (batch, length, width), (batch, length, state)

    @T.prim_func
    def selective_scan(
        X: T.Buffer(wide),
        Gate: T.Buffer(wide),
        A: T.Buffer((width, state)),
        B: T.Buffer(narrow),
        C: T.Buffer(narrow),
        Y: T.Buffer(wide),
    ):
        for b, d in T.grid(batch, width):
            h = T.alloc_buffer((state,), scope="local")
            for n in range(state):
                h[n] = 0.0
            for t in range(length):
                y = 0.0
                for n in range(state):
                    h[n] = T.exp(Gate[b, t, d] * A[d, n]) * h[n] + Gate[b, t, d] * B[b, t, n] * X[b, t, d]
                    y += h[n] * C[b, t, n]
                Y[b, t, d] = y

    return selective_scan


def welford(rows: int, length: int) -> PrimFunc:
    @T.prim_func
    def welford(X: T.Buffer((rows, length)), Var: T.Buffer((rows,)), Mean: T.Buffer((rows,))):
        for i in range(rows):
            mean = 0.0
            squares = 0.0
            for j in range(length):
                delta = X[i, j] - mean
                mean += delta / T.float32(j + 1)
                squares += delta * (X[i, j] - mean)
            Var[i] = squares / length
            Mean[i] = mean

    return welford


def margin(rows: int, length: int) -> PrimFunc:
    @T.prim_func
    def margin(X: T.Buffer((rows, length)), Y: T.Buffer((rows,))):
        for i in range(rows):
            best = T.float32("-inf")
            second = T.float32("-inf")
            for j in range(length):
                if X[i, j] > best:
                    second = best
                    best = X[i, j]
                elif X[i, j] > second:
                    second = X[i, j]
            Y[i] = best - second

    return margin


def last_hit(rows: int, length: int) -> PrimFunc:
    @T.prim_func
    def last_hit(X: T.Buffer((rows, length)), At: T.Buffer((rows,), "int64")):
        for i in range(rows):
            At[i] = -1
            for j in range(length):
                if X[i, j] > 2.0:
                    At[i] = j

    return last_hit


def repeated_argmax(rows: int, length: int, k: int) -> PrimFunc:
    @T.prim_func
    def repeated_argmax(
        X: T.Buffer((rows, length)), Best: T.Buffer((rows, k)), At: T.Buffer((rows, k), "int64")
    ):
        for i in range(rows):
            left = T.alloc_buffer((length,), scope="local")
            for j in range(length):
                left[j] = X[i, j]
            for r in range(k):
                best = T.float32("-inf")
                at = 0
                for j in range(length):
                    if left[j] > best:
                        best = left[j]
                        at = j
                Best[i, r] = best
                At[i, r] = at
                left[at] = T.float32("-inf")

    return repeated_argmax


def first_hit(rows: int, length: int) -> PrimFunc:
    @T.prim_func
    def first_hit(X: T.Buffer((rows, length)), At: T.Buffer((rows,), "int64")):
        for i in range(rows):
            found = False
            At[i] = 0
            for j in range(length):
                if not found and X[i, j] > 2.0:
                    At[i] = j
                    found = True

    return first_hit
