"""Reads the tensors of one GPTQ or AWQ layer. Both hold unsigned integers in int32 words, from the lowest bits up."""

import torch
from torch import Tensor

from cutlass_ops.ops import packed_layout
from cutlass_ops.ops.checks import INDICES, check_are_tensors, check_tensor, either, refuse_shape
from cutlass_ops.ops.packed_weight import PackedWeight
from cutlass_ops.packing.pack import pack_permuted

GPTQ_FORMATS = ("gptq", "gptq_v2")
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # which field of a word has each of its eight columns


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    bits: int = 4,
    checkpoint_format: str = "gptq",
) -> PackedWeight:
    """Returns the weight of a GPTQ layer. `bits` and `checkpoint_format` are those of its `quantization_config`.

    Args:
        qweight: int32 `[K * bits / 32, N]`.
        qzeros: int32 `[K / group, N * bits / 32]`.
        scales: `[K / group, N]`.
        g_idx: `[K]`, the group of each row. If it is out of order (`desc_act`), each call gathers the columns of `a`.
        bits: 4 or 8.
        checkpoint_format: "gptq" stores each zero point less one, and "gptq_v2" stores it as it is.
    """
    check_are_tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales}, {"g_idx": g_idx})
    packed_layout.check_bits(bits)
    if checkpoint_format not in GPTQ_FORMATS:
        raise ValueError(f"checkpoint_format is {checkpoint_format!r}; it must be {either(GPTQ_FORMATS)}")
    _check_qweight(qweight, "[K * bits / 32, N]")
    _check_groups((len(qweight) * 32 // bits, qweight.shape[1]), qweight.device, qzeros, scales, bits)
    q, zeros = gptq_integers(qweight, qzeros, bits, checkpoint_format)
    permutation = None if g_idx is None else _order_by_group(g_idx, len(q), len(scales), q.device)
    return pack_permuted(q, scales, zeros, bits, permutation)


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> PackedWeight:
    """Returns the weight of a 4-bit AWQ layer whose `version` is "gemm".

    Args:
        qweight: int32 `[K, N / 8]`.
        qzeros: int32 `[K / group, N / 8]`.
        scales: `[K / group, N]`.
    """
    check_are_tensors({"qweight": qweight, "qzeros": qzeros, "scales": scales}, {})
    _check_qweight(qweight, "[K, N / 8]")
    _check_groups((len(qweight), 8 * qweight.shape[1]), qweight.device, qzeros, scales, 4)
    return pack_permuted(awq_integers(qweight), scales, awq_integers(qzeros), 4, None)


def gptq_integers(qweight: Tensor, qzeros: Tensor, bits: int, checkpoint_format: str) -> tuple[Tensor, Tensor]:
    """Returns a GPTQ layer's integers `[K, N]` and zero points `[groups, N]`."""
    if checkpoint_format == "gptq":
        # The writer subtracts from the whole word, so a zero point of 0 has borrowed from the next field.
        qzeros = qzeros + sum(1 << shift for shift in range(0, 32, bits))
    return fields(qweight.T, bits).T, fields(qzeros, bits).to(torch.int16)


def awq_integers(words: Tensor) -> Tensor:
    return fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1)


def fields(words: Tensor, bits: int) -> Tensor:
    """Returns the fields of 4 or 8 bits in each row of words, from the lowest up, as uint8."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), words.shape[1] * words.itemsize)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _check_qweight(qweight: Tensor, shape: str) -> None:
    check_tensor("qweight", qweight, (torch.int32,), qweight.device)
    if qweight.ndim != 2:
        refuse_shape("qweight", qweight, shape)


def _check_groups(shape: tuple[int, int], device: torch.device, qzeros: Tensor, scales: Tensor, bits: int) -> None:
    k, n = shape
    packed_layout.check_scales(scales, k, n, device)
    check_tensor("qzeros", qzeros, (torch.int32,), device)
    if qzeros.ndim != 2 or (len(qzeros), qzeros.shape[1] * 32) != (len(scales), n * bits):
        refuse_shape("qzeros", qzeros, f"[K / group, N * bits / 32] = [{len(scales)}, {n * bits / 32:g}]")


def _order_by_group(g_idx: Tensor, k: int, groups: int, device: torch.device) -> Tensor | None:
    """Returns the order of the rows that makes each group a run, or None if they are in it."""
    check_tensor("g_idx", g_idx, INDICES, device)
    if g_idx.shape != (k,):
        refuse_shape("g_idx", g_idx, f"[K] = [{k}]")
    in_order = torch.arange(groups, device=device).repeat_interleave(k // groups)
    ordered, permutation = g_idx.long().sort(stable=True)
    if not torch.equal(ordered, in_order):
        accepted = f"each number from 0 to {groups - 1}, {k // groups} times"
        raise ValueError(f"g_idx has groups that are unequal or out of range; it must be {accepted}")
    return None if torch.equal(g_idx.long(), in_order) else permutation.int()
