"""Writes to standard output: highlighted on a terminal, plain in a pipe."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from typing import Literal

# ANSI styles for the parts of a report: headings are bold, verdicts coloured, and rules that declined faint.
_STYLES = {
    "1": r"^(?:kernel \d+: .*|[^ \n].* on .*|as written:|as scheduled:)$",
    "32": r"\bok\b|\bproved$",
    "31": r"\bwrong\b",
    "33": r"^unknown\b",
    "2": r"^  not .*",
}


def show_code(text: str, language: Literal["python", "cuda", "json"]) -> None:
    if _wants_colour():
        # Slow to import, and a pipe does without.
        from pygments import highlight
        from pygments.formatters import TerminalFormatter
        from pygments.lexers import get_lexer_by_name

        text = highlight(text, get_lexer_by_name(language), TerminalFormatter())
    print(text.rstrip("\n"))


def show_report(text: str) -> None:
    if _wants_colour():
        styles, pattern = list(_STYLES), "|".join(f"({part})" for part in _STYLES.values())
        text = re.sub(
            pattern, lambda m: f"\033[{styles[(m.lastindex or 1) - 1]}m{m[0]}\033[0m", text, flags=re.M
        )
    print(text)


def show_json(record: Mapping[str, object]) -> None:
    """In a pipe each record is one line. What JSON has no type for, such as a symbolic size, is a string."""
    text = json.dumps(record, indent=2 if sys.stdout.isatty() else None, default=str, allow_nan=False)
    show_code(text, "json")


def _wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
