"""Every config that can be chosen. One table feeds both the compile checks and the checks on the GPU."""

import torch

from cutlass_ops.kernels.common.attention.arguments import Features
from cutlass_ops.kernels.sm90.decode.config import all_specs
from cutlass_ops.kernels.sm90.gemm.heuristics import (
    all_configs,
    all_grouped_configs,
    all_packed_configs,
    all_packed_grouped_configs,
)
from cutlass_ops.kernels.sm90.prefill import config as prefill

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn

DENSE = {
    f"{config.name}-{'exact' if promote else 'fast'}": (config, promote)
    for promote in (False, True)
    for config in all_configs(promote)
}


def _shapes(promote, sides):
    """One config for each tile and split. A cluster or a cache hint does not touch what a variant changes."""
    configs = {(each.tile_m, each.tile_n, each.split_k): each for each in all_configs(promote, sides, promote)}
    return configs.values()


VARIANTS = {
    f"{config.name}-{variant}": (config, variant)
    for variant, promote, sides in (
        ("int8", False, 1), ("blockwise", True, 1), ("merged", False, 1), ("dual", False, 2),
        ("blockwise dual", True, 2),
    )
    for config in _shapes(promote, sides)
}  # fmt: skip

PACKED = {f"{config.name}-int{bits}": (config, bits) for config in all_packed_configs() for bits in (4, 8)}

PACKED_GROUPED = {
    f"{config.name}-{form}": (config, form)
    for sides, form in ((1, "down"), (2, "up"))
    for config in all_packed_grouped_configs(sides)
}


def _grouped():
    cases = {}
    for mode, dtype, promote in (("fast", E4M3, False), ("exact", E4M3, True), ("bf16", BF16, False)):
        for fusion in ("plain", "up", "down"):  # Up gathers and gates; down weighs its rows.
            for config in all_grouped_configs(promote, 1 + (fusion == "up"), fusion == "up"):
                cases[f"{config.name}-{mode}-{fusion}"] = (config, dtype, promote, fusion)
    return cases


GROUPED = _grouped()

DECODE = {
    f"{spec.name}-{'fp8' if cache == E4M3 else 'bf16'}": spec
    for cache in (BF16, E4M3)
    for head_size in (64, 96, 128, 192, 256)
    for spec in all_specs(Features(BF16, cache, head_size, seqlens=torch.int32))
}

PREFILL = {  # The bias decides the tile and the stages, and lengths decide how K and V come.
    f"{spec.name}-{variant}": (spec, variant)
    for variant, features in (
        ("plain", {}),
        ("bool", {"mask": torch.bool}),
        ("bf16", {"mask": BF16}),
        ("fp32", {"mask": torch.float32}),
        ("paged", {"seqlens": torch.int32, "page_table": torch.int32}),
    )
    for size in prefill.HEAD_SIZES
    for spec in [prefill.choose(Features(BF16, BF16, size, **features), "mask" in features, variant == "bool")]
}
