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
QUAD_BYTES = 32 * 16  # four registers of every lane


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
    """Selects without a branch. The result has the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(Boolean(condition), if_true, kind(if_false)))


def pick(index: Int32, options: Sequence[Any]) -> Any:
    """Returns `options[index]` without a branch. The options are values, or tuples of them."""
    if isinstance(options[0], tuple):
        return tuple.__new__(type(options[0]), [pick(index, fields) for fields in zip(*options, strict=True)])
    chosen = options[0]
    for place, option in enumerate(options[1:], 1):
        chosen = select(index == place, option, chosen)
    return chosen


def shared_base() -> Int32:
    """Returns the address of dynamic shared memory, aligned for any swizzle."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint())


def shared_pointer(kind: Any, address: Int32, alignment: int) -> cute.Pointer:
    return cute.make_ptr(kind, address, cutlass.AddressSpace.smem, assumed_align=alignment)


def global_pointer(kind: Any, address: Int64, alignment: int) -> cute.Pointer:
    return cute.make_ptr(kind, address, cutlass.AddressSpace.gmem, assumed_align=alignment)


def load(dtype: torch.dtype, address: Int64) -> Any:
    """Loads one element of global memory."""
    return cute.make_tensor(global_pointer(dsl_type(dtype), address, dtype.itemsize), cute.make_layout(1))[0]


def load_or_zero(dtype: torch.dtype, address: Int64, when: Boolean) -> Any:
    """Loads one element of global memory as Int32, or widened to Float32. Nothing is read unless `when` holds."""
    load = f"@p ld.global.u{8 * dtype.itemsize} {{$w0}}, [a];"
    code = f"{{ .reg .pred p; .reg .b64 a; setp.ne.b32 p, {{$r1}}, 0; mov.b64 a, {{$r0}}; mov.b32 {{$w0}}, 0; {load} }}"
    return from_bits(dtype, _asm(code, [Int32], address, Int32(when)))


def from_bits(dtype: torch.dtype, word: Int32) -> Any:
    """Returns the element in the low bits of a word, as Int32 or Float32."""
    if not dtype.is_floating_point:
        return word << 16 >> 16 if dtype == torch.int16 else word
    return word.bitcast(Float32) if dtype == torch.float32 else unpack(dtype, word)[0]


def load_global(kind: Any, count: int, address: Int64) -> tuple[Any, ...]:
    return _tuple(_asm(f"ld.global{_width(count)} {_vector('w', count)}, [{{$r0}}];", [kind] * count, address))


def load_shared(kind: Any, count: int, address: Int32, when: Boolean | None = None) -> tuple[Any, ...]:
    """Loads `count` words of shared memory. Where `when` is false, the values are undefined."""
    code = f"ld.shared{_width(count)} {_vector('w', count)}, [{{$r0}}];"
    return _tuple(_asm(code, [kind] * count, address, when=when))


def load_global_bits(size: int, address: Int64) -> Int32:
    """Loads `size` bytes into the low bits of a word."""
    return _asm(f"ld.global.u{8 * size} {{$w0}}, [{{$r0}}];", [Int32], address)


def load_shared_bits(size: int, address: Int32) -> Int32:
    """Loads `size` bytes into the low bits of a word."""
    return _asm(f"ld.shared.u{8 * size} {{$w0}}, [{{$r0}}];", [Int32], address)


def store_global(address: Int64, words: Sequence[Any], when: Boolean | None = None) -> None:
    _asm(f"st.global{_width(len(words))} [{{$r0}}], {_vector('r', len(words), 1)};", [], address, *words, when=when)


def store_global_bits(size: int, address: Int64, word: Int32, when: Boolean) -> None:
    """Stores the low `size` bytes of `word`."""
    _asm(f"st.global.b{8 * size} [{{$r0}}], {{$r1}};", [], address, word, when=when)


def store_shared(address: Int32, words: Sequence[Any], when: Boolean | None = None) -> None:
    _asm(f"st.shared{_width(len(words))} [{{$r0}}], {_vector('r', len(words), 1)};", [], address, *words, when=when)


def store_peer(address: Int32, rank: Int32, word: Int32, when: Boolean) -> None:
    """Stores to the shared memory of another CTA of the cluster."""
    mapped = _asm("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", [Int32], address, rank)
    _asm("st.shared::cluster.b32 [{$r0}], {$r1};", [], mapped, word, when=when)


def arrive_at_peer(barrier: cute.Pointer, rank: int) -> None:
    """Arrives on the barrier of a CTA of the cluster, and releases this thread's writes to the whole cluster."""
    mapped = _asm("mapa.shared::cluster.u32 {$w0}, {$r0}, {$r1};", [Int32], Int32(barrier.toint()), Int32(rank))
    _asm("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [{$r0}];", [], mapped)


