"""`T`: the decorators, and every name of the language, for annotations and helper functions."""

from typing import Any

from looprules.tir.parser.decorators import macro, prim_func
from looprules.tir.parser.expressions.vocabulary import TIR

__all__ = ["inline", "macro", "prim_func"]

inline = macro


def __getattr__(name: str) -> Any:
    return TIR.member(name)


def __dir__() -> list[str]:
    return [*__all__, *TIR.members]
