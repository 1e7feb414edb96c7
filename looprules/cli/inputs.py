"""Random arguments that a function accepts, with indices that stay inside the arrays they index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from looprules.analysis.arith.facts import Facts
from looprules.cli.job import check_decided_assumptions
from looprules.errors import ArgumentError, Error, EvaluationError
from looprules.tir.arguments import ArrayType, Parameters
from looprules.tir.evaluator import evaluate
from looprules.tir.host import Values, host_int, shape_of
from looprules.tir.literals import Number
from looprules.tir.nodes import Binary, Block, Buffer, Expr, Let, Loop, PrimFunc, Store, Var
from looprules.tir.signature import buffer_params, sizes, stride_symbols, symbols
from looprules.tir.visit import buffers_read, loads, statements, stores, subexprs, variables

# The sizes that nobody gave multiply to about this, and none is much above the other number.
_ELEMENTS, _LARGEST_SIZE = 1 << 18, 128
# Plain integers stay below this, so that sums of their products fit.
_SMALL = 64
# A try makes floats positive, for roots and logarithms, and divides the range of indices, for offsets.
_TRIES = ((False, 1), (True, 1), (True, 2), (True, 8), (True, 1 << 62))

# The user's own arguments, by parameter.
Own: TypeAlias = Mapping[Buffer | Var, Any]


def implied_values(func: PrimFunc, given: Values, own: Own) -> dict[Var, Number]:
    """`given`, the scalars in `own`, and the sizes that its arrays decide."""
    parameters = Parameters(func)
    values = {**{var: x for var, x in own.items() if isinstance(var, Var)}, **given}
    arrays = {
        buffer: parameters.check_array(buffer, ArrayType(array.shape, buffer.dtype))
        for buffer, array in own.items()
        if isinstance(buffer, Buffer)
    }
    with suppress(ArgumentError):  # The others are ours to choose.
        parameters.solve_sizes(arrays, values)
    for buffer, array in arrays.items():
        is_decided = all(var in values for extent in buffer.shape for var in variables(extent))
        if is_decided and (shape := shape_of(buffer, values)) != array.shape:
            raise parameters.error(buffer, f"must have shape {shape}, got {array.shape}")
    return values


def choose_values(func: PrimFunc, given: Values) -> dict[Var, Number]:
    """`given`, and a value within the function's assumptions for each other size and scalar parameter."""
    values, facts = dict(given), Facts.of(func)
    strides = stride_symbols(func)  # The arrays decide those.
    missing = [size for size in sizes(func) if size not in given and size not in strides]
    usual = min(round(_ELEMENTS ** (1 / max(len(missing), 1))), _LARGEST_SIZE)
    for var in symbols(func):
        if var in values or var in strides:
            continue
        if var in missing:
            # Sizes differ, since a square hides a mix-up of axes.
            tries: list[Number] = [usual + missing.index(var) * (8 if usual > 16 else 1)]
        else:
            tries = [0.5 if var.dtype.is_float else 1]
        if var.dtype.is_index:
            low, high = facts.bounds(var)
            tries += [*(1 << power for power in range(3, 21)), *range(low or 0, (low or 0) + 1024), high or 0]
        values[var] = _first_allowed(func, values, var, tries)
    return values


def _first_allowed(func: PrimFunc, values: Values, var: Var, tries: Sequence[Number]) -> Number:
    for value in tries:
        with suppress(ArgumentError):
            check_decided_assumptions(func, {**values, var: value})
            return value
    raise Error(f"found no `{var.name}` that `{func.name}` accepts: give one with --size {var.name}=...")


def evaluated_arguments(
    func: PrimFunc, values: Values, seed: int, own: Own | None = None
) -> tuple[list[Any], list[Any]]:
    """Every argument before a call, and after `evaluate`. Outputs start random, so a missed store shows."""
    written = Parameters(func).written
    found: list[tuple[int, list[Any], list[Any]]] = []
    first_error = None
    for args in _tries(func, values, seed, own or {}):
        after = [arg.copy() if i in written else arg for i, arg in enumerate(args)]
        try:
            evaluate(func, *after)
        except EvaluationError as error:
            first_error = first_error or error
            continue
        # A NaN equals a NaN, so it checks little.
        nans = sum(int(np.count_nonzero(after[i] != after[i])) for i in written)
        found.append((nans, args, after))
        if not nans or len(found) == 2:
            break
    if not found:
        tried = "these inputs" if own else "every random input tried"
        raise EvaluationError(f"`{func.name}` fails on {tried}: {first_error}")
    return min(found, key=lambda entry: entry[0])[1:]


