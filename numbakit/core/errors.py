"""Errors that checks can raise both in Python and in compiled code."""

from typing import Any


class _Formatted(Exception):
    """Made of a `str.format` template and its values, since Numba is slow to compile f-strings."""

    def __init__(self, template: str, *values: Any) -> None:
        super().__init__(template.format(*values) if values else template)


class BadValueError(_Formatted, ValueError):
    pass


class BadIndexError(_Formatted, IndexError):
    pass


class BadOverflowError(_Formatted, OverflowError):
    pass
