"""From a call's arguments to the machine's memory, and back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from looprules.errors import ArgumentError, EvaluationError
from looprules.tir.arguments import ArrayType, Match, Parameters, check_assumptions
from looprules.tir.evaluator.empty_inits import with_empty_inits
from looprules.tir.evaluator.half_sums import with_float32_sums
from looprules.tir.evaluator.instances import Instances
from looprules.tir.evaluator.machine import Machine
from looprules.tir.evaluator.memory import Memory, poisoned
from looprules.tir.evaluator.promises import with_promises_checked
from looprules.tir.evaluator.reductions import find_reductions
from looprules.tir.evaluator.widen import Widener
from looprules.tir.host import shape_of
from looprules.tir.nodes import Buffer, PrimFunc
from looprules.tir.parser import Script, one_function
from looprules.tir.semantics import Array
from looprules.tir.signature import outputs


def evaluate(func: Script, *args: Any) -> Any:
    """Runs `func` on NumPy arrays and scalars, in parameter order, storing to the outputs in place.

    Trailing outputs that are left out are made and returned: one array, or a tuple of several.
    """
    func = one_function(func)
    parameters = Parameters(replace(func, assumptions=()))
    match = _match(parameters, func, args)
    arrays = {p: arg for p, arg in zip(func.params, args, strict=False) if isinstance(p, Buffer)}
    for buffer in match.missing:
        arrays[buffer] = poisoned(buffer, shape_of(buffer, match.values))
    for buffer in func.temps:  # One with a negative extent is empty, as a loop is.
        arrays[buffer] = poisoned(buffer, tuple(max(n, 0) for n in shape_of(buffer, match.values)))
    with np.errstate(all="ignore"):
        _run(parameters, match, arrays)
    made = tuple(arrays[buffer] for buffer in match.missing)
    return made[0] if len(made) == 1 else made or None


def _match(parameters: Parameters, func: PrimFunc, args: tuple[Any, ...]) -> Match:
    for param, argument in zip(func.params, args, strict=False):
        if isinstance(param, Buffer) and not isinstance(argument, np.ndarray) and hasattr(argument, "shape"):
            raise parameters.error(
                param, f"must be a NumPy array for evaluate, got {type(argument).__name__}"
            )
    match = parameters.match([_type_of(a) if isinstance(a, np.ndarray) else a for a in args])
    for position, argument in enumerate(args):
        if position in parameters.written and not argument.flags.writeable:
            raise parameters.error(func.params[position], "is an output, but the array is read-only")
    try:
        check_assumptions(func, match.values)
    except ArgumentError as error:
        raise EvaluationError(str(error)) from None
    return match


def _type_of(array: Array) -> ArrayType:
    strides = (
        None if array.flags.c_contiguous else tuple(stride // array.itemsize for stride in array.strides)
    )
    return ArrayType(array.shape, str(array.dtype), strides)


def _run(parameters: Parameters, match: Match, arrays: dict[Buffer, Array]) -> None:
    body, written = parameters.func.body, outputs(parameters.func)
    body, storage = with_float32_sums(with_empty_inits(body, find_reductions(body)))
    memories = {}
    for buffer, array in arrays.items():
        stored = storage.get(buffer, buffer)
        data = np.ascontiguousarray(array, stored.dtype.numpy).reshape(-1)
        memories[stored] = Memory(buffer.name, data, array.shape)
    body = with_promises_checked(body, memories)
    copied = [b for b in arrays if not np.may_share_memory(memories[storage.get(b, b)].data, arrays[b])]

    overlaps = [
        (a, b) for a in written for b in arrays if a is not b and np.shares_memory(arrays[a], arrays[b])
    ]
    for a, b in overlaps:
        if a in copied or b in copied:
            raise parameters.error(a, f"overlaps `{b.name}` in memory: pass a copy of one of them")

    widener = Widener(match.values)
    instances = Instances()
    for var, value in match.values.items():
        instances.bind(widener.var(var), widener.var(var).dtype.numpy.type(value))
    # Each buffer has its own record of accesses, so a dependence through an overlap would go unseen.
    Machine(memories, in_order=bool(overlaps)).run(widener.body(body), instances)

    for buffer in written:
        if buffer in copied:
            arrays[buffer][...] = memories[storage.get(buffer, buffer)].data.reshape(arrays[buffer].shape)
