"""An error that checks can raise both in Python and in compiled code."""


class BadValueError(ValueError):
    """A `ValueError` made of a `str.format` template and its values.

    Formatting waits until the message is read, since Numba takes over a second to compile
    one f-string.
    """

    def __str__(self) -> str:
        template, *values = self.args
        return str(template).format(*(tuple(v) if isinstance(v, list) else v for v in values))
