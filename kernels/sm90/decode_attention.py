from cutlass_ops.kernels.runtime.target import Target


def describe(target: Target, heads: int, kv_heads: int, queries: int, head_size: int) -> str:
    return "sm90_decode"


def loses_to_stock(
    target: Target, batch: int, heads: int, kv_heads: int, queries: int, length: int, head_size: int, masked: bool,
    saves_copy: bool,
) -> str | None:
    return None
