"""Annotations on functions, loops and blocks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

AttrValue: TypeAlias = "int | float | str | tuple[AttrValue, ...] | Attrs"


class Attrs(Mapping[str, AttrValue]):
    """An immutable, hashable mapping that iterates in key order."""

    __slots__ = ("_items",)

    def __init__(self, items: Mapping[str, AttrValue] | None = None) -> None:
        self._items = dict(sorted(items.items())) if items else {}

    def __getitem__(self, key: str) -> AttrValue:
        return self._items[key]

    def __contains__(self, key: object) -> bool:
        return key in self._items

    def get(self, key: str, default: Any = None) -> Any:
        # `Mapping` would raise and catch a KeyError, and most keys are absent.
        return self._items.get(key, default)

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(tuple(self._items.items()))

    def __repr__(self) -> str:
        return f"Attrs({self._items})"

    def set(self, key: str, value: AttrValue) -> Attrs:
        return Attrs({**self._items, key: value})

    def without(self, key: str) -> Attrs:
        return Attrs({k: v for k, v in self._items.items() if k != key})
