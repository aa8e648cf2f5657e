"""What `cutlass-ops explain` can look at: a script, or a transformers model. Each gives a function that runs it."""

PREFIX = "hf:"  # of a model


class SubjectError(Exception):
    """The script or model cannot be found or built. The message is for the user."""
