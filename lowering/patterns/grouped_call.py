"""PyTorch's three grouped matmuls in one form, and whether a call of one goes to our op."""

from dataclasses import dataclass

import torch
from torch.fx import Node
from torch.nn.functional import ScalingType, SwizzleType  # type: ignore[attr-defined]

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.lowerings.grouped_mm import problem
from cutlass_ops.lowering.nodes import arguments, aten, is_call, known, same_shape, value
from cutlass_ops.ops.checks import FLOATS, FP8, HALF


@dataclass(frozen=True)
class GroupedCall:
    node: Node
    a: Node
    b: Node
    offs: Node | None
    scale_a: Node | None
    scale_b: Node | None
    fast_accum: bool

    @staticmethod
    def of(node: Node) -> "GroupedCall | None":
        if not is_call(
            node, aten._grouped_mm.default, aten._scaled_grouped_mm.default, aten._scaled_grouped_mm_v2.default
        ):
            return None
        given = arguments(node)
        scales = (given.get(name) for name in ("scale_a", "scale_b"))
        scale_a, scale_b = (scale[0] if isinstance(scale, (list, tuple)) else scale for scale in scales)
        fast_accum = given.get("use_fast_accum", False)
        return GroupedCall(node, given["self"], given["mat2"], given["offs"], scale_a, scale_b, fast_accum)

    @property
    def is_ragged_in_m(self) -> bool:
        """Whether this is the form `[M, K]` by `[G, K, N]`."""
        return value(self.a).ndim < value(self.b).ndim

    def why_stay(self) -> str | None:
        a, b, result, given = value(self.a), value(self.b), value(self.node), arguments(self.node)
        if self.scale_a is None and (a.dtype not in HALF or b.dtype != a.dtype):
            return f"the operands are {a.dtype} and {b.dtype}, not bf16 or fp16"
        if self.scale_a is not None and (a.dtype not in FP8 or b.dtype not in FP8):
            return f"the operands are {a.dtype} and {b.dtype}, not e4m3 or e5m2"
        if given["bias"] is not None or given.get("scale_result") is not None:
            return "bias or scale_result is given, which PyTorch's grouped kernels refuse"
        if result.dtype not in FLOATS:
            return f"the output is {result.dtype}, not bf16, fp16 or fp32"
        if list(given.get("contraction_dim") or ()) not in ([], [-1, -2], [a.ndim - 1, b.ndim - 2]):
            return "contraction_dim is not the columns of a and the rows of b"
        if not known(a.shape[-1] == b.shape[-2]):
            return "a and b may differ in K"
        if (self.offs is None) != (a.ndim == b.ndim == 3) or (self.offs and value(self.offs).dtype != torch.int32):
            return "offs must be int32 where an operand is 2D, and absent where none is"
        if self.scale_a is not None and not self._has_rowwise_scales():
            return "the scales are blockwise, or otherwise not float32 with one value a row and a column"
        if any(value(operand).device != result.device for operand in self.node.all_input_nodes):
            return "the operands are on different devices"
        operands = {"a": a, "b": b, "offs": self.offs and value(self.offs), "fast_accum": self.fast_accum}
        return routing.why_stock_is_better("grouped_mm", result.device, **problem(operands))

    def _has_rowwise_scales(self) -> bool:
        assert self.scale_a is not None and self.scale_b is not None
        given, a, b = arguments(self.node), value(self.a), value(self.b)
        groups = value(self.offs or self.a).shape[0]
        for side, scale, operand, size in (("a", self.scale_a, a, a.shape[-2]), ("b", self.scale_b, b, b.shape[-1])):
            shape = (groups, size) if operand.ndim == 3 else (groups * size if a.ndim == b.ndim else size,)
            if (
                list(given.get(f"recipe_{side}", [ScalingType.RowWise.value])) != [ScalingType.RowWise.value]
                or any(swizzle != SwizzleType.NO_SWIZZLE.value for swizzle in given.get(f"swizzle_{side}", ()))
                or value(scale).dtype != torch.float32
                or not same_shape(value(scale).shape, shape)
            ):
                return False
        return True
