"""How the tensors of a packed weight hold its integers, and which tensors make a valid one.

Users keep these tensors in files. Any change here needs a new format version; docs/packed-weights.md has the format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from cutlass_ops.ops.checks import FLOATS, check_tensor, either, refuse_shape

BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)
ZERO_DTYPES = (torch.int16, torch.float32)

BLOCK_N, BLOCK_K, _BLOCK_WORDS = 16, 128, 256
# The digits of a position in a block, from the most significant. A lane of the tensor-core fragment is (row, pair).
_DIGITS = {"n_block": -1, "n_half": 2, "row": 8, "k_block": -1, "chunk": 2, "word": 4, "k_half": 2, "pair": 4, "odd": 2}
_PLAIN = tuple(_DIGITS)  # n, then k
_PACKED = ("n_block", "k_block", "chunk", "row", "pair", "word", "odd", "k_half", "n_half")


def integer_dtype(signed: bool) -> torch.dtype:
    return torch.int8 if signed else torch.uint8


def integer_range(bits: int, signed: bool) -> tuple[int, int]:
    low = -(2 ** (bits - 1)) if signed else 0
    return low, low + 2**bits - 1


def data_like(k: int, n: int, bits: int, signed: bool) -> tuple[tuple[int, ...], torch.dtype]:
    """Returns the shape and dtype of the packed integers."""
    if bits == 8:
        return (n, k), integer_dtype(signed)
    return ((n + BLOCK_N - 1) // BLOCK_N, (k + BLOCK_K - 1) // BLOCK_K, _BLOCK_WORDS), torch.int32


def pack(q: Tensor, bits: int) -> Tensor:
    """Packs the plain integers `[K, N]`, which must be in range."""
    if bits == 8:
        return q.T.clone(memory_format=torch.contiguous_format)
    k, n = q.shape
    values = (q + 8).to(torch.uint8) if q.dtype == torch.int8 else q
    padded = F.pad(values.T, (0, -k % BLOCK_K, 0, -n % BLOCK_N))
    blocks = len(padded) // BLOCK_N, padded.shape[1] // BLOCK_K
    low, high = _reorder(padded, blocks, _PLAIN, _PACKED).unbind(-1)
    return (low | high << 4).flatten().view(torch.int32).view(*blocks, _BLOCK_WORDS)


def unpack(data: Tensor, k: int, n: int, bits: int, signed: bool) -> Tensor:
    """Returns the plain integers `[K, N]`; for 8 bits, a view."""
    if bits == 8:
        return data.T
    n_blocks, k_blocks, _ = data.shape
    octets = data.contiguous().view(torch.uint8)
    values = _reorder(torch.stack([octets & 15, octets >> 4], -1), (n_blocks, k_blocks), _PACKED, _PLAIN)
    values = values.reshape(n_blocks * BLOCK_N, k_blocks * BLOCK_K)[:n, :k].T
    return values.to(torch.int8) - 8 if signed else values


def _reorder(values: Tensor, blocks: tuple[int, int], source: tuple[str, ...], target: tuple[str, ...]) -> Tensor:
    sizes = _DIGITS | {"n_block": blocks[0], "k_block": blocks[1]}
    return values.reshape([sizes[digit] for digit in source]).permute([source.index(digit) for digit in target])


def dequantize(q: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Returns `(q - zeros) * scales` in fp32, `[K, N]`."""
    (k, n), groups = q.shape, scales.shape[0]
    values = q.float().reshape(groups, k // groups, n)
    if zeros is not None:
        values = values - zeros.unsqueeze(1)
    return (values * scales.float().unsqueeze(1)).reshape(k, n)


def check_bits(bits: int) -> None:
    if not isinstance(bits, int) or bits not in BITS:
        raise ValueError(f"bits is {bits!r}; it must be {either(BITS)}")


def check_scales(scales: Tensor, k: int, n: int | None, device: torch.device) -> None:
    """Checks the scales' dtype, device and shape. `n` is None where N is taken from the scales."""
    check_tensor("scales", scales, FLOATS, device)
    if scales.ndim != 2 or (n is not None and scales.shape[1] != n):
        is_ambiguous = scales.ndim == 1 and k == n == scales.shape[0]
        accepted = "[K / group, N]" if n is None else f"[K / group, N] with N = {n}"
        refuse_shape("scales", scales, accepted + (" (1D is ambiguous where K = N)" if is_ambiguous else ""))
    groups = scales.shape[0]
    if groups != 1 and (groups == 0 or all(groups * size != k for size in GROUP_SIZES)):
        accepted = f"[1, N], or [K / group, N] for a group size of {either(GROUP_SIZES)} that divides K = {k}"
        refuse_shape("scales", scales, accepted)


def check_tensors(
    data: Tensor, scales: Tensor, zeros: Tensor | None, k: int, bits: int, signed: bool, device: torch.device
) -> None:
    """Checks dtypes, shapes and devices, and reads no value."""
    check_bits(bits)
    check_scales(scales, k, None, device)
    n = scales.shape[1]
    shape, dtype = data_like(k, n, bits, signed)
    check_tensor("data", data, (dtype,), device)
    if data.ndim != len(shape) or data.shape != shape:
        refuse_shape("data", data, f"{list(shape)} for {bits} bits, K = {k} and the N = {n} of scales")
    if zeros is not None:
        check_tensor("zeros", zeros, ZERO_DTYPES, device)
        if zeros.ndim != 2 or zeros.shape != scales.shape:
            refuse_shape("zeros", zeros, f"{list(scales.shape)}, as scales")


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
