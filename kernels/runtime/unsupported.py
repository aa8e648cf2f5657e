class UnsupportedError(RuntimeError):
    """A launcher has no kernel for this form of a valid call, and has written nothing. Another family may have one."""
