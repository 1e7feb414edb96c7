"""The command line. This file turns whatever goes wrong into a message and an exit status.

The `options` give a `job` to one of the `commands`, which runs on random `inputs` or on `array_files`, and shows
its `output`.
"""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Sequence

from looprules.cli.commands import COMMANDS
from looprules.cli.job import load
from looprules.cli.options import parser
from looprules.errors import Error

# What a shell reports for a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for an error or a failed check. Wrong options exit with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # A script that is saved must parse back in any locale.
    options = parser().parse_args(argv)
    if sys.stdout is None:
        _complain("error: standard output is closed")
        return 1
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            succeeded = COMMANDS[options.command](load(options))
        sys.stdout.flush()
        return 0 if succeeded else 1
    except BrokenPipeError:
        # Python flushes once more at exit, which would fail again, and aloud.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if options.traceback:
            raise
        _complain(_describe(error))
        return 1


def _describe(error: Exception) -> str:
    if isinstance(error, Error | OSError):
        return f"error: {error}".replace('backend="cpu"', "--backend cpu")
    if isinstance(error, MemoryError):
        return f"error: out of memory: try smaller sizes. {error}"
    return f"internal error: {type(error).__name__}: {error}\nThis is a bug; --traceback shows where."


def _complain(message: str) -> None:
    print(f"looprules: {message}", file=sys.stderr)
