"""The limits of a Hopper multiprocessor."""

SHARED_PER_CTA = 227 * 1024
SHARED_PER_SM = 228 * 1024
SHARED_RESERVED = 1024  # by the driver, for each CTA


def ctas_that_fit(shared_bytes: int) -> int:
    """How many CTAs an SM's shared memory holds."""
    return SHARED_PER_SM // (shared_bytes + SHARED_RESERVED)