def safe_arguments(func: PrimFunc, values: Values, seed: int, own: Own | None = None) -> list[Any]:
    """Every argument of a call. The evaluator, which is slow, tries them only if data decides an index."""
    if _Uses(func, values).limits:
        return evaluated_arguments(func, values, seed, own)[0]
    return next(_tries(func, values, seed, own or {}))


def random_inputs(func: PrimFunc, own: Own) -> list[Buffer]:
    """The arrays that the function reads and the user did not give."""
    read = buffers_read(func.body)
    passed = func.params[: Parameters(func).required]
    return [buffer for buffer in read if buffer in passed and buffer not in own]


def _tries(func: PrimFunc, values: Values, seed: int, own: Own) -> Iterator[list[Any]]:
    uses, inputs = _Uses(func, values), random_inputs(func, own)
    for positive, narrowing in _TRIES if inputs else _TRIES[:1]:
        rng, arguments = np.random.default_rng(seed), {**own}
        for buffer in (buffer for buffer in buffer_params(func) if buffer not in own):
            arguments[buffer] = _random(rng, buffer, uses, positive, narrowing)
            if own and buffer not in inputs:  # What is left of an output may be saved, and is no result.
                arguments[buffer][...] = 0
        yield [values[param] if isinstance(param, Var) else arguments[param] for param in func.params]


def _random(rng: np.random.Generator, buffer: Buffer, uses: _Uses, positive: bool, narrowing: int) -> Any:
    shape, dtype = shape_of(buffer, uses.values), buffer.dtype
    if min(shape, default=0) < 0:
        raise Error(f"these sizes give `{buffer.name}` the shape {shape}: choose others with --size")
    if dtype.is_float:
        real = np.float64 if dtype.bits == 64 else np.float32
        data = rng.random(shape, real) * 0.9 + 0.05 if positive else rng.standard_normal(shape, real)
        return np.asarray(data).astype(dtype.numpy)
    low, high = int(dtype.lowest), int(dtype.highest)
    if buffer in uses.limits:
        low, high = 0, min(max(uses.limits[buffer] // narrowing - 1, 0), high)
    elif dtype.bits > 8 and buffer not in uses.packed:
        low, high = 1, _SMALL
    elif positive and dtype.is_integer:
        low = 1  # It may be a divisor.
    return rng.integers(low, high, shape, dtype.numpy, endpoint=True)


class _Uses:
    """What a function does with the values in its buffers, through locals, loops and temporaries.

    `limits` has the least extent that a buffer's values help to index; the bits of those in `packed` are fields.
    """

    def __init__(self, func: PrimFunc, values: Values) -> None:
        self.values = values
        self._sources: dict[Var | Buffer, set[Buffer]] = {}
        for stmt in statements(func.body):
            match stmt:
                case Let(var=var, value=expr) | Loop(var=var, extent=expr):
                    self._sources[var] = self._sources_of(expr)
                case Block():
                    self._sources |= {it.var: self._sources_of(it.value) for it in stmt.iters}
                case Store():
                    self._sources.setdefault(stmt.buffer, set()).update(self._sources_of(stmt.value))
        self.limits: dict[Buffer, int] = {}
        for element in (*loads(func.body), *(s.target for s in stores(func.body))):
            for subscript, extent in zip(element.indices, element.buffer.shape, strict=True):
                for source in self._sources_of(subscript):
                    limit = host_int(extent, values) if set(variables(extent)) <= set(values) else _SMALL
                    self.limits[source] = min(self.limits.get(source, limit), limit)
        bitwise = (e for e in subexprs(func.body) if isinstance(e, Binary) and e.op in (">>", "&", "|", "^"))
        self.packed = {source for expr in bitwise for source in self._sources_of(expr.a)}

    def _sources_of(self, expr: Expr) -> set[Buffer]:
        read = {load.buffer for load in loads(expr)}
        holders: list[Var | Buffer] = [*read, *variables(expr)]
        return read.union(*(self._sources.get(holder, ()) for holder in holders))
