"""`scaled_mm` in Inductor's IR."""

from typing import Any

import torch

from cutlass_ops.lowering.lowerings.extern import Lowering, call_kernel, dense_layout, with_innermost
from cutlass_ops.lowering.nodes import hints
from cutlass_ops.lowering.patterns.block_scales import has_block_scales
from cutlass_ops.ops import scaled_mm

_PASSED_ON = ("scale_a", "scale_b", "bias", "activation", "residual", "out_scale", "fast_accum", "azp", "azp_adj")


def _lower(given: dict[str, Any]) -> Any:
    a, b = with_innermost(given["a"], 1), with_innermost(given["b"], 0)
    layout = dense_layout(a.get_device(), given["out_dtype"] or torch.bfloat16, [a.get_size()[0], b.get_size()[1]])
    return call_kernel("scaled_mm", layout, a=a, b=b, **{name: given[name] for name in _PASSED_ON})


def _problem(given: dict[str, Any]) -> dict[str, object]:
    (m, k), (_, n) = hints(given["a"].shape), hints(given["b"].shape)
    dtype, blockwise = given["a"].dtype, has_block_scales(given["scale_b"], given["b"])
    return {"m": m, "n": n, "k": k, "fast_accum": given["fast_accum"], "dtype": dtype, "blockwise": blockwise}


LOWERING = Lowering(scaled_mm.OP, scaled_mm.run_into, _lower, _problem)
