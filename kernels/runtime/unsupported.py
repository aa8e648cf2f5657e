class UnsupportedError(RuntimeError):
    """A launcher has no kernel for this form of a valid call, and has added no step. Another family may have one."""
