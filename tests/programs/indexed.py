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


def check_exactly(func, scheduled, *, run=False, **options):
    """The schedule prints and parses, evaluates to the same bits, is proved but for data, and perhaps runs."""
    parsed = lr.parse(scheduled.script())
    lr.assert_structural_equal(parsed, scheduled)
    unknown = lr.verify(parsed).unknown
    assert all("from data" in claim.reason and claim.kind != "races" for claim in unknown), unknown
    expected = arguments(func, **options)
    lr.evaluate(func, *expected)
    runs = [lambda *args: lr.evaluate(parsed, *args)]
    for call in runs + ([lr.build(scheduled, target="sm_90", backend="cpu")] if run else []):
        call(*(actual := arguments(func, **options)))
        for got, wanted in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(got, wanted)
