"""Programs with loaded indices and uneven bounds, and arguments on which every order of a sum is exact."""

import textwrap

import numpy as np

import looprules as lr
from looprules.tir.host import shape_of

ITEMS, KEYS = 300, 7
BUFFERS = {
    "Key": ((ITEMS,), "int32"),
    "Wide": ((ITEMS,), "int64"),
    "Start": ((KEYS + 1,), "int32"),
    "V": ((ITEMS,), "float32"),
    "X": ((ITEMS, 8), "float32"),
    "W": ((KEYS, 8, 8), "float32"),
    "Count": ((KEYS,), "int32"),
    "S": ((KEYS,), "float32"),
    "Y": ((KEYS, 8), "float32"),
    "H": ((KEYS, 8), "float16"),
    "Flat": ((KEYS * 8,), "float32"),
    "Z": ((ITEMS, 8), "float32"),
}
# One long segment among empty ones; and segments that overlap and run backwards.
SKEWED, DISORDERED = [1, 1, 4, 290, 290, 291, 299, 299], [40, 250, 3, 200, 200, 0, 300, 100]


def program(body):
    """A function of those of `BUFFERS` that `body` indexes."""
    used = (
        f'{name}: T.Buffer({shape}, "{dtype}")'
        for name, (shape, dtype) in BUFFERS.items()
        if f"{name}[" in body
    )
    return lr.parse(
        f"@T.prim_func\ndef main({', '.join(used)}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    )


def arguments(func, starts=SKEWED):
    """Half of the keys are one, and the last does not occur."""
    rng = np.random.default_rng(0)
    keys = np.where(rng.random(ITEMS) < 0.5, 2, rng.integers(0, KEYS - 1, ITEMS))
    given = {"Key": keys, "Wide": keys, "Start": np.array(starts)}
    return [
        given.get(p.name, rng.integers(-4, 5, shape_of(p, {}))).astype(p.dtype.numpy) for p in func.params
    ]


def check_exactly(func, scheduled, *kernels, **options):
    """The schedule prints and parses, evaluates to the same bits, is proved but for data, and so do `kernels`."""
    parsed = lr.parse(scheduled.script())
    lr.assert_structural_equal(parsed, scheduled)
    unknown = lr.verify(parsed).unknown
    assert all("from data" in claim.reason and claim.kind != "races" for claim in unknown), unknown
    expected = arguments(func, **options)
    lr.evaluate(func, *expected)
    for call in (lambda *args: lr.evaluate(parsed, *args), *kernels):
        call(*(actual := arguments(func, **options)))
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


ROWS, SEGMENT = "for i, j in T.grid(300, 8):\n    ", "for i in range(Start[s], Start[s + 1]):"
SCATTERS = {
    "count": ("atomic", "for i in range(300):\n    Count[Wide[i]] += 1"),
    "float_maximum": ("atomic", "for i in range(300):\n    S[Key[i]] = T.max(S[Key[i]], V[i])"),
    "flag": ("atomic", "for i in range(300):\n    if V[i] > 3.0:\n        Count[Key[i]] = 1"),
    "last_store": ("pairwise", ROWS + "Y[Key[i], j] = X[i, j]"),
    "paged": ("pairwise", ROWS + "W[Key[i] // 2, Key[i] % 2, j] = X[i, j]"),
    "skipped_slot": (
        "pairwise",
        "for i in range(300):\n    at = Key[i] - 1\n    if at >= 0:\n"
        "        for j in range(8):\n            Y[at, j] = X[i, j]",
    ),
    "sum": ("sort", ROWS + "Y[Key[i], j] += X[i, j]"),
    "flat_sum": ("sort", ROWS + "Flat[Key[i] * 8 + j] += X[i, j]"),
    "half_sum_rounds_in_order": ("sort", ROWS + "H[Key[i], j] += T.float16(X[i, j] * 33.3)"),
    "both_ends": ("sort", "for i in range(300):\n    S[Key[i]] += V[i]\n    S[Wide[299 - i]] -= V[i]"),
    "order_matters": ("sort", "for i in range(300):\n    S[Key[i]] = V[i] - S[Key[i]]"),
}


SEGMENTS = {
    "mean": f"""
        for s, j in T.grid(7, 8):
            total = 0.0
            {SEGMENT}
                total += X[i, j]
            H[s, j] = total / 4.0""",
    "sparse_rows": f"""
        for s in range(7):
            {SEGMENT}
                weight = V[i]
                Count[s] += 1
                for j in range(8):
                    Y[s, j] += weight * X[Key[i], j]""",
    "while": """
        for s in range(7):
            i = Start[s]
            while i < Start[s + 1]:
                S[s] += V[i]
                i += 1""",
    "argmax": f"""
        for s in range(7):
            S[s] = -9.0
            Count[s] = -1
            {SEGMENT}
                if V[i] > S[s]:
                    S[s] = V[i]
                    Count[s] = i""",
}


GROUPS = {
    "product": f"""
        for s in range(7):
            {SEGMENT}
                for j, k in T.grid(8, 8):
                    Z[i, j] += X[i, k] * W[s, j, k]""",
    "running_sums": f"""
        for s in range(7):
            {SEGMENT}
                for j in range(8):
                    Y[s, j] += X[i, j]
                    Z[i, j] = Y[s, j]""",
    "scattered": f"""
        for s in range(7):
            {SEGMENT}
                Count[Key[i]] += s""",
    "centred": f"""
        for s in range(7):
            top = -9.0
            {SEGMENT}
                top = T.max(top, V[i])
            {SEGMENT}
                Z[i, 0] = V[i] - top""",
}


COUNTERS = {
    "compaction": """
        count = 0
        for i in range(300):
            if V[i] > 0.0:
                for j in range(8):
                    Z[count, j] = X[i, j]
                count += 1""",
    "counting_sort": """
        for s in range(7):
            Count[s] = s
        for i in range(300):
            key = Key[i]
            if key > 0:
                at = Count[key]
                Z[at, 0] = V[i]
                Count[key] = at + 1""",
    "lengths": """
        first = 0
        for s in range(7):
            for i in range(Key[s]):
                S[s] += V[first + i]
            first += Key[s]""",
}
GROUPED_PRODUCT = lr.parse(f"""
@T.prim_func
def main(
    Start: T.Buffer((8,), "int32"),
    X: T.Buffer((300, 64), "float16"),
    W: T.Buffer((7, 64, 64), "float16"),
    Z: T.Buffer((300, 64), "float16"),
):
    for s in range(7):
        {SEGMENT}
            for j in range(64):
                total = 0.0
                for k in range(64):
                    total += T.float32(X[i, k]) * T.float32(W[s, j, k])
                Z[i, j] = total
""")
