"""A tile's two MMAs, from shared memory through tensor memory to registers. All use of tcgen05 is here."""

from dataclasses import dataclass

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05

from cutlass_ops.kernels.common import ptx
from cutlass_ops.kernels.common.attention.logits import mma_dtype
from cutlass_ops.kernels.common.dtypes import dsl_type
from cutlass_ops.kernels.common.pipeline import barrier_at
from cutlass_ops.kernels.sm100 import hardware, tensor_memory
from cutlass_ops.kernels.sm100.decode.config import LANES, MMA_DEPTH, DecodeSpec
from cutlass_ops.kernels.sm100.decode.shared import Matrix, sync_consumers


def tiled_mma(spec: DecodeSpec, transposed: bool) -> cute.TiledMma:
    op = tcgen05.MmaF16BF16Op(
        dsl_type(mma_dtype(spec.features)),
        Float32,
        (LANES, spec.rows, MMA_DEPTH),
        tcgen05.CtaGroup.ONE,
        tcgen05.OperandSource.SMEM,
        OperandMajorMode.MN if transposed else OperandMajorMode.K,
        OperandMajorMode.K,
    )
    return cute.make_tiled_mma(op)


@dataclass(frozen=True)
class TensorCores:
    """Warp 0 of the CTA owns the tensor memory, and the first consumer warp issues the MMAs."""

    spec: DecodeSpec
    warp: Int32  # of the CTA

    @cute.jit
    def allocate(self) -> None:
        """Allocates tensor memory. The whole CTA calls this, and synchronizes in it."""
        if self.warp == 0:
            with cute.arch.elect_one():
                cute.arch.mbarrier_init(self._done(), 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.sync_warp()
            tensor_memory.allocate(self.spec.tmem_columns, self._slot())
        tensor_memory.fence_before_sync()
        cute.arch.sync_threads()
        tensor_memory.fence_after_sync()

    @cute.jit
    def free(self) -> None:
        """Frees tensor memory. The whole CTA calls this, and synchronizes in it."""
        tensor_memory.fence_before_sync()
        cute.arch.sync_threads()
        tensor_memory.fence_after_sync()
        if self.warp == 0:
            tensor_memory.free(self.spec.tmem_columns, self._address())

    def multiply(self, a: Matrix, b: Matrix, transposed: bool, step: Int32) -> list[list[Float32]]:
        """Returns `a @ b.T`, or `a.T @ b.T`. Of each 128 rows of the result, consumer thread `i` gets row `i`.

        The consumers call this together, with steps that count up from 0, and synchronize in it. What they wrote or
        waited for before it is multiplied, and afterwards they may overwrite both operands.
        """
        address, rows = self._address(), self.spec.rows
        cute.arch.fence_view_async_shared()  # The tensor cores read through another proxy than threads write.
        tensor_memory.fence_before_sync()
        sync_consumers()  # Everybody has also read the last product, which this one overwrites.
        tensor_memory.fence_after_sync()
        self._start(a, b, transposed, address)
        cute.arch.mbarrier_wait(self._done(), step & 1)
        cute.arch.sync_warp()
        tensor_memory.fence_after_sync()
        lane, blocks = hardware.first_lane(self.warp), a.columns // LANES if transposed else 1
        return [_load_lanes(address + hardware.tmem_offset(lane, block * rows), rows) for block in range(blocks)]

    @cute.jit
    def _start(self, a: Matrix, b: Matrix, transposed: bool, address: Int32) -> None:
        if hardware.first_lane(self.warp) == 0:
            self._issue(a, b, transposed, address)
            tensor_memory.commit(self._done())

    def _issue(self, a: Matrix, b: Matrix, transposed: bool, address: Int32) -> None:
        """Issues the MMAs. `tCrA` and `tCrB` are descriptors of the operands, and `tCtC` is in tensor memory."""
        spec, dtype = self.spec, mma_dtype(self.spec.features)
        mma = tiled_mma(spec, transposed)
        tCrA = mma.make_fragment_A(mma.get_slice(0).partition_A(a.tensor(dtype, transposed)))
        tCrB = mma.make_fragment_B(mma.get_slice(0).partition_B(b.tensor(dtype)))
        layout = mma.make_fragment_C(mma.partition_shape_C((LANES, spec.rows))).layout
        for block in range(cute.size(tCrA, mode=[1])):
            tCtC = cute.make_tensor(tensor_memory.pointer(address + block * spec.rows), layout)[None, 0, 0]
            for k in range((LANES if transposed else spec.depth) // MMA_DEPTH):
                mma.set(tcgen05.Field.ACCUMULATE, k > 0)
                cute.gemm(mma, tCtC, tCrA[None, block, k], tCrB[None, 0, k], tCtC)

    def _address(self) -> Int32:
        return cute.arch.make_warp_uniform(ptx.load_shared(Int32, 1, self._slot())[0])

    def _slot(self) -> Int32:
        return ptx.shared_base() + self.spec.shared.tmem_slot

    def _done(self) -> cute.Pointer:
        return barrier_at(ptx.shared_base() + self.spec.shared.done)


def _load_lanes(address: Int32, columns: int) -> list[Float32]:
    """Loads `columns` columns of tensor memory. Thread `i` of a warp gets lane `i` from `address`."""
    registers = ", ".join(f"{{$w{i}}}" for i in range(columns))
    # One statement with its wait, so that no use of the registers can be moved between the two.
    load = f"tcgen05.ld.sync.aligned.32x32b.x{columns}.b32 {{ {registers} }}, [{{$r0}}];"
    code = f"{load} tcgen05.wait::ld.sync.aligned;"
    return list(cute.arch.inline_ptx(code, write_only_types=[Float32] * columns, read_only_args=[address]))
