"""A script's text as people save it, its syntax tree, and errors that point into it."""

from __future__ import annotations

import ast
import codecs
import io
import re
import tokenize
import unicodedata
import warnings

from looprules.errors import ParseError
from looprules.tir.limits import MAX_TEXT

# `def f[m, n](`, which Python reads only from 3.12.
TYPE_PARAMETERS = re.compile(r"^([ \t]*def[ \t]+\w+[ \t]*)\[([\w\s,:.]*)\][ \t]*\(", re.MULTILINE)
COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # in highlighted output that was saved to a file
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
        text = COLOUR_CODE.sub("", text.removeprefix("\ufeff"))
        self.lines = _dedent(re.split(r"\r\n|\r|\n", text))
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


def decode(data: bytes) -> str:
    """A file's text: UTF-8, unless a byte-order mark or a `coding` comment says otherwise."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, ValueError, LookupError) as error:
        raise ParseError(f"the script is not UTF-8 text ({error}): save it as UTF-8") from None


def _dedent(lines: list[str]) -> list[str]:
    """Undoes what pasting does: a margin, tabs mixed with spaces, no-break spaces, Markdown fences."""
    codes = [line.lstrip(" \t\xa0") for line in lines]
    indents = [line[: len(line) - len(code)] for line, code in zip(lines, codes, strict=True)]
    widths = [len(indent.expandtabs(4)) for indent in indents]
    codes = ["" if re.fullmatch(r"```\w*\s*", code) else code for code in codes]
    # A paste often loses the margin of its first line, which is a decorator, so the next line decides.
    starts = [(width, code) for width, code in zip(widths, codes, strict=True) if code and code[0] != "#"]
    if starts and starts[0][1].startswith("@"):
        starts = [start for start in starts if start[1].startswith(("def ", "class "))]
    margin = starts[0][0] if starts else 0
    return [" " * (width - margin) + code for width, code in zip(widths, codes, strict=True)]


def _width(text: str) -> int:
    """Columns on a terminal."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)
