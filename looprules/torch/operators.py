"""Prim funcs as PyTorch operators."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from looprules.errors import Error
from looprules.runtime.kernel import Kernel
from looprules.tir.nodes import PrimFunc
from looprules.torch.gradients import Gradients
from looprules.torch.schema import Operator, identifier

_BUILD_OPTIONS = ("rules", "target", "backend", "fast_math", "tf32", "check_indices")


class _Registered(NamedTuple):
    meaning: str  # what it computes
    origin: str  # how it was built, which only this process can compare
    operator: Any


# PyTorch has one table of operators for the process, so the same request gives the same operator.
_operators: dict[str, _Registered] = {}


def custom_op(
    func: PrimFunc | Kernel,
    backward: PrimFunc | Kernel | None = None,
    name: str | None = None,
    *,
    mutates: str | Iterable[str] = (),
    **options: Any,
) -> Any:
    """A `torch.library` operator that takes `func`'s parameters but for the trailing outputs, and returns those.

    The outputs that `mutates` names are passed too, and written in place.
    `backward`'s parameters are matched by name. It may take any parameter of `func`, input or output, and
    the gradient of an output `y` as `dy`, `d_y`, `grad_y` or `y_grad`. Its trailing outputs, named in the same
    way, are the gradients of inputs. `name` is "namespace::name"; `options` go to `looprules.build`.
    """
    is_built = isinstance(func, Kernel) and isinstance(backward, Kernel | None)
    for option in options:
        if is_built or option not in _BUILD_OPTIONS:
            way_out = "a kernel is built already" if is_built else f"use {', '.join(_BUILD_OPTIONS)}"
            raise Error(f"custom_op cannot take `{option}=`: {way_out}")
    if not isinstance(mutates, Iterable):
        raise Error(f"`mutates` must be the names of outputs, got {mutates!r}")
    mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    parts = [Operator(func, options, mutates), *([] if backward is None else [Operator(backward, options)])]
    gradients = None if backward is None else Gradients(*parts)
    meaning, origin = repr([part.meaning for part in parts]), repr([part.origin for part in parts])
    request = {"func": func, "backward": backward, "name": name, "mutates": mutates, **options}
    if name is None:
        # PyTorch's compiler caches by name, so different functions must have different names.
        digest = hashlib.sha256((meaning + origin).encode()).hexdigest()[:8]
        name = f"looprules::{identifier(parts[0].func.name)}_{digest}"
    elif not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise Error(f"an operator's name must have the form 'namespace::name', got {name!r}")
    if name not in _operators:
        operator = parts[0].register(name)
        if gradients:
            gradients.register(operator, f"{name}_backward")
        # The object is of PyTorch's own class, which its compiler and `opcheck` know.
        operator.__deepcopy__ = lambda copies: operator
        operator.__reduce_ex__ = lambda protocol: (_unpickle, (name, meaning, request))
        _operators[name] = _Registered(meaning, origin, operator)
    if _operators[name][:2] != (meaning, origin):
        raise Error(f"the operator {name} is already another function: choose another name, or leave it out")
    return _operators[name].operator


def _unpickle(name: str, meaning: str, request: dict[str, Any]) -> Any:
    """Stored pickles name this function."""
    known = _operators.get(name)
    return known.operator if known and known.meaning == meaning else custom_op(**request)