def wait_for_peer(barrier: cute.Pointer, parity: Int32) -> None:
    """Waits for a phase of a barrier, and acquires what `arrive_at_peer` released."""
    wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [{$r0}], {$r1};"
    _asm(f"{{ .reg .pred p; retry: {wait} @!p bra retry; }}", [], Int32(barrier.toint()), parity)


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
    """Rounds two values and packs them into one register. FP8 saturates."""
    if dtype.itemsize == 1:
        return _asm(f"cvt.rn.satfinite.{_PTX_TYPES[dtype]}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};", [Int16], high, low)
    return _asm(f"cvt.rn.{_PTX_TYPES[dtype]}x2.f32 {{$w0}}, {{$r0}}, {{$r1}};", [Int32], high, low)


def unpack(dtype: torch.dtype, word: Int32) -> tuple[Float32, Float32]:
    """Returns the low and the high half of a word of bf16 or fp16."""
    if dtype == torch.bfloat16:
        return (word << 16).bitcast(Float32), (word & -0x10000).bitcast(Float32)
    code = "{ .reg .b16 a, b; mov.b32 { a, b }, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }"
    return _asm(code, [Float32] * 2, word)


def widen_fp8(dtype: torch.dtype, word: Int32) -> tuple[Int32, Int32]:
    """Converts four FP8 values to two words of fp16, exactly."""
    convert = f"cvt.rn.f16x2.{_PTX_TYPES[dtype]}x2"
    code = f"{{ .reg .b16 a, b; mov.b32 {{ a, b }}, {{$r0}}; {convert} {{$w0}}, a; {convert} {{$w1}}, b; }}"
    return _asm(code, [Int32] * 2, word)


def pack_bytes(dtype: torch.dtype, values: Sequence[Float32]) -> Int32:
    """Rounds four values to int8 or FP8, with saturation, and packs them into one word."""
    if dtype == torch.int8:
        rounds = " ".join(f"cvt.rni.s32.f32 x{i}, {{$r{i}}};" for i in range(4))
        join = "cvt.pack.sat.s8.s32.b32"
        code = f"{{ .reg .b32 x<5>; {rounds} {join} x4, x3, x2, 0; {join} {{$w0}}, x1, x0, x4; }}"
        return _asm(code, [Int32], *values)
    return _asm("mov.b32 {$w0}, { {$r0}, {$r1} };", [Int32], pack(dtype, *values[:2]), pack(dtype, *values[2:]))


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    """Returns `a * b + c`, rounded once."""
    return _asm("fma.rn.f32 {$w0}, {$r0}, {$r1}, {$r2};", [Float32], a, b, c)


def multiply_wide(word: Int32, factor: int) -> tuple[Int32, Int32]:
    """Returns the low and the high word of an unsigned product."""
    code = f"{{ .reg .b64 x; mul.wide.u32 x, {{$r0}}, {factor}; mov.b64 {_vector('w', 2)}, x; }}"
    return _asm(code, [Int32] * 2, word)


def increment(address: Int64) -> Int32:
    """Adds 1 to a word of global memory, atomically. Returns what it held."""
    return _asm("atom.relaxed.gpu.global.add.u32 {$w0}, [{$r0}], 1;", [Int32], address)


def load_relaxed(kind: Any, address: Int64, when: Boolean) -> Any:
    """Loads an integer from the L2, where other CTAs write. Where `when` is false, the value is undefined."""
    return _asm(f"ld.relaxed.gpu.global.b{kind.width} {{$w0}}, [{{$r0}}];", [kind], address, when=when)


def store_release(address: Int64, value: Int64, when: Boolean) -> None:
    _asm("st.release.gpu.global.b64 [{$r0}], {$r1};", [], address, value, when=when)


def wait_for_value(address: Int64, value: Int64) -> None:
    """Waits until 64 bits of global memory hold `value`, as an acquire."""
    check = "ld.acquire.gpu.global.b64 x, [{$r0}]; setp.ne.b64 p, x, {$r1};"
    _asm(f"{{ .reg .pred p; .reg .b64 x; retry: {check} @p bra retry; }}", [], address, value)


def compare_and_swap(address: Int64, expected: Int64, value: Int64, when: Boolean) -> None:
    _asm("atom.relaxed.gpu.global.cas.b64 {$w0}, [{$r0}], {$r1}, {$r2};", [Int64], address, expected, value, when=when)


def add_and_order(address: Int64, value: Int64, when: Boolean) -> Int64:
    """Adds to 64 bits of global memory, as a release and an acquire. Returns what they held."""
    return _asm("atom.acq_rel.gpu.global.add.u64 {$w0}, [{$r0}], {$r1};", [Int64], address, value, when=when)


