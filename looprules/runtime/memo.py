"""A dictionary that stays small however many different calls a kernel gets."""

from __future__ import annotations

import threading
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

# Enough for every shape in a model, or for each length of a sequence that is decoded token by token.
MEMO_ENTRIES = 2048


class Memo(dict[Key, Value]):
    """Any thread may read it as a dictionary, or write it with `remember`, which drops the oldest entry."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()

    def remember(self, key: Key, value: Value) -> Value:
        with self._lock:
            self[key] = value
            if len(self) > MEMO_ENTRIES:
                del self[next(iter(self))]
        return value
