"""Vectorized global loads and stores of a *run*: eight adjacent elements of a row."""

from collections.abc import Sequence
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.rows import RUN
from cutlass_ops.kernels.gemm.arguments import View


def load_run(view: View, dtype: torch.dtype, row: Int64, first: Int32, k: Any, aligned: bool = True) -> list[Float32]:
    """Loads the run from column `first` as fp32. Elements from `k` on are zeros; None says that there are none."""
    if not aligned:
        return [ptx.load_or_zero(dtype, view.at(dtype, row, first + i, 0), first + i < k) for i in range(RUN)]
    address = view.at(dtype, row, 0, 0) + Int64(first if k is None else cutlass.min(first, k - RUN)) * dtype.itemsize
    words = [word for byte in range(0, RUN * dtype.itemsize, 16) for word in ptx.load_global(Int32, 4, address + byte)]
    words = words if k is None else [ptx.select(first < k, word, 0) for word in words]
    if dtype == torch.float32:
        return [word.bitcast(Float32) for word in words]
    return [value for word in words for value in ptx.unpack(dtype, word)]


def store_run(row: Int64, dtype: torch.dtype, first: Int32, k: Int32, aligned: bool, values: Sequence[Float32]) -> None:
    """Stores a run from column `first` of the contiguous row whose address is `row`."""
    size, each = dtype.itemsize, 4 // dtype.itemsize
    words, address = words_of(dtype, values), row + Int64(first) * size
    if aligned:
        store_words(address, words, first < k)
    else:
        for i in range(RUN):
            ptx.store_global_bits(size, address + i * size, words[i // each] >> 8 * size * (i % each), first + i < k)


def store_words(address: Int64, words: Sequence[Int32], when: Boolean | None) -> None:
    for i in range(0, len(words), 4):
        ptx.store_global(address + 4 * i, words[i : i + 4], when=when)


def words_of(dtype: torch.dtype, run: Sequence[Float32]) -> list[Int32]:
    """Returns a run rounded to `dtype`, as it lies in memory."""
    each = 4 // dtype.itemsize
    return [_word(dtype, run[i : i + each]) for i in range(0, RUN, each)]


def _word(dtype: torch.dtype, values: Sequence[Float32]) -> Int32:
    if dtype.itemsize == 1:
        return ptx.pack_bytes(dtype, values)
    return ptx.pack(dtype, *values) if dtype.itemsize == 2 else values[0].bitcast(Int32)