def update_shared(operation: str, address: Int32, word: Int32, when: Boolean | None = None) -> None:
    """Applies "add.u32" or "or.b32" to a word of shared memory, atomically."""
    _asm(f"red.shared.{operation} [{{$r0}}], {{$r1}};", [], address, word, when=when)


def device_assert(condition: Boolean, message: str) -> None:
    """Fails the launch as CUDA's `assert` does. Only a spec that `asserts` keeps it."""
    cute.testing.assert_(condition, message)


def permute_bytes(low: Int32, high: Int32 | int, selector: Int32 | int) -> Int32:
    return _asm("prmt.b32 {$w0}, {$r0}, {$r1}, {$r2};", [Int32], low, Int32(high), Int32(selector))


def mask_and_set(word: Int32, mask: int, bits: int, invert: bool = False) -> Int32:
    """Returns `word & mask | bits`, or the same of `~word`, in one instruction where the plain form takes two."""
    return _asm(f"lop3.b32 {{$w0}}, {{$r0}}, {mask}, {bits}, {0xAE if invert else 0xEA};", [Int32], word)


def pairwise(operation: str, dtype: torch.dtype, *words: Int32) -> Int32:
    """Applies "sub", "mul" or "fma" to words of two bf16 or fp16 values."""
    # Through registers: an operand may fold to a constant, which the instructions do not take.
    moves = " ".join(f"mov.b32 x{i}, {{$r{i}}};" for i in range(len(words)))
    operands = ", ".join(f"x{i}" for i in range(len(words)))
    code = f"{{ .reg .b32 x<3>; {moves} {operation}.rn.{_PTX_TYPES[dtype]}x2 {{$w0}}, {operands}; }}"
    return _asm(code, [Int32], *words)


def load_matrices(address: Int32, transpose: bool = False) -> tuple[Int32, ...]:
    """Loads four 8×8 16-bit matrices. Lane `l` gives the address of row `l % 8` of matrix `l // 8`."""
    code = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transpose else ''}.shared.b16 {_vector('w', 4)}, [{{$r0}}];"
    return _asm(code, [Int32] * 4, address)


def store_matrices(address: Int32, words: Sequence[Int32], transpose: bool = False) -> None:
    """Stores four 8×8 matrices, addressed as in `load_matrices`."""
    name = f"stmatrix.sync.aligned.m8n8.x4{'.trans' if transpose else ''}.shared.b16"
    _asm(f"{name} [{{$r0}}], {_vector('r', 4, 1)};", [], address, *words)


def copy_async(
    destination: Int32, source: Int64, size: int, read: Int32, policy: int, when: Boolean | None = None
) -> None:
    """Writes 4, 8 or 16 bytes of shared memory: `read` of them from global memory, and zeros for the rest."""
    name = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::cache_hint.L2::128B"
    operands = destination, source, Int32(read), Int64(policy)
    _asm(f"{name} [{{$r0}}], [{{$r1}}], {size}, {{$r2}}, {{$r3}};", [], *operands, when=when)


def copy_bulk(destination: Int32, source: Int64, size: int, barrier: cute.Pointer, when: Boolean) -> None:
    """Copies aligned runs of 16 bytes to shared memory. The barrier's phase waits for them, and counts no arrival."""
    address = Int32(barrier.toint())
    _asm(f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [{{$r0}}], {size};", [], address, when=when)
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _asm(f"{name} [{{$r0}}], [{{$r1}}], {size}, [{{$r2}}];", [], destination, source, address, when=when)


def finish_copies() -> None:
    """Waits for this thread's `copy_async`s, which must land before it exits."""
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def multiply_in_order(x: Float32, factor: float) -> Float32:
    """The compiler moves a plain product above a wait for the WGMMAs that write `x`. This one stays where it is."""
    return _asm("mul.f32 {$w0}, {$r0}, {$r1};", [Float32], x, Float32(factor))


def prefetch_l2(address: Int64, when: Boolean | None = None) -> None:
    _asm("prefetch.global.L2 [{$r0}];", [], address, when=when)


def mma(dtype: torch.dtype, a: Sequence[Int32], b: Sequence[Int32], c: Sequence[Float32]) -> tuple[Float32, ...]:
    """Returns a warp's `a @ b + c` for 16×16, 16×8 and 16×8 fragments."""
    kind = _PTX_TYPES[dtype]
    # Through registers: `a` may fold to a constant, which the instruction does not take.
    moves = " ".join(f"mov.b32 a{i}, {{$r{i}}};" for i in range(4))
    operands = f"{_vector('w', 4)}, {{ a0, a1, a2, a3 }}, {_vector('r', 2, 4)}, {_vector('r', 4, 6)}"
    code = f"{{ .reg .b32 a<4>; {moves} mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands}; }}"
    return _asm(code, [Float32] * 4, *a, *b, *c)
