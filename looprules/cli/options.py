"""The commands' options, and how their values are read. No text is ever executed."""

from __future__ import annotations

import argparse
import ast
import math
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from looprules import __version__, rules
from looprules.cli.array_files import ArrayFile
from looprules.errors import Error
from looprules.rules.engine.rule import Rule

_SUMMARIES = {
    "schedule": "print the scheduled TVMScript",
    "emit": "print the CUDA",
    "explain": "say which rule makes each kernel, by what plan, and why the others declined",
    "verify": "prove the function and its schedule free of bad accesses and races",
    "run": "run on random inputs or your own, and check the outputs against the evaluator",
    "bench": "time a call on random inputs or your own",
}
# The rules, and the plans that they take.
_CLASSES: dict[str, Any] = {
    name: kind
    for name in rules.__all__
    if is_dataclass(kind := getattr(rules, name)) and kind not in (rules.Claim, rules.Context, rules.Declined)
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="looprules",
        description="Schedules TVMScript by rule, and turns it into CUDA.",
        epilog="For example: looprules run softmax.py --size n=4096",
    )
    top.add_argument("--version", action="version", version=f"looprules {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _SUMMARIES.items():
        _add_options(name, commands.add_parser(name, help=summary, description=summary))
    return top


def _add_options(name: str, command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    assignments: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUE"}
    add("file", help="a file with TVMScript, which is read but never executed; - for standard input")
    add("--func", metavar="NAME", help="one function of a file with several")
    add("--size", type=_numbers, help="a symbolic size or scalar parameter, as in n=4096", **assignments)
    add("--const", type=_constant, help="a name that the script uses, as in dtype=float16", **assignments)
    add("--target", help="such as sm_80 or nvidia/nvidia-h100 (default: the GPU present, or sm_90)")
    add(
        "--rule",
        type=_rules,
        action="extend",
        help="a rule to use in place of the default list, as in Fallback or 'GeneralReduction(classic=True)'; "
        "repeat it or give a list for several",
    )
    add(
        "--fast-math",
        action=argparse.BooleanOptionalAction,
        help="allow approximations everywhere, or nowhere (default: on the way to 16-bit outputs)",
    )
    add(
        "--tf32",
        action="store_true",
        help="let float32 products keep 11 bits of each factor, for tensor cores",
    )
    if name != "schedule":
        add("--json", action="store_true", help="report in JSON, one object for each function")
    if name == "verify":
        add("--strict", action="store_true", help="fail on a claim that is neither proved nor refuted")
    if name in ("run", "bench"):
        add("--backend", help="pycuda, nvrtc or cpu (default: the first that is installed and has a device)")
        add("--seed", type=_seed, default=0, help="for the random inputs (default: 0)")
        files: dict[str, Any] = {
            "type": _array_file,
            "action": "append",
            "default": [],
            "metavar": "[NAME=]FILE",
        }
        add(
            "--input",
            "--inputs",
            help="a .npy or .npz file with arguments to use in place of random ones",
            **files,
        )
    if name == "run":
        add("--save", "--output", help="a .npz or .npy file to write the outputs to", **files)
        add("--tolerance", type=_tolerance, help="the relative error allowed in floats (default: by dtype)")
    if name == "bench":
        add("--tune", action="store_true", help="also find the fastest plans, and print their rules")
    add("--traceback", action="store_true", help="show where an error was raised")


def _assignment(text: str) -> tuple[str, str]:
    name, _, value = map(str.strip, text.partition("="))
    if not name.isidentifier() or not value:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name, value


def _numbers(text: str) -> dict[str, int | float]:
    numbers: dict[str, int | float] = {}
    for name, value in map(_assignment, text.split(",")):
        number = _literal(value)
        if not isinstance(number, int | float) or number in (math.inf, -math.inf):
            raise argparse.ArgumentTypeError(f"{name} must be a finite number, got {value!r}")
        numbers[name] = number
    return numbers


def _array_file(text: str) -> ArrayFile:
    name, is_named, path = text.partition("=")
    if is_named and name.isidentifier() and not Path(text).exists():
        return ArrayFile(name, Path(path).expanduser())
    return ArrayFile(None, Path(text))


def _constant(text: str) -> dict[str, object]:
    name, value = _assignment(text)
    return {name: _literal(value)}


def _literal(text: str) -> object:
    """A Python literal, or else the text itself, so that a string needs no quotes."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer from 0, got {text!r}")
    return int(text)


def _tolerance(text: str) -> float:
    number = _literal(text)
    if not isinstance(number, int | float) or not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number from 0, got {text!r}")
    return float(number)


def _rules(text: str) -> list[Rule]:
    """Reads what `repr` gives for a rule or a list of them. A rule with no settings needs no parentheses."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
        made = [
            _construct(item) for item in (node.elts if isinstance(node, ast.List | ast.Tuple) else [node])
        ]
    except (Error, SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text!r}: {error}") from None
    if not made or not all(isinstance(rule, Rule) for rule in made):
        raise argparse.ArgumentTypeError(f"{text!r} is no rule: use {_rule_names()}")
    return made


def _construct(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) | ast.Call(func=ast.Name(id=name)) if name not in _CLASSES:
            raise Error(f"there is no rule {name}: use {_rule_names()}")
        case ast.Name(id=name):
            return _CLASSES[name]()
        case ast.Call(func=ast.Name(id=name), args=args, keywords=keywords):
            named = {str(keyword.arg): _construct(keyword.value) for keyword in keywords}
            return _CLASSES[name](*map(_construct, args), **named)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise Error(f"{ast.unparse(node)} is no rule, plan or literal") from None


def _rule_names() -> str:
    return ", ".join(type(rule).__name__ for rule in rules.default_rules())
