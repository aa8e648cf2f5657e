"""DeepGEMM 2.6 on a CPU, with the layouts that it demands on Hopper."""

import torch


def get_mk_alignment_for_contiguous_layout():
    return 128


def get_mn_major_tma_aligned_tensor(sf, /):
    rows = sf.shape[-2]
    return sf.new_empty(*sf.shape[:-2], sf.shape[-1], rows + -rows % 4).mT[..., :rows, :].copy_(sf)


def _widened(a, b, d):
    (a, scale_a), (b, scale_b) = a, b
    assert (a.dtype, b.dtype, d.dtype) == (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.bfloat16)
    assert all(each.is_contiguous() for each in (a, b, d, scale_b))
    assert d.shape == (*a.shape[:-1], b.shape[-2])
    # The library would convert another layout at every call, inside the timing.
    assert scale_a.stride()[-2:] == (1, a.shape[-2] + -a.shape[-2] % 4)
    by_row = scale_b.repeat_interleave(128, -2)
    return a.float() * scale_a.repeat_interleave(128, -1), b.float() * by_row.repeat_interleave(128, -1)


def fp8_gemm_nt(a, b, d):
    a, b = _widened(a, b, d)
    d.copy_(a @ b.T)


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, grouped_layout):
    a, b = _widened(a, b, d)
    assert (grouped_layout.dtype, grouped_layout.shape) == (torch.int32, (len(a),))
    for rows, out, groups in zip(a.split(128), d.split(128), grouped_layout.view(-1, 128), strict=True):
        out.copy_((rows @ b[groups[0]].T).where(groups[:, None] == groups[0], torch.nan))  # A tile has one group.


def m_grouped_fp8_gemm_nt_masked(a, b, d, masked_m, expected_m):
    a, b = _widened(a, b, d)
    assert (masked_m.dtype, masked_m.shape, type(expected_m)) == (torch.int32, (len(b),), int)
    assert expected_m > 0
    d.copy_((a @ b.mT).where(torch.arange(a.shape[1])[:, None] < masked_m[:, None, None], torch.nan))
