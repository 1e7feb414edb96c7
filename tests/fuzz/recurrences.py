"""Random scans, reducers and top-k selections under random plans: `python -m tests.fuzz.recurrences FIRST COUNT`.

Some have one comparison changed. Such a program is nearly a top-k, and must keep its own meaning.
"""

import re
import sys
from pathlib import Path
from random import Random

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from programs.recurrences import NUCLEUS, REDUCERS, SCANS, SERIAL, TOP_K, TOP_K_OF_NUMBERS, sized
from support.check_kernel import random_arguments

import looprules as lr
from looprules.rules import GeneralReduction, RowPlan, Scan, TopK, default_rules

SELECTIONS = TOP_K | TOP_K_OF_NUMBERS
COMPARISON = re.compile(r" (<=|>=|==|!=|<|>) ")


def random_plan(rng, family):
    threads = rng.choice([1, 2, 8, 32, 32, 64, 96])
    rows, vector, cluster = rng.choice([1, 2, 4]), rng.choice([1, 2, 4]), rng.choice([1, 1, 1, 2, 4])
    if family is SELECTIONS:
        hold, chunk = rng.choice(["registers", "registers", "stream"]), rng.choice([0, 0, 2, 3, 4, 16])
        return TopK(RowPlan(threads, rows, vector, hold, cluster=cluster, chunk=chunk))
    if rng.random() < 0.15:
        plan = RowPlan(min(threads, 8), 8, repeats=rng.choice([1, 3]), staged=True)
    else:
        hold, steps = rng.choice(["registers", "shared", "stream"]), rng.choice([1, 2, 3])
        plan = RowPlan(
            threads,
            rows,
            vector,
            hold,
            steps,
            cluster,
            rng.choice([1, 1, 2]),
            chunk=rng.choice([0, 0, 16, 50]),
        )
    return (GeneralReduction if family is REDUCERS else Scan)(plan)


def mutated(rng, text):
    if not (found := list(COMPARISON.finditer(text))):
        return text
    at = rng.choice(found)
    return f"{text[: at.start()]} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {text[at.end() :]}"


def check_recurrence(seed):
    """Returns the rules that took the program, or None if it has no meaning at these sizes."""
    rng = Random(seed)
    family = rng.choices([SCANS, {"nucleus": NUCLEUS}, SERIAL, REDUCERS, SELECTIONS], [8, 1, 1, 2, 8])[0]
    *declared, text = family[rng.choice(sorted(family))]
    text = mutated(rng, text) if rng.random() < 0.4 and family is not REDUCERS else text
    sizes = {"n": rng.choice([1, 2, 5, 9]), "m": rng.choice([0, 1, 2, 3, 7, 32, 33, 64, 130, 259])}
    symbolic = {
        name: sizes.pop(name) for name in ("n", "m") if rng.random() < 0.3 and "n*m" not in declared[0]
    }
    func = sized([*declared, text], K=rng.choice([1, 2, 3, 5]), **sizes)
    wanted = random_arguments(func, **symbolic)
    for array in wanted:
        array[...] = np.nan_to_num(np.round(array * 2) / 2)  # Sums are exact, and there are many ties.
    if family is SELECTIONS:
        holes = np.random.default_rng(seed).choice(
            [0, np.nan, np.inf, -np.inf], wanted[0].shape, p=[0.7] + [0.1] * 3
        )
        wanted[0] += holes.astype("float32") if rng.random() < 0.6 else 0
    got = [array.copy() for array in wanted]
    try:
        lr.evaluate(func, *wanted)
    except lr.Error:
        return None

    rules = [*([random_plan(rng, family)] if rng.random() < 0.7 else []), *default_rules()]
    target = lr.Target("sm_90", multiprocessors=rng.choice([1, None]))
    fast_math = rng.choice([None, None, False])
    explanation = lr.explain(func, rules, target, fast_math=fast_math)
    context = f"{rules[0]!r}, {symbolic}, fast_math={fast_math}\n{func.script()}"
    try:
        assert "a primitive refused" not in repr(explanation), repr(explanation)
        report = lr.verify(explanation.func)
        is_inspected = "have a NaN" in repr(explanation)  # Then data decides which nest stores a row.
        assert report.proved or is_inspected or not lr.verify(func).proved, report.unknown
        lr.build(func, rules, target, "cpu", fast_math)(*got)
        for ours, theirs in zip(got, wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    except Exception as error:
        error.add_note(context)
        raise
    return {type(kernel.rule).__name__ for kernel in explanation.kernels}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        try:
            check_recurrence(number)
        except Exception as error:
            print(
                f"FAULT {number}: {type(error).__name__}: {str(error)[:900]}",
                *getattr(error, "__notes__", ()),
                flush=True,
            )
