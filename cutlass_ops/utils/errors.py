"""Puts an error into one line of a table or a log."""


def first_line(error: BaseException | str) -> str:
    """Returns the first line of the message, or the type of an exception that has none."""
    line = str(error).strip().partition("\n")[0]
    return line if line or isinstance(error, str) else type(error).__name__
