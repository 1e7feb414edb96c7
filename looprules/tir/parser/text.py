"""A script's text, from however people save or paste it."""

from __future__ import annotations

import codecs
import io
import re
import tokenize

from looprules.errors import ParseError

COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")  # in highlighted output that was saved to a file


def decode(data: bytes) -> str:
    """A file's text: UTF-8, unless a byte-order mark or a `coding` comment says otherwise."""
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16")
        return data.decode(tokenize.detect_encoding(io.BytesIO(data).readline)[0])
    except (SyntaxError, ValueError, LookupError) as error:
        raise ParseError(f"the script is not UTF-8 text ({error}): save it as UTF-8") from None


def plain_lines(text: str) -> list[str]:
    return _dedent(re.split(r"\r\n|\r|\n", COLOUR_CODE.sub("", text.removeprefix("\ufeff"))))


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
