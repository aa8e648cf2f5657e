"""How the tensors of a packed weight hold its codes, and which tensors make a valid one.

Users keep these tensors in files. Any change here needs a new format version; docs/packed-weights.md has the format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.kernels.gemm.formats.encoding import E8M0, Encoding
from cutlass_ops.kernels.gemm.formats.integers import INTEGERS
from cutlass_ops.kernels.gemm.formats.mxfp4 import MAX_EXPONENT
from cutlass_ops.kernels.gemm.formats.packed import ENCODINGS
from cutlass_ops.kernels.gemm.formats.packed import TILE_K as BLOCK_K
from cutlass_ops.ops.checks import check_tensor, either, refuse_shape

BITS, BLOCK_N = INTEGERS.bits, INTEGERS.block_n
GROUP_SIZES = tuple(filter(None, INTEGERS.groups))
ZERO_DTYPES = (torch.int16, torch.float32)

# The digits of a position in a block, from the most significant. A lane of the tensor-core fragment is (row, pair),
# and k64, k32 and k16 number the fragments.
_N_DIGITS = {"n_block": -1, "n_half": 2, "row": 8}
_DIGITS = _N_DIGITS | {"k_block": -1, "k64": 2, "k32": 2, "k16": 2, "k_half": 2, "pair": 4, "odd": 2}
_PLAIN = tuple(_DIGITS)
_PACKED = {  # by the columns of a block. One of 8 has no halves.
    16: ("n_block", "k_block", "k64", "row", "pair", "k32", "k16", "odd", "k_half", "n_half"),
    8: ("n_block", "n_half", "k_block", "row", "pair", "k64", "k32", "odd", "k16", "k_half"),
}


def encoding_of(name: str) -> Encoding:
    if not isinstance(name, str) or name not in ENCODINGS:
        raise ValueError(f"encoding is {name!r}; it must be {either([repr(each) for each in ENCODINGS])}")
    return ENCODINGS[name]


def code_dtype(signed: bool, encoding: Encoding = INTEGERS) -> torch.dtype:
    """Returns the dtype of the plain codes, one an element."""
    return torch.float8_e4m3fn if encoding.element == "e4m3" else torch.int8 if signed else torch.uint8


def integer_range(bits: int, signed: bool) -> tuple[int, int]:
    low = -(2 ** (bits - 1)) if signed else 0
    return low, low + 2**bits - 1


def data_like(
    k: int, n: int, bits: int, signed: bool, encoding: Encoding = INTEGERS
) -> tuple[tuple[int, ...], torch.dtype]:
    """Returns the shape and dtype of the packed codes."""
    if bits == 8:
        return (n, k), code_dtype(signed, encoding)
    width = encoding.block_n
    return ((n + width - 1) // width, (k + BLOCK_K - 1) // BLOCK_K, width * BLOCK_K // 8), torch.int32


def pack(q: Tensor, bits: int, width: int = BLOCK_N) -> Tensor:
    """Packs the plain codes `[K, N]`, which must be in range, in blocks of `width` columns."""
    if bits == 8:
        return q.T.clone(memory_format=torch.contiguous_format)
    k, n = q.shape
    values = (q + 8).to(torch.uint8) if q.dtype == torch.int8 else q
    padded = F.pad(values.T, (0, -k % BLOCK_K, 0, -n % width))
    shape = len(padded) // width, padded.shape[1] // BLOCK_K, width * BLOCK_K // 8
    low, high = _reorder(padded, shape, _PLAIN, _PACKED[width]).unbind(-1)
    return (low | high << 4).flatten().view(torch.int32).view(shape)


def unpack(data: Tensor, k: int, n: int, bits: int, signed: bool) -> Tensor:
    """Returns the plain codes `[..., K, N]`; for 8 bits, a view."""
    if bits == 8:
        return data.mT
    *stack, n_blocks, k_blocks, words = data.shape
    octets, width = data.contiguous().view(torch.uint8), 8 * words // BLOCK_K
    shape = data.shape[:-2].numel(), k_blocks, words
    values = _reorder(torch.stack([octets & 15, octets >> 4], -1), shape, _PACKED[width], _PLAIN)
    values = values.reshape(*stack, n_blocks * width, k_blocks * BLOCK_K)[..., :n, :k].mT
    return values.to(torch.int8) - 8 if signed else values


def _reorder(values: Tensor, shape: tuple[int, int, int], source: tuple[str, ...], target: tuple[str, ...]) -> Tensor:
    """`shape` is that of the packed data."""
    sizes = _DIGITS | {"n_block": shape[0], "k_block": shape[1], "n_half": shape[2] // BLOCK_K}
    return values.reshape([sizes[digit] for digit in source]).permute([source.index(digit) for digit in target])


def dequantize(q: Tensor, scales: Tensor, zeros: Tensor | None, encoding: Encoding = INTEGERS) -> Tensor:
    """Returns `(values of q - zeros) * scales` in fp32, `[..., K, N]`."""
    groups, scales = scales.shape[-2], scales.unsqueeze(-2)
    values = _looked_up(q, encoding.values) if encoding.values else q.float()
    values = values.unflatten(-2, (groups, q.shape[-2] // groups))
    if zeros is not None:
        values = values - zeros.unsqueeze(-2)
    if encoding.element == "offset":
        values = (values - 8) * (scales << 16).view(torch.float32) + (scales & -0x10000).view(torch.float32)
    else:
        values = values * ((scales.int() << 23).view(torch.float32) if scales.dtype == E8M0 else scales.float())
    return values.flatten(-3, -2)


def _looked_up(codes: Tensor, values: tuple[float, ...]) -> Tensor:
    # The table is filled on the device, as a graph cannot capture a copy from the host.
    return torch.stack([codes.new_full((), value, dtype=torch.float32) for value in values])[codes.int()]


def check_bits(bits: int, encoding: Encoding = INTEGERS) -> None:
    if not isinstance(bits, int) or bits not in encoding.bits:
        context = "" if encoding is INTEGERS else f" for {encoding.name}"
        raise ValueError(f"bits is {bits!r}; it must be {either(encoding.bits)}{context}")


def check_scales(
    scales: Tensor,
    k: int,
    n: int | None,
    device: torch.device,
    encoding: Encoding = INTEGERS,
    stack: tuple[int, ...] = (),
) -> None:
    """Checks the scales' dtype, device and shape. `n` is None where N is taken from the scales."""
    check_tensor("scales", scales, encoding.scales, device)
    outer = "".join(f"{size}, " for size in stack)
    if scales.ndim != 2 + len(stack) or scales.shape[:-2] != stack or (n is not None and scales.shape[-1] != n):
        is_ambiguous = scales.ndim == 1 and k == n == scales.shape[0]
        accepted = f"[{outer}K / group, N]" + ("" if n is None else f" with N = {n}")
        refuse_shape("scales", scales, accepted + (" (1D is ambiguous where K = N)" if is_ambiguous else ""))
    groups, sizes, may_be_whole = scales.shape[-2], list(filter(None, encoding.groups)), 0 in encoding.groups
    if not (may_be_whole and groups == 1) and (groups == 0 or all(groups * size != k for size in sizes)):
        accepted = f"[{outer}K / group, N] for a group size of {either(sizes)} that divides K = {k}"
        refuse_shape("scales", scales, f"[{outer}1, N], or {accepted}" if may_be_whole else accepted)


def check_scale_values(scales: Tensor) -> None:
    """Checks scales of one byte, which reads them on the host. A kernel widens no others correctly."""
    if scales.dtype == E8M0:
        check_range("scales", scales, 0, 127 + MAX_EXPONENT, f"as exponents, which is up to 2^{MAX_EXPONENT}")
    elif scales.itemsize == 1:
        check_range("scales", scales.view(torch.uint8), 0, 0x7E, "as bits, which is neither negative nor NaN")


def check_range(name: str, values: Tensor, low: int, high: int, context: str) -> None:
    """Checks that the integers are from `low` to `high`, which reads them on the host."""
    if values.numel() and not values.is_meta:
        least, most = map(int, values.aminmax())
        if least < low or most > high:
            raise ValueError(f"{name} has values from {least} to {most}; it must be within [{low}, {high}] {context}")


def check_integers(name: str, values: Tensor, bits: int, signed: bool, *, is_zero_point: bool = False) -> None:
    """Checks that the integers fit in `bits` bits. A zero point may be one past the largest."""
    low, high = integer_range(bits, signed)
    check_range(name, values, low, high + is_zero_point, f"for {bits} {'signed' if signed else 'unsigned'} bits")
