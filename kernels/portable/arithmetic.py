"""Conversions and products that mean the same on every card and in Triton's interpreter.

The interpreter holds bf16 as integers, which it truncates to and multiplies as they are. FP8 travels as uint8, since
cards before sm89 have no e4m3.
"""

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def bound(count: tl.tensor) -> tl.tensor:
    """Returns `count` as a bound of `range`. With a recent NumPy, Triton 3.6's interpreter takes no tensor there."""
    if _INTERPRETED:
        return count.handle.data.item()
    else:
        return count


@triton.jit
def follow(form: tl.constexpr) -> None:
    """A dependent kernel starts early. It lets the next one do so too, and waits for the one before."""
    if form.is_dependent:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def to_fp32(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to nearest even."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        return tl.dot(to_fp32(a), to_fp32(b), acc)
    else:
        return tl.dot(a, b, acc)


@triton.jit
def from_fp8(bits: tl.tensor, code: tl.constexpr, native: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Converts FP8 bits to fp16 or bf16, exactly."""
    if code == "e5m2":
        half = (bits.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif native:
        half = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = bits.to(tl.uint16)
        moved = tl.where(wide & 0x7F == 0x7F, 0x7FFF, (wide + (wide & 0x80)) << 7)
        half = moved.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return half if dtype == tl.float16 else narrow(half.to(tl.float32), dtype)


@triton.jit
def to_fp8(x: tl.tensor, code: tl.constexpr) -> tl.tensor:
    """Converts fp32 to FP8 bits, rounded once to nearest even, and saturated."""
    fraction: tl.constexpr = 3 if code == "e4m3" else 2
    bias: tl.constexpr = 7 if code == "e4m3" else 15
    largest: tl.constexpr = 0x7E if code == "e4m3" else 0x7B
    cut: tl.constexpr = 23 - fraction
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = (size - ((127 - bias) << 23) + ((1 << (cut - 1)) - 1) + ((size >> cut) & 1)) >> cut
    # Beside this power of two, the last bit of an fp32 is worth the smallest FP8 value.
    anchor: tl.constexpr = 1 << (cut + 1 - bias)
    subnormal = (tl.abs(x) + anchor).to(tl.int32, bitcast=True) & 0xFF
    result = tl.where(size < (128 - bias) << 23, subnormal, tl.minimum(normal, largest))
    return (tl.where(x == x, result, 0x7F) | ((bits >> 24) & 0x80)).to(tl.uint8)
