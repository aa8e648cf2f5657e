"""The largest sizes that the kernels take. Addresses are 64-bit; positions and counts of tiles are 32-bit."""

# Of any one dimension of a matmul or a row. K is also counted in bytes, and N in bands of 256 tiles of 64 columns.
MAX_SIZE = 2**30 - 2**12
MAX_KEYS = 2**31 - 2**20  # Positions run a few tiles past the end.
MAX_TOKENS = MAX_KEYS // 2  # queries and keys together, where there may be many of both
MAX_COUNT = 2**30  # of the rows or the tiles of attention, which are shared out in equal parts that are rounded up
MAX_HEAD_SIZE = 256  # of attention, in the CuTe kernels
MAX_WIDE_HEAD_SIZE = 512  # in the Triton kernels
