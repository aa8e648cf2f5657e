"""The partial results of split keys. They are laid out in decode's units, so that its kernel combines them."""

from dataclasses import replace

from cutlass import Int32

from cutlass_ops.kernels.common.attention.arguments import AttentionArguments
from cutlass_ops.kernels.common.attention.output import Output, Row
from cutlass_ops.kernels.common.attention.schedule import Unit
from cutlass_ops.kernels.common.integers import ceil_div, divide
from cutlass_ops.kernels.sm90.prefill.config import TILE_ROWS, PrefillSpec


def output_of(spec: PrefillSpec, arguments: AttentionArguments) -> Output:
    sizes = arguments.sizes
    in_units = sizes._replace(row_blocks=ceil_div(Int32(sizes.ratio * sizes.queries), TILE_ROWS))
    features = replace(spec.features, head_size=spec.features.value_size, narrow_values=None)
    return Output(features, arguments._replace(sizes=in_units), TILE_ROWS)


def row_of(output: Output, batch: Int32, head: Int32, query: Int32) -> Row:
    sizes = output.arguments.sizes
    kv_head, sibling = divide(head, Int32(sizes.ratio))
    block, index = divide(sibling * Int32(sizes.queries) + query, TILE_ROWS)
    unit = Unit((batch * Int32(sizes.kv_heads) + kv_head) * Int32(sizes.row_blocks) + block, batch, kv_head, block)
    return Row(unit, index, head, query, query < Int32(sizes.queries))
