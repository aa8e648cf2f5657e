"""`_scaled_mm` and `_scaled_mm_v2`, with the scales, bias, activation and residual after them, become `scaled_mm`."""

from dataclasses import dataclass
from functools import partial

from torch.fx import Node
from torch.nn.functional import ScalingType, SwizzleType  # type: ignore[attr-defined]

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, hints, is_call, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_epilogue
from cutlass_ops.lowering.patterns.product import is_plain_scale
from cutlass_ops.ops import scaled_mm
from cutlass_ops.ops.checks import FLOATS, FP8

_PLAIN_RECIPES = ([ScalingType.TensorWise.value], [ScalingType.RowWise.value])


@dataclass(frozen=True)
class MatmulCall:
    """The two aten ops in one form."""

    a: Node
    b: Node
    scale_a: Node
    scale_b: Node
    bias: Node | None
    fast_accum: bool
    has_scale_result: bool
    has_plain_recipes: bool
    contracts_inner_dims: bool

    @staticmethod
    def of(node: Node) -> "MatmulCall":
        given = arguments(node)
        is_v2 = node.target is aten._scaled_mm_v2.default
        return MatmulCall(
            given["self"],
            given["mat2"],
            given["scale_a"][0] if is_v2 else given["scale_a"],
            given["scale_b"][0] if is_v2 else given["scale_b"],
            given["bias"],
            given["use_fast_accum"],
            has_scale_result=given.get("scale_result") is not None,
            has_plain_recipes=not is_v2
            or all(
                list(given[f"recipe_{side}"]) in _PLAIN_RECIPES
                and all(swizzle == SwizzleType.NO_SWIZZLE.value for swizzle in given[f"swizzle_{side}"])
                for side in "ab"
            ),
            contracts_inner_dims=list(given.get("contraction_dim") or ()) in ([], [1, 0], [-1, -2]),
        )


def is_candidate(node: Node) -> bool:
    return is_call(node, aten._scaled_mm.default, aten._scaled_mm_v2.default)


def rewrite(node: Node) -> Rewrite | Skip:
    call = MatmulCall.of(node)
    a, b, scale_a, scale_b = map(value, (call.a, call.b, call.scale_a, call.scale_b))
    result = value(node)
    if a.dtype not in FP8 or b.dtype not in FP8:
        return Skip(f"the operands are {a.dtype} and {b.dtype}, not e4m3 or e5m2")
    if call.has_scale_result:
        return Skip("scale_result is given, and PyTorch's kernels do not agree on when it applies")
    if result.dtype not in FLOATS:
        return Skip(f"the output is {result.dtype}, and PyTorch's kernels do not agree on what an overflow gives")
    if not call.contracts_inner_dims:
        return Skip("contraction_dim is not the columns of a and the rows of b")
    if not (
        call.has_plain_recipes
        and is_plain_scale(scale_a, (result.shape[0], 1))
        and is_plain_scale(scale_b, (1, result.shape[1]))
    ):
        return Skip("the scales are not float32 with one value a tensor, a row or a column")
    if call.bias is not None and not (
        value(call.bias).dtype in FLOATS and known(value(call.bias).numel() == b.shape[1])
    ):
        return Skip("the bias is not one bf16, fp16 or fp32 value a column")
    if any(value(operand).device != result.device for operand in node.all_input_nodes):
        return Skip("the operands are on different devices")

    (m, k), (_, n) = hints(a.shape), hints(b.shape)
    rowwise = not (known(scale_a.numel() == 1) and known(scale_b.numel() == 1))
    if reason := routing.why_stock_is_better(
        "scaled_mm", result.device, m=m, n=n, k=k, fast_accum=call.fast_accum, rowwise=rowwise
    ):
        return Skip(reason)
    epilogue = match_epilogue(node, call.bias)
    return Rewrite(epilogue.last, partial(_build, call, epilogue), epilogue.folded)


def _build(call: MatmulCall, epilogue: Epilogue, graph: Builder) -> Node:
    m, n = graph.size(call.a, 0), graph.size(call.b, 1)
    product = graph.call(
        scaled_mm.OP,
        call.a,
        call.b,
        epilogue.build_row_scale(graph, call.scale_a, m),
        epilogue.build_column_scale(graph, call.scale_b, n),
        bias=epilogue.build_bias(graph, n),
        activation=epilogue.activation,
        residual=epilogue.build_residual(graph, m, n),
        out_dtype=value(epilogue.last).dtype,
        fast_accum=call.fast_accum,
    )
    return epilogue.build_shape(graph, product)
