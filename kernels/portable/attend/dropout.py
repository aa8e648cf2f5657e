"""Dropout's random numbers, which are those of `keep_mask` in the op's reference."""

import triton
import triton.language as tl


@triton.jit
def levels(
    seed: tl.tensor, batch: tl.tensor, head: tl.tensor, query: tl.tensor, first_key: tl.tensor, keys: tl.constexpr
) -> tl.tensor:
    """Returns 16 random bits for each of `[query, keys]`. `first_key` is a multiple of 32; a draw serves 8 of 32."""
    rows: tl.constexpr = query.shape[0]
    zero = tl.zeros([rows, keys // 8], tl.uint32)
    column = first_key // 8 + tl.arange(0, keys // 8)
    counter = zero + column[None, :].to(tl.uint32), zero + query[:, None].to(tl.uint32)
    a, b, c, d = tl.philox(seed, counter[0], counter[1], zero + head.to(tl.uint32), zero + batch.to(tl.uint32))
    words = tl.join(tl.join(a, c), tl.join(b, d))
    halves = tl.join(words & 0xFFFF, words >> 16).reshape(rows, keys // 32, 4, 4, 2)  # draw, word, half
    return halves.permute(0, 1, 3, 2, 4).reshape(rows, keys).to(tl.int32)
