"""`T` of the 2026 dialect. It differs from `tir` only in that `T.round` takes a tie to the even number."""

from typing import Any

from looprules.tir.parser.decorators import macro, prim_func
from looprules.tir.parser.expressions.vocabulary import TIRX

__all__ = ["inline", "macro", "prim_func"]

inline = macro


def __getattr__(name: str) -> Any:
    return TIRX.member(name)


def __dir__() -> list[str]:
    return [*__all__, *TIRX.members]
