"""Every error that a user can cause."""

__all__ = [
    "ArgumentError",
    "BackendError",
    "EmitError",
    "Error",
    "EvaluationError",
    "GradientError",
    "ParseError",
    "ScheduleError",
    "VerifyError",
]


class Error(Exception):
    """The base of all errors that looprules raises on purpose."""


class ParseError(Error):
    """The text is not TVMScript that looprules can read."""


class UnknownNameError(Error, KeyError):
    """A module has no function of that name."""

    __str__ = Error.__str__


class ArgumentError(Error):
    """A call's arguments do not fit the function's parameters."""


class EvaluationError(Error):
    """The program did something undefined, such as indexing out of bounds."""


class ScheduleError(Error):
    """A primitive could not prove itself legal, or no rule took a block."""


class GradientError(Error):
    """A function has no gradient, or one that cannot be derived."""


class VerifyError(Error):
    """A claim about a function is false; the message holds a witness."""


class EmitError(Error):
    """A scheduled function cannot run on the target as it is bound and scoped."""


class BackendError(Error):
    """A compiler, driver or device is missing or has failed."""
