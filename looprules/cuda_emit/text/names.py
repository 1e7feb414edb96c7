"""Turns users' names into distinct C++ identifiers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

_RESERVED = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq
    half half2 threadIdx blockIdx blockDim gridDim warpSize uint2 uint4 float2 float4 memcpy std shared_memory
    min max abs fabs fmin fmax fmod fma pow exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf tanh sin cos
    tan asin acos atan atan2 sinh cosh asinh acosh atanh floor ceil trunc round nearbyint copysign hypot
    isnan isinf isfinite linux unix errno stdin stdout stderr math_errhandling assert offsetof defined
    """.split()  # noqa: SIM905
)
# The headers that compilers include unasked define hundreds of macros with such names.
_MACRO_LIKE = re.compile(r"[A-Z][A-Z0-9_]{2,}|M_[A-Z0-9].*|[LP]_(tmp|cterm|cuser).*|(cuda|HUGE_VAL).*")


def identifier(name: str) -> str:
    plain = "".join(
        c if c.isascii() and c.isalnum() else "_" if c.isascii() else f"u{ord(c):x}" for c in name
    )
    plain = re.sub("_+", "_", plain).strip("_")
    if not plain or plain[0].isdigit() or plain.lower().startswith("lr_"):
        plain = f"v_{plain}".strip("_")
    taken = (
        plain in _RESERVED
        or (plain.endswith("f") and plain[:-1] in _RESERVED)
        or _MACRO_LIKE.fullmatch(plain)
    )
    return f"{plain}_" if taken else plain


class Names:
    """Hands out identifiers. One is free again when the scope that declared it ends."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, key: object) -> str:
        return self._names[key]

    def declare(self, key: object, hint: str) -> str:
        base = identifier(hint)
        candidates = (f"{base.rstrip('_')}_{i}" if i else base for i in count())
        self._names[key] = next(name for name in candidates if name not in self._taken)
        self._taken.add(self._names[key])
        return self._names[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        names, taken = dict(self._names), set(self._taken)
        yield
        self._names, self._taken = names, taken
