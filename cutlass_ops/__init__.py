"""GPU kernels that make unmodified PyTorch models faster."""

import importlib.util
from typing import Any

from cutlass_ops import startup

if not startup.skips_the_package():
    from cutlass_ops import compat
    from cutlass_ops.compiler import check, disable, enable, explain, record
    from cutlass_ops.hf_registration import register_attention
    from cutlass_ops.lowering import patches
    from cutlass_ops.lowering.registration import register_backend
    from cutlass_ops.ops.attention import attention
    from cutlass_ops.ops.decode_attention import decode_attention
    from cutlass_ops.ops.dual_mm import dual_mm
    from cutlass_ops.ops.gated_delta_step import gated_delta_step
    from cutlass_ops.ops.grouped_mm import grouped_mm
    from cutlass_ops.ops.latent_attention import latent_attention
    from cutlass_ops.ops.merged_mm import merged_mm
    from cutlass_ops.ops.mixed_mm import mixed_mm
    from cutlass_ops.ops.mm import mm
    from cutlass_ops.ops.quantize import quantize
    from cutlass_ops.ops.rms_norm import rms_norm
    from cutlass_ops.ops.scaled_mm import scaled_mm
    from cutlass_ops.packing import MixedLinear, PackedWeight, from_awq, from_gptq, pack_weight, stack_weights
    from cutlass_ops.report import MismatchError, Report
    from cutlass_ops.utils.imports import after_import

    register_backend()
    register_attention()
    patches.apply("aot_dtypes")
    after_import("torch.distributed.tensor", lambda _: importlib.import_module("cutlass_ops.ops.sharding"))

__all__ = [
    "MismatchError",
    "MixedLinear",
    "PackedWeight",
    "Report",
    "attention",
    "check",
    "compat",
    "decode_attention",
    "disable",
    "dual_mm",
    "enable",
    "explain",
    "from_awq",
    "from_gptq",
    "gated_delta_step",
    "grouped_mm",
    "latent_attention",
    "merged_mm",
    "mixed_mm",
    "mm",
    "optimize",
    "pack_weight",
    "quantize",
    "record",
    "rms_norm",
    "scaled_mm",
    "stack_weights",
]


def optimize(model: Any, weights: str | None = None, kv_cache: str | None = None) -> Any:
    """Makes `generate()` of a transformers model as fast as we can, in place. Returns a `cutlass_ops.hf.Summary`.

    `weights` is "fp8", "int8" or "int4", and quantizes the decoder's linears and experts. `kv_cache="fp8"`
    halves the cache.
    """
    if importlib.util.find_spec("transformers") is None:
        raise TypeError('optimize takes a transformers model; for others, use torch.compile(backend="cutlass_ops")')
    return importlib.import_module("cutlass_ops.hf").optimize(model, weights, kv_cache)


def __getattr__(name: str) -> Any:
    if name == "hf":  # It imports transformers, which is optional and slow to load.
        return importlib.import_module("cutlass_ops.hf")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
