"""A program's text without the names that came from its author, to tell when two would compile alike."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import count

from looprules.cuda_emit.program import Program
from looprules.cuda_emit.text.expressions import C_TYPES

# A kernel as the printer lays it out: attributes, name, and the rest. Any other text is taken as it stands.
_KERNEL = r'(?m)^(extern "C" __global__ .*\n)(\w+)(\(.*\n(?: .*\n)*\})$'
_TYPES = "|".join(sorted([*C_TYPES.values(), "lr_tensor_map", r"lr_packed<.*?>"], key=len, reverse=True))
# A directive or a string; or else a word that is no member, after its type if this declares it.
_WORD = rf'#.*|".*?"|(?<![\w.])((?:{_TYPES})(?:\* const|\* __restrict__|\*)? )?(?!(?:{_TYPES})\b)(\w+)'


def without_twins(program: Program) -> tuple[Program, str, dict[str, int]]:
    """Drops the kernels that differ from an earlier one only in names, as those of repeated layers do.

    Gives what is left, its anonymous text, and for each launch's name the position of the one that serves it.
    """
    first: dict[str, str] = {}
    serving = {launch.name: launch.name for launch in program.launches}
    anonymous: dict[str, str] = {}

    def once(kernel: re.Match[str]) -> str:
        attributes, name, rest = kernel.groups()
        text = anonymous[name] = attributes + _numbered(rest)
        serving[name] = first.setdefault(text, name)
        return kernel[0] if serving[name] == name else ""

    source = re.sub(_KERNEL, once, program.source)
    left = {launch.name: launch for launch in program.launches if serving[launch.name] == launch.name}
    positions = {name: position for position, name in enumerate(left)}
    text = re.sub(_KERNEL, lambda kernel: f"@{positions.get(kernel[2])} {anonymous[kernel[2]]}", source)
    text += "".join(f"\n{name} {len(launch.args)}" for name, launch in left.items() if name not in anonymous)
    served = {launch.name: positions[serving[launch.name]] for launch in program.launches}
    return replace(program, source=source, launches=tuple(left.values())), text, served


def _numbered(kernel: str) -> str:
    """Each name becomes the place of its latest declaration, which is its own since no name hides another."""
    places: dict[str, int] = {}
    numbers = count()

    def number(word: re.Match[str]) -> str:
        kind, name = word.groups()
        if kind:
            places[name] = next(numbers)
        return f"{kind or ''}@{places[name]}" if name in places else word[0]

    return re.sub(_WORD, number, kernel)
