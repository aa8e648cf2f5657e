"""The limits of a Blackwell multiprocessor, which are the same across the family."""

SHARED_PER_CTA = 227 * 1024
SHARED_PER_SM = 228 * 1024
SHARED_RESERVED = 1024  # by the driver, for each CTA

TMEM_LANES = 128
TMEM_COLUMNS = 512  # of 32 bits
TMEM_MIN_COLUMNS = 32

# CUDA 13 renamed sm101 to sm110.
DSL_ARCHS = {"sm100": "sm_100a", "sm101": "sm_110a", "sm103": "sm_103a", "sm110": "sm_110a"}


def dsl_arch(arch: str) -> str:
    if arch not in DSL_ARCHS:
        raise ValueError(f"arch is {arch!r}; it must be one of {', '.join(DSL_ARCHS)}")
    return DSL_ARCHS[arch]


def tmem_allocation(columns: int) -> int:
    """Returns the size of the allocation that holds `columns` columns, which is a power of two."""
    return max(TMEM_MIN_COLUMNS, 1 << (columns - 1).bit_length())


def tmem_offset(lane: int, column: int) -> int:
    """Returns the offset of a lane and a column from an address in tensor memory."""
    return (lane << 16) + column


def first_lane(warp: int) -> int:
    """Returns the first of the 32 lanes of tensor memory that a warp can access."""
    return 32 * (warp & 3)
