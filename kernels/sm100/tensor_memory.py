"""Tensor memory and the ordering of tcgen05 instructions, on raw Int32 addresses. A whole warp calls each function.

`pair` says that two CTAs work as one. It must be the same throughout a kernel.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import tcgen05

from cutlass_ops.kernels.common import ptx

_BOTH_CTAS = 0b11


def cta_group(pair: bool) -> tcgen05.CtaGroup:
    return tcgen05.CtaGroup.TWO if pair else tcgen05.CtaGroup.ONE


def allocate(columns: int, slot: Int32, pair: bool = False) -> None:
    """Writes the address to `slot` in shared memory. In a pair, a warp of each CTA calls, once both have started."""
    cute.arch.alloc_tmem(columns, ptx.shared_pointer(Int32, slot, 4), is_two_cta=pair)
    cute.arch.relinquish_tmem_alloc_permit(is_two_cta=pair)


def free(columns: int, address: Int32, pair: bool = False) -> None:
    """Frees the columns. The warp that allocated them calls, once no warp of the CTA or pair will touch them again."""
    cute.arch.dealloc_tmem(pointer(address), columns, is_two_cta=pair)


def pointer(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Float32, address, cutlass.AddressSpace.tmem, assumed_align=16)


def fence_before_sync() -> None:
    """Orders a thread's tcgen05 instructions before its arrival at a barrier."""
    cute.arch.inline_ptx("tcgen05.fence::before_thread_sync;", write_only_types=[], read_only_args=[])


def fence_after_sync() -> None:
    """Orders a thread's tcgen05 instructions after its wait at a barrier."""
    cute.arch.inline_ptx("tcgen05.fence::after_thread_sync;", write_only_types=[], read_only_args=[])


def commit(barrier: cute.Pointer, pair: bool = False) -> None:
    """Arrives once on `barrier` when this warp's MMAs so far are done. In a pair, it arrives in both CTAs."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier, _BOTH_CTAS if pair else None, cta_group(pair))


def load_fragments(address: Int32, octets: int) -> tuple[Float32, ...]:
    """Loads 16 lanes by `8 * octets` columns (a power of two), in the layout of `mma.sync`'s accumulator."""
    registers = ", ".join(f"{{$w{i}}}" for i in range(4 * octets))
    # One statement with its wait, so that no use of the registers can be moved between the two.
    load = f"tcgen05.ld.sync.aligned.16x256b.x{octets}.b32 {{ {registers} }}, [{{$r0}}];"
    code = f"{load} tcgen05.wait::ld.sync.aligned;"
    return cute.arch.inline_ptx(code, write_only_types=[Float32] * (4 * octets), read_only_args=[address])
