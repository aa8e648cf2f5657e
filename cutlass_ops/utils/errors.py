"""Puts an error into one line of a table or a log."""


def first_line(error: BaseException | str) -> str:
    """An exception with no message gives its type."""
    line = str(error).strip().partition("\n")[0]
    return line if line or isinstance(error, str) else type(error).__name__
