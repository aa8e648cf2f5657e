"""DeepGEMM's FP8 matmuls with blockwise scales, on the arguments of our calls.

It takes each operand as a pair of values and scales, the weights as `[N, K]`, and writes into a given result.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutlass_ops.bench.baselines import Baseline, Calls
from cutlass_ops.bench.reference import BLOCK


def round_scales(*scales: Tensor) -> None:
    """Rounds scales in place to powers of two, on a card where DeepGEMM keeps only their exponents."""
    for scale in filter(_takes_exponents, scales):
        scale.copy_((scale.view(torch.int32) & 0x7F800000).view(torch.float32))


def scaled_mm(ours: Calls) -> Baseline:
    import deep_gemm

    a, b, scale_a, scale_b = ours[0].args
    out = a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)
    return Baseline(_calls(deep_gemm.fp8_gemm_nt, a, scale_a, ours, scale_b, out), lambda nothing: out)


def grouped_mm(ours: Calls) -> Baseline:
    """Each group starts at a tile. If all fit in one, it gets its masked layout for decoding, else its contiguous."""
    import deep_gemm

    (a, b, offs), scales = ours[0].args, ours[0].keywords
    tile = deep_gemm.get_mk_alignment_for_contiguous_layout()
    sizes = offs.diff(prepend=offs.new_zeros(1))
    is_masked = int(sizes.max()) <= tile
    room = torch.full_like(sizes, tile) if is_masked else (sizes + tile - 1) // tile * tile
    group = torch.repeat_interleave(sizes.long())
    place = torch.arange(len(a), device=a.device) + (room.cumsum(0) - room - (offs - sizes))[group]
    rows = (len(b), tile) if is_masked else (int(room.sum()),)

    def padded(tensor: Tensor) -> Tensor:
        spread = tensor.new_zeros(math.prod(rows), tensor.shape[1])
        spread[place] = tensor
        return spread.unflatten(0, rows)

    values = padded(a.view(torch.uint8)).view(a.dtype)
    out = a.new_empty(*rows, b.shape[2], dtype=torch.bfloat16)
    layout: tuple[Any, ...]
    if is_masked:
        gemm, layout = deep_gemm.fp8_m_grouped_gemm_nt_masked, (sizes, math.ceil(len(a) / len(b)))
    else:
        group_of_row = offs.new_full(rows, -1)
        group_of_row[place] = group.int()
        gemm, layout = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (group_of_row,)
    calls = _calls(gemm, values, padded(scales["scale_a"]), ours, scales["scale_b"], out, *layout)
    return Baseline(calls, lambda nothing: out.flatten(0, -2)[place])


def _takes_exponents(scale: Tensor) -> bool:
    return scale.is_cuda and torch.cuda.get_device_capability(scale.device)[0] == 10


def _calls(gemm: Any, a: Tensor, scale_a: Tensor, ours: Calls, scale_b: Tensor, *rest: Any) -> Calls:
    """Returns a call for each of our weights, with the scales in the layout that the card's kernels read."""
    import deep_gemm

    if _takes_exponents(scale_a):
        pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
        scale_a, scale_b = pack(scale_a), pack(scale_b.mT.repeat_interleave(BLOCK, -2))
    else:
        scale_a, scale_b = deep_gemm.get_mn_major_tma_aligned_tensor(scale_a), scale_b.mT.contiguous()
    return [partial(gemm, (a, scale_a), (call.args[1].mT, scale_b), *rest) for call in ours]
