from cutlass_ops.kernels.sm90.gemm.config import GemmConfig


def choose(sm_count: int, m: int, n: int, k: int, promote: bool) -> GemmConfig:
    if m <= 64:
        return GemmConfig(16 if m <= 16 else 64, 64, 6, consumers=1, swap=True, split_k=2)
    return GemmConfig(256, 128, 4, cluster_n=2, store_buffers=2)
