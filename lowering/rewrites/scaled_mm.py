"""`_scaled_mm` and `_scaled_mm_v2`, with the scales, bias, activation and residual after them, become `scaled_mm`."""

from dataclasses import dataclass, replace
from functools import partial

from torch.fx import Node
from torch.nn.functional import ScalingType, SwizzleType  # type: ignore[attr-defined]

from cutlass_ops.lowering import routing
from cutlass_ops.lowering.builder import Builder
from cutlass_ops.lowering.nodes import arguments, aten, hints, is_call, known, value
from cutlass_ops.lowering.outcome import Rewrite, Skip
from cutlass_ops.lowering.patterns.block_scales import are_in_blocks
from cutlass_ops.lowering.patterns.epilogue import Epilogue, match_epilogue
from cutlass_ops.lowering.patterns.matmul import is_plain_scale
from cutlass_ops.ops import scaled_mm
from cutlass_ops.ops.checks import FLOATS, FP8

_PLAIN_RECIPES = ([ScalingType.TensorWise.value], [ScalingType.RowWise.value])
_BLOCK_RECIPES = [[ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value]]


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
    has_block_recipes: bool
    may_pad_scale_b: bool
    contracts_inner_dims: bool

    @staticmethod
    def of(node: Node) -> "MatmulCall":
        given = arguments(node)
        is_v2 = node.target is aten._scaled_mm_v2.default
        recipes = [list(given.get(f"recipe_{side}", ())) for side in "ab"]
        swizzles = [swizzle for side in "ab" for swizzle in given.get(f"swizzle_{side}", ())]
        is_unswizzled = all(swizzle == SwizzleType.NO_SWIZZLE.value for swizzle in swizzles)
        return MatmulCall(
            given["self"],
            given["mat2"],
            given["scale_a"][0] if is_v2 else given["scale_a"],
            given["scale_b"][0] if is_v2 else given["scale_b"],
            given["bias"],
            given["use_fast_accum"],
            has_scale_result=given.get("scale_result") is not None,
            has_plain_recipes=not is_v2 or (is_unswizzled and all(recipe in _PLAIN_RECIPES for recipe in recipes)),
            has_block_recipes=not is_v2 or (is_unswizzled and recipes == _BLOCK_RECIPES),
            may_pad_scale_b=is_v2,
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
    blockwise = not (
        call.has_plain_recipes
        and is_plain_scale(scale_a, (result.shape[0], 1))
        and is_plain_scale(scale_b, (1, result.shape[1]))
    )
    if blockwise and not (call.has_block_recipes and are_in_blocks(a, b, scale_a, scale_b, call.may_pad_scale_b)):
        return Skip("the scales are not float32 by tensor, row or column, or in blocks of 1x128 and 128x128")
    if call.bias is not None and not (
        value(call.bias).dtype in FLOATS and known(value(call.bias).numel() == b.shape[1])
    ):
        return Skip("the bias is not one bf16, fp16 or fp32 value a column")
    if any(value(operand).device != result.device for operand in node.all_input_nodes):
        return Skip("the operands are on different devices")

    (m, k), (_, n) = hints(a.shape), hints(b.shape)
    rowwise = not (known(scale_a.numel() == 1) and known(scale_b.numel() == 1))
    if blockwise:  # Each block's sum is scaled in fp32, whatever was asked.
        call = replace(call, fast_accum=False)
    epilogue = match_epilogue(node, call.bias, takes_scales=not blockwise)
    if reason := routing.why_stock_is_better(
        "scaled_mm",
        result.device,
        m=m,
        n=n,
        k=k,
        fast_accum=call.fast_accum,
        rowwise=rowwise and not blockwise,
        dtype=a.dtype,
        blockwise=blockwise,
        has_scales=epilogue.has_scales,
    ):
        return Skip(reason)
    return Rewrite(epilogue.last, partial(_build, call, blockwise, epilogue), epilogue.folded)


def _build(call: MatmulCall, blockwise: bool, epilogue: Epilogue, graph: Builder) -> Node:
    scale_b = call.scale_b
    if blockwise and call.may_pad_scale_b and not known(value(scale_b).shape[0] == value(call.scale_a).shape[1]):
        scale_b = graph.call(aten.slice.Tensor, scale_b, 0, 0, graph.size(call.scale_a, 1))
    return build_scaled_mm(graph, call.a, call.b, call.scale_a, scale_b, epilogue, fast_accum=call.fast_accum)


def build_scaled_mm(
    graph: Builder, a: Node, b: Node, scale_a: Node, scale_b: Node, epilogue: Epilogue, **options: object
) -> Node:
    m, n = graph.size(a, 0), graph.size(b, 1)
    product = graph.call(
        scaled_mm.OP,
        a,
        b,
        epilogue.build_row_scale(graph, scale_a, m),
        epilogue.build_column_scale(graph, scale_b, n),
        bias=epilogue.build_bias(graph, n),
        activation=epilogue.activation,
        residual=epilogue.build_residual(graph, m, n),
        out_dtype=value(epilogue.last).dtype,
        **options,
    )
    return epilogue.build_shape(graph, product)
