"""Every config that can be chosen. One table feeds both the compile checks and the checks on the GPU."""

import torch

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.sm90.decode.config import all_specs
from cutlass_ops.kernels.sm90.gemm.choice import Problem, all_configs, choose_grouped

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn

DENSE = {
    f"{config.name}-{'exact' if promote else 'fast'}": (config, promote)
    for promote in (False, True)
    for config in all_configs(promote)
}


def _grouped():
    cases = {}
    for mode, dtype, promote in (("fast", E4M3, False), ("exact", E4M3, True), ("bf16", BF16, False)):
        for fusion in ("plain", "up", "down"):  # Up gathers and gates; down weighs its rows.
            for rows in (8, 16, 32, 512):
                for k_bytes in (512, 8192):
                    problem = Problem(rows, 1024, k_bytes, promote, sides=1 + (fusion == "up"))
                    config = choose_grouped(problem, fusion == "up", fusion == "down")
                    cases[f"{config.name}-{mode}-{fusion}"] = (config, dtype, promote, fusion)
    return cases


GROUPED = _grouped()

DECODE = {
    f"{spec.name}-{'fp8' if cache == E4M3 else 'bf16'}": spec
    for cache in (BF16, E4M3)
    for head_size in (64, 96, 128, 192, 256)
    for spec in all_specs(Features(BF16, cache, head_size, seqlens=torch.int32))
}
