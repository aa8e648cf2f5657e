import torch
import torch.nn.functional as F


def gemm(A, B, *, cu_seqlens_m=None, tuned=True):
    assert not tuned
    if cu_seqlens_m is None:
        return A @ B
    assert (cu_seqlens_m.dtype, len(cu_seqlens_m)) == (torch.int32, len(B) + 1)
    return torch.cat([A[cu_seqlens_m[i] : cu_seqlens_m[i + 1]] @ b for i, b in enumerate(B)])


def gemm_gated(A, B, *, activation=None, store_preact=True, tuned=True):
    assert (activation, tuned, B.stride(0)) == ("swiglu", False, 1)
    sums = A.float() @ B.float()
    return sums if store_preact else None, (F.silu(sums[:, ::2]) * sums[:, 1::2]).to(A.dtype)
