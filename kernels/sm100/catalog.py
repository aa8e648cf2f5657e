"""The kernels that Blackwell's launchers ask for most: every config, in FP8 and bf16, with nothing fused."""

from collections.abc import Iterator

import torch

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.gemm.cute.records import CAPACITIES, TableSpec
from cutlass_ops.kernels.gemm.cute.spec import Variant
from cutlass_ops.kernels.gemm.request import Form
from cutlass_ops.kernels.runtime.compiler import KernelSpec
from cutlass_ops.kernels.sm100.decode import config as decode
from cutlass_ops.kernels.sm100.gemm.heuristics import dense_configs, grouped_configs, specify

_BF16, _E4M3 = torch.bfloat16, torch.float8_e4m3fn
_MATMULS = {
    "scaled_mm": ((_E4M3,), Form.DENSE),
    "mm": ((_BF16,), Form.DENSE),
    "grouped_mm": ((_E4M3, _BF16), Form.RAGGED_M),
    "grouped_mm_list": ((_E4M3, _BF16), Form.LIST),
}
_CACHES = (  # the dtypes of q and of the cache, and the head size
    (_BF16, _BF16, 128), (_BF16, _BF16, 256), (_BF16, _E4M3, 128), (_BF16, _E4M3, 256),
    (torch.float16, torch.float16, 64),
)  # fmt: skip


def specs(op: str, arch: str) -> Iterator[KernelSpec]:
    if op == "decode_attention":
        for cache in _CACHES:
            yield from decode.all_specs(Features(*cache, seqlens=torch.int32), arch)
        return
    dtypes, form = _MATMULS[op]
    for dtype in dtypes:
        for config in dense_configs() if form == Form.DENSE else grouped_configs():
            yield (spec := specify(arch, Variant.usual(dtype, form=form), config))
            if form == Form.LIST:
                yield TableSpec(spec, CAPACITIES[0])
