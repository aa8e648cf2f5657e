"""Single instructions, on raw addresses (Int32 in shared memory, Int64 in global) and 32-bit words.

A kernel that lays out its own fragments has no use for a tiled copy's layout algebra.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int16, Int32, Int64

from cutlass_ops.kernels.common.dtypes import dsl_type

# Policies for the L2, as createpolicy.fractional gives them.
EVICT_NORMAL, EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def _asm(code: str, results: Sequence[Any], *operands: Any, when: Boolean | None = None) -> Any:
    if when is not None:
        # As a number: a predicate that folds to a constant would be printed as `@-1`.
        code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r{len(operands)}}}, 0; @p {code} }}"
        operands = (*operands, Int32(when))
    return cute.arch.inline_ptx(code, write_only_types=list(results), read_only_args=list(operands))


def _vector(kind: str, count: int, first: int = 0) -> str:
    return "{ " + ", ".join(f"{{${kind}{first + i}}}" for i in range(count)) + " }"


def _width(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


def _tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice with no branch. The result has the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(Boolean(condition), if_true, kind(if_false)))


def shared_base() -> Int32:
    """The address of dynamic shared memory, aligned for any swizzle."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())


def shared_pointer(kind: Any, address: Int32, alignment: int) -> cute.Pointer:
    return cute.make_ptr(kind, address, cute.AddressSpace.smem, assumed_align=alignment)


def global_pointer(kind: Any, address: Int64, alignment: int) -> cute.Pointer:
    return cute.make_ptr(kind, address, cute.AddressSpace.gmem, assumed_align=alignment)


def load(dtype: torch.dtype, address: Int64) -> Any:
    """One element of global memory."""
    return cute.make_tensor(global_pointer(dsl_type(dtype), address, dtype.itemsize), cute.make_layout(1))[0]


def load_global(kind: Any, count: int, address: Int64) -> tuple[Any, ...]:
    return _tuple(_asm(f"ld.global{_width(count)} {_vector('w', count)}, [{{$r0}}];", [kind] * count, address))


def load_shared(kind: Any, count: int, address: Int32) -> tuple[Any, ...]:
    return _tuple(_asm(f"ld.shared{_width(count)} {_vector('w', count)}, [{{$r0}}];", [kind] * count, address))


def store_global(address: Int64, words: Sequence[Any], when: Boolean | None = None) -> None:
    _asm(f"st.global{_width(len(words))} [{{$r0}}], {_vector('r', len(words), 1)};", [], address, *words, when=when)


def store_shared(address: Int32, words: Sequence[Any], when: Boolean | None = None) -> None:
    _asm(f"st.shared{_width(len(words))} [{{$r0}}], {_vector('r', len(words), 1)};", [], address, *words, when=when)


def store_peer(address: Int32, rank: Int32, word: Int32, when: Boolean) -> None:
    """Stores to the shared memory of another CTA of the cluster."""
    mapped = _asm("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", [Int32], address, rank)
    _asm("st.shared::cluster.b32 [{$r0}], {$r1};", [], mapped, word, when=when)


def store_rounded(
    space: str, dtype: torch.dtype, address: Any, values: Sequence[Float32], when: Boolean | None = None
) -> None:
    """Rounds one or two values to `dtype` and stores them side by side, in "global" or "shared" memory."""
    if dtype == torch.float32:
        (store_global if space == "global" else store_shared)(address, values, when)
    else:
        bits = 8 * dtype.itemsize * len(values)
        _asm(f"st.{space}.b{bits} [{{$r0}}], {{$r1}};", [], address, pack(dtype, values[0], values[-1]), when=when)


def pack(dtype: torch.dtype, low: Float32, high: Float32) -> Any:
    """Two values, rounded, in one register. FP8 saturates."""
    if dtype.itemsize == 1:
        return _asm(f"cvt.rn.satfinite.{_PTX_TYPES[dtype]}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};", [Int16], high, low)
    return _asm(f"cvt.rn.{_PTX_TYPES[dtype]}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};", [Int32], high, low)


def unpack(dtype: torch.dtype, word: Int32) -> tuple[Float32, Float32]:
    """The low and the high half of a word of bf16 or fp16."""
    if dtype == torch.bfloat16:
        return (word << 16).bitcast(Float32), (word & -0x10000).bitcast(Float32)
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    return _asm(code, [Float32] * 2, word)


def widen_fp8(dtype: torch.dtype, word: Int32) -> tuple[Int32, Int32]:
    """Four FP8 values as two words of fp16, exactly."""
    convert = f"cvt.rn.f16x2.{_PTX_TYPES[dtype]}x2"
    code = f"{{ .reg .b16 a, b; mov.b32 {{ a, b }}, {{$r0}}; {convert} {{$w0}}, a; {convert} {{$w1}}, b; }}"
    return _asm(code, [Int32] * 2, word)


def permute_bytes(low: Int32, high: Int32, selector: int) -> Int32:
    return _asm(f"prmt.b32 {{$w0}}, {{$r0}}, {{$r1}}, {selector};", [Int32], low, high)


def load_matrices(address: Int32, transpose: bool = False) -> tuple[Int32, ...]:
    """Four 8×8 matrices of 16-bit values. Lane `l` gives the address of row `l % 8` of matrix `l // 8`."""
    code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transpose else ''}.shared.b16 {_vector('w', 4)}, [{{$r0}}];"
    return _asm(code, [Int32] * 4, address)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    """The reverse of `load_matrices`."""
    _asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [{{$r0}}], {_vector('r', 4, 1)};", [], address, *words)


def copy_async(destination: Int32, source: Int64, size: int, read: Int32, policy: int) -> None:
    """Writes 8 or 16 bytes of shared memory: `read` of them from global memory, and zeros for the rest."""
    name = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::cache_hint.L2::128B"
    operands = destination, source, Int32(read), Int64(policy)
    _asm(f"{name} [{{$r0}}], [{{$r1}}], {size}, {{$r2}}, {{$r3}};", [], *operands)


def prefetch_l2(address: Int64, when: Boolean | None = None) -> None:
    _asm("prefetch.global.L2 [{$r0}];", [], address, when=when)


def prefetch_l2_run(address: Int64, size: int, when: Boolean) -> None:
    _asm(
        f"cp.async.bulk.prefetch.L2.global.L2::cache_hint [{{$r0}}], {size}, {{$r1}};",
        [],
        address,
        Int64(EVICT_FIRST),
        when=when,
    )


def mma(dtype: torch.dtype, a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Float32]) -> tuple[Float32, ...]:
    """A warp's `a @ b + c` on 16×16, 16×8 and 16×8 fragments."""
    kind = _PTX_TYPES[dtype]
    # Through registers: `a` may fold to a constant, which the instruction does not take.
    moves = " ".join(f"mov.b32 a{i}, {{$r{i}}};" for i in range(4))
    operands = f"{_vector('w', 4)}, {{ a0, a1, a2, a3 }}, {_vector('r', 2, 4)}, {_vector('r', 4, 6)}"
    code = f"{{ .reg .b32 a<4>; {moves} mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands}; }}"
    return _asm(code, [Float32] * 4, *a, *b, *c)
