"""A script's syntax tree, and errors that point into its text."""

from __future__ import annotations

import ast
import re
import unicodedata
import warnings

from looprules.errors import ParseError
from looprules.tir.limits import MAX_TEXT
from looprules.tir.parser.text import plain_lines

# `def f[m, n](`, which Python reads only from 3.12.
TYPE_PARAMETERS = re.compile(r"^([ \t]*def[ \t]+\w+[ \t]*)\[([\w\s,:.]*)\][ \t]*\(", re.MULTILINE)
EXCERPT_WIDTH = 100


class Refusal(ParseError):
    """A mistake found by code that does not know where in the script it is. Its caller adds the place."""


# What Python's own operations and a call with the wrong arguments raise.
MISTAKES = (Refusal, TypeError, ValueError, ArithmeticError, LookupError)


class Source:
    def __init__(self, text: str, filename: str | None = None, first_line: int = 1) -> None:
        if len(text) > MAX_TEXT:
            raise ParseError(f"the script has {len(text):,} characters, over the limit of {MAX_TEXT:,}")
        self.filename, self.first_line = filename, first_line
        self.lines = plain_lines(text)
        self.text = "\n".join(self.lines)
        self.type_parameters: dict[int, list[str]] = {}  # by the line of their `def`
        stripped = self._strip_type_parameters()
        try:
            self.tree = self._read(self.text)
        except ParseError:
            if stripped == self.text:
                raise
            self.tree = self._read(stripped)

    def error(self, node: ast.AST, message: str) -> ParseError:
        """An error that shows `node`'s line, with carets under the node."""
        number = getattr(node, "lineno", 1)
        line = self.lines[number - 1].encode(errors="replace")
        start = getattr(node, "col_offset", 0)
        end = getattr(node, "end_col_offset", None) if getattr(node, "end_lineno", 0) == number else None
        columns = (len(line[:offset].decode(errors="ignore")) for offset in (start, end))
        return self._error_at(message, number, *columns)

    def _error_at(self, message: str, number: int, start: int, end: int) -> ParseError:
        line = self.lines[number - 1].encode(errors="replace").decode().replace("\t", " ")
        left = max(min(len(line) - len(line.lstrip()), start), start - EXCERPT_WIDTH // 2)
        if len(line.strip()) <= EXCERPT_WIDTH:
            left = min(len(line) - len(line.lstrip()), start)
        right = left + EXCERPT_WIDTH
        lead = "... " if line[:left].strip() else ""
        excerpt = lead + line[left:right] + (" ..." if line[right:].strip() else "")
        carets = " " * _width(lead + line[left:start]) + "^" * max(1, _width(line[start : min(end, right)]))
        place = f"{self.filename}, " if self.filename else ""
        return ParseError(
            f"{place}line {number + self.first_line - 1}: {message}\n\n    {excerpt}\n    {carets}"
        )

    def _strip_type_parameters(self) -> str:
        number, position = 1, 0

        def blank(match: re.Match[str]) -> str:
            nonlocal number, position
            number += self.text.count("\n", position, match.start())
            position = match.start()
            names = (part.partition(":")[0].strip() for part in match[2].split(","))
            self.type_parameters[number] = [unicodedata.normalize("NFKC", name) for name in names if name]
            # As many bytes on as many lines, so that later columns stay where they are.
            rest = match[0][len(match[1]) + 1 :]
            return match[1] + "(" + "\n".join(" " * len(part.encode()) for part in rest.split("\n"))

        return TYPE_PARAMETERS.sub(blank, self.text)

    def _read(self, text: str) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(text)
        except SyntaxError as error:
            number = min(max(error.lineno or 1, 1), len(self.lines))
            start = max((error.offset or 1) - 1, 0)
            end = (error.end_offset or 0) - 1 if error.end_lineno == number else start
            raise self._error_at(f"this is not valid Python: {error.msg}", number, start, end) from None
        except (RecursionError, MemoryError):
            raise ParseError("the script is nested past the limit of Python's own parser") from None
        except ValueError as error:
            raise ParseError(f"the script is not text: {error}") from None


def _width(text: str) -> int:
    """Columns on a terminal."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
