"""What a command works on: the functions of a file, and the values given for their sizes."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from looprules.driver.specialization import CallClass, Classifier, SizeClass
from looprules.errors import Error, ParseError
from looprules.tir.arguments import check_assumptions
from looprules.tir.build import conjuncts
from looprules.tir.host import Values
from looprules.tir.literals import Number
from looprules.tir.nodes import IRModule, PrimFunc, Var
from looprules.tir.parser import parse
from looprules.tir.parser.text import decode
from looprules.tir.signature import sizes, symbols
from looprules.tir.visit import variables


@dataclass(frozen=True)
class Job:
    """`numbers` are the values of `--size`, by name."""

    options: Namespace
    parsed: PrimFunc | IRModule
    numbers: Mapping[str, Number]

    @property
    def functions(self) -> list[PrimFunc]:
        return _functions(self.parsed)

    def given(self, func: PrimFunc) -> dict[Var, Number]:
        """The values that the user gave to sizes and scalar parameters of `func`."""
        values = {var: self.numbers[var.name] for var in symbols(func) if var.name in self.numbers}
        for var, value in values.items():
            lowest, highest = 0 if var in sizes(func) else var.dtype.lowest, var.dtype.highest
            if not var.dtype.is_float and not (isinstance(value, int) and lowest <= value <= highest):
                raise Error(f"--size {var.name} must be an integer from {lowest} to {highest}, got {value}")
        check_decided_assumptions(func, values)
        return values

    def specialized(self, func: PrimFunc) -> PrimFunc:
        """`func` as `build` would schedule it for the given sizes. The others may still be anything."""
        given, classifier = self.given(func), Classifier(func)
        if func.is_scheduled:
            return func
        classes = classifier.classify({size: given.get(size, 0) for size in classifier.sizes}).sizes
        pairs = zip(classifier.sizes, classes, strict=True)
        known = (kind if size in given else SizeClass(0, int(size.dtype.highest)) for size, kind in pairs)
        return classifier.specialize(CallClass(tuple(known)))


def check_decided_assumptions(func: PrimFunc, values: Values) -> None:
    """Checks those assumptions of `func` that need no more than `values`."""
    parts = (part for assumption in func.assumptions for part in conjuncts(assumption))
    decided = tuple(part for part in parts if all(var in values for var in variables(part)))
    check_assumptions(replace(func, assumptions=decided), values)


def load(options: Namespace) -> Job:
    numbers = {name: value for some in options.size for name, value in some.items()}
    constants = {name: value for some in options.const for name, value in some.items()}
    try:
        text = decode(_read(options.file))
        for name in constants:
            if not re.search(rf"\b{name}\b", text):
                raise Error(f"--const {name}: the script does not use that name")
        parsed = _parse(text, constants, numbers)
    except ParseError as error:
        raise ParseError(f"{'standard input' if options.file == '-' else options.file}: {error}") from error
    if options.func is not None:
        by_name = {func.name: func for func in _functions(parsed)}
        if options.func not in by_name:
            raise Error(f"--func {options.func}: the script has only {', '.join(by_name)}")
        parsed = by_name[options.func]
    return Job(options, parsed, numbers)


def _read(file: str) -> bytes:
    if file == "-" and sys.stdin is None:
        raise Error("cannot read standard input: it is closed")
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}") from error


def _parse(text: str, constants: dict[str, object], numbers: Mapping[str, Number]) -> PrimFunc | IRModule:
    """A size may also be a constant of the script, such as `N = 1024` above the function, or be left undefined."""
    try:
        parsed = parse(text, constants)
    except ParseError:
        parsed = parse(text, {**numbers, **constants})
    known = dict.fromkeys(var.name for func in _functions(parsed) for var in symbols(func))
    fixed = {name: value for name, value in numbers.items() if name not in known}
    if not fixed:
        return parsed
    constants = fixed | constants
    parsed = parse(text, constants)
    for name in fixed:
        try:
            is_used = parse(text, constants | {name: None}).script() != parsed.script()
        except ParseError:
            is_used = True
        if not is_used:
            hint = f"it has {', '.join(known)}" if known else "its shapes are all constant"
            raise Error(f"--size {name}: the script has no such size; {hint}")
    return parsed


def _functions(parsed: PrimFunc | IRModule) -> list[PrimFunc]:
    return [parsed] if isinstance(parsed, PrimFunc) else list(parsed.values())
