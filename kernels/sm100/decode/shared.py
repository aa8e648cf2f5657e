"""The operands in shared memory, and how threads write and read them."""

from collections.abc import Iterator
from dataclasses import dataclass

import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32
from cutlass.cute.nvgpu import tcgen05

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.arguments import PLAN_ENTRY_BYTES
from cutlass_ops.kernels.common.attention.loader import Copy, lane_offsets
from cutlass_ops.kernels.common.attention.paging import CacheRow
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.integers import divide
from cutlass_ops.kernels.common.pipeline import Pipeline
from cutlass_ops.kernels.sm100.decode.config import LANES, RUN, STRIP_BYTES, DecodeSpec, swizzled

_CONSUMER_BARRIER = 1


def sync_consumers() -> None:
    """Synchronizes the consumer threads on a named barrier."""
    cute.arch.barrier(barrier_id=_CONSUMER_BARRIER, number_of_threads=LANES)


def consumer_thread() -> Int32:
    """Returns the thread's index in the consumer warpgroup, which is also its lane of tensor memory."""
    return cute.arch.thread_idx()[0] & LANES - 1


def pipeline_of(spec: DecodeSpec) -> Pipeline:
    return Pipeline(ptx.shared_base() + spec.shared.pipeline, spec.stages)


def matrix_layout(dtype: torch.dtype, rows: int, columns: int, transposed: bool) -> cute.ComposedLayout:
    """Returns the CuTe layout whose offsets are those of `swizzled`."""
    kinds, way = tcgen05.SmemLayoutAtomKind, -1 if transposed else 1
    atom = tcgen05.make_smem_layout_atom(kinds.MN_SW128 if transposed else kinds.K_SW128, dsl_type(dtype))
    return cute.tile_to_shape(atom, (rows, columns)[::way], order=(0, 1)[::way])


@dataclass(frozen=True)
class Matrix:
    address: Int32
    rows: int
    columns: int

    def at(self, row: Int32, byte: int, own: Int32) -> Int32:
        return self.address + swizzled(self.rows, row, byte, own)

    def tensor(self, dtype: torch.dtype, transposed: bool = False) -> cute.Tensor:
        layout = matrix_layout(dtype, self.rows, self.columns, transposed)
        pointer = ptx.shared_pointer(dsl_type(dtype), self.address, 1024)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


def q_matrix(spec: DecodeSpec) -> Matrix:
    return Matrix(ptx.shared_base() + spec.shared.q, spec.rows, spec.width)


def weights_matrix(spec: DecodeSpec) -> Matrix:
    return Matrix(ptx.shared_base() + spec.shared.weights, spec.rows, LANES)


@dataclass(frozen=True)
class Stage:
    """A tile's K at an even step of the pipeline, and its V at the next. A key that nobody sees is zeros."""

    spec: DecodeSpec
    index: Int32
    holds_values: bool

    @property
    def entry(self) -> Int32:
        return ptx.shared_base() + self.spec.shared.entries + self.index * PLAN_ENTRY_BYTES

    def copies(self, key: Int32, row: CacheRow, wanted: Boolean) -> Iterator[Copy]:
        source, matrix = row.v if self.holds_values else row.k, self._matrix()
        for first, own, valid in lane_offsets(self.spec, wanted & row.exists):
            yield matrix.at(key, first, own), source + own + first, valid

    def operand(self) -> Matrix:
        """Returns the stage in 16 bits. All consumers call; with FP8 each widens 8 of each 64 columns of 8 keys."""
        spec, stored = self.spec, self._matrix()
        if not spec.widens:
            return stored
        widened = Matrix(ptx.shared_base() + spec.shared.widened, LANES, spec.width)
        key, part = divide(consumer_thread(), 8)
        later_keys = range(0, LANES * STRIP_BYTES, 16 * STRIP_BYTES)  # Keys that are 16 apart are swizzled alike.
        for first in range(0, spec.row_bytes, 64):
            source, destination = stored.at(key, first, 8 * part), widened.at(key, 2 * first, 16 * part)
            octets = [ptx.load_shared(Int32, 2, source + later) for later in later_keys]
            for later, octet in zip(later_keys, octets, strict=True):
                words = [half for word in octet for half in ptx.widen_fp8(spec.features.cache, word)]
                ptx.store_shared(destination + later, words)
        return widened

    def _matrix(self) -> Matrix:
        spec = self.spec
        return Matrix(ptx.shared_base() + spec.shared.stages + self.index * spec.stage_bytes, LANES, spec.width)


def transpose(spec: DecodeSpec, by_row: list[Float32], row: Int32, first: Int32) -> list[Float32]:
    """Transposes through shared memory: each consumer gives one value of every row, and gets its row's runs.

    The consumers must synchronize between one call and the next.
    """
    base = ptx.shared_base() + spec.shared.exchange
    for index, value in enumerate(by_row):
        ptx.store_shared(base + index * spec.exchange_stride + 4 * consumer_thread(), [value])
    sync_consumers()
    own = base + row * spec.exchange_stride + 4 * first
    return [x for place in range(0, LANES, spec.run_stride) for x in ptx.load_shared(Float32, RUN, own + 4 * place)]
